"""Computes an immutable plan from facts and settings. This package reads no files and starts no processes."""
