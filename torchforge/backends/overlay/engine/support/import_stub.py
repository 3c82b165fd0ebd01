"""Installs the import hook in a Python that did not run it at startup, then repeats the import that reached this file.

That happens under `python -S`, or when another `sitecustomize.py` comes first. The file is installed beside the hook
under the name of each of torch's packages, and `torch/_C/__init__.py` in the package mirror links to it.
"""

import importlib
import os
import sys

_hook_path = os.path.join(os.path.dirname(os.path.realpath(__file__)), "sitecustomize.py")
with open(_hook_path, "rb") as _hook_file:
    exec(compile(_hook_file.read(), _hook_path, "exec"), {"__name__": "forge_import_hook", "__file__": _hook_path})
# The import statement returns whatever module is in `sys.modules` when this one has finished.
del sys.modules[__name__]
importlib.import_module(__name__)
