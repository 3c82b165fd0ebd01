"""The build steps that forge's CMake modules add. Each module with a `main` is run through `run.py`."""
