"""Approximate parsers for C++, its preprocessor and CMake. They take text and read no files."""
