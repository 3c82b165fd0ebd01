"""Installs the build's hooks in a Python that is not the build's own, such as the target Python run by its path."""

import importlib
import os
import sys

import forge_startup  # type: ignore[import-not-found]

forge_startup.install_hooks(os.path.dirname(__file__))
# This directory is now hidden, so the import finds the module that Python would have run without forge.
_this_module = sys.modules.pop("sitecustomize")
try:
    importlib.import_module("sitecustomize")
except ModuleNotFoundError as error:
    if error.name != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this_module)
