"""Reads facts about the source tree. The differences between PyTorch's build systems stay in this package."""
