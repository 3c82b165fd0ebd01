"""Installs the build's hooks in a Python that did not run them at startup, then repeats the import.

That happens under `python -S`, or when another `sitecustomize.py` comes first. The file is installed under the name of
each of the build's packages.
"""

import importlib
import os
import sys

import forge_startup  # type: ignore[import-not-found]

forge_startup.install_hooks(os.path.dirname(__file__))
# The import statement returns whatever module is in `sys.modules` when this one has finished.
del sys.modules[__name__]
importlib.import_module(__name__)
