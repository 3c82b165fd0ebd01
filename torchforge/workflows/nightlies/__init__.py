"""List and install nightly wheels of PyTorch, and find the commit that each was built from."""
