"""Errors, finding kinds, `FORGE_*` variables, units and versions. These modules support Python 3.9."""
