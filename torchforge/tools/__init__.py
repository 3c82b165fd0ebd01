"""Wrappers for git and ninja, over one subprocess runner. These modules support Python 3.9."""
