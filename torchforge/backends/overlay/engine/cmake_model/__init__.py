"""A model of the tree's CMake build under a wheel's options.

A checkout for a wheel preset usually has no submodules, so CMake itself cannot configure it. `evaluator` interprets
the files instead, and `model` summarizes the result. `benchmarks/drift_overlay.py` compares that with real CMake.
"""
