"""Implements `forge setup`: installs a preset's missing dependencies from conda-forge, without root or conda."""
