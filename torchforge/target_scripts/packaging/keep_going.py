"""usage: keep_going.py SETUP_PY [ARGUMENT...]

Runs a `setup.py` so that it tries to build every extension module. setuptools stops at the first that fails.
"""

from __future__ import annotations

import os
import runpy
import sys
from typing import Any

from setuptools.command.build_ext import build_ext  # type: ignore[import-untyped]

_build_extension = build_ext.build_extension
_build_extensions = build_ext.build_extensions
_errors: list[Exception] = []


def build_extension_and_defer_error(command: Any, extension: Any) -> None:
    try:
        _build_extension(command, extension)
    except Exception as error:
        # setuptools itself ignores the failure of an optional extension.
        if extension.optional:
            raise
        _errors.append(error)


def build_extensions_and_raise_error(command: Any) -> None:
    _build_extensions(command)
    if _errors:
        raise _errors[0]


if __name__ == "__main__":
    build_ext.build_extension = build_extension_and_defer_error
    build_ext.build_extensions = build_extensions_and_raise_error
    del sys.argv[0]
    sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
    runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
    # A project's own command may override `build_extensions` without calling the inherited one.
    if _errors:
        raise _errors[0]
