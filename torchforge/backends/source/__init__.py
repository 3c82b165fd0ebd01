"""A complete build of PyTorch from source, by its own CMake files."""
