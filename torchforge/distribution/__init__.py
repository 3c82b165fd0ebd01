"""Registers a build in the target Python as an editable install, and packages it as a wheel."""
