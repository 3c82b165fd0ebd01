"""Queries the dynamic loader for the libraries that a program would load.

This uses the loader's trace mode, as `ldd` does, which runs no constructors and no `main`.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchforge.tools.process import run_captured

DRIVER_LIBRARIES = ("libcuda.so.1", "libnvidia-ml.so.1")
_TRACE_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class LoaderTrace:
    loaded: Mapping[str, Path]
    """The path of each loaded library, by the name under which it was requested."""
    missing: tuple[str, ...]
    diagnostics: tuple[str, ...]
    """The loader's messages about undefined symbols, missing symbol versions and unreadable files."""


def trace_load(
    python: Path,
    libraries: Sequence[str],
    working_directory: Path,
    environ: Mapping[str, str],
    *,
    bind_symbols: bool = False,
) -> LoaderTrace:
    """Trace `python` loading `libraries`, so that the interpreter's symbols and RPATH apply.

    Each of `libraries` is a name to search for or a path relative to `working_directory`, because LD_PRELOAD cannot
    quote a space in an absolute path. If `bind_symbols` is true, the loader also resolves every symbol.
    """
    environment = {
        **environ,
        "LD_TRACE_LOADED_OBJECTS": "1",
        "LD_PRELOAD": ":".join([environ.get("LD_PRELOAD", ""), *libraries]),
    }
    if bind_symbols:
        environment |= {"LD_WARN": "1", "LD_BIND_NOW": "1"}
    result = run_captured(
        [python, "-S", "-c", ""], cwd=working_directory, env=environment, timeout=_TRACE_TIMEOUT_SECONDS
    )
    loaded = {}
    for name, path in re.findall(r"^\t(?:(\S+) => )?(.*/.*) \(0x[0-9a-f]+\)$", result.stdout, re.M):
        loaded[name or os.path.basename(path)] = working_directory / path
    missing = re.findall(r"^\t(\S+) => not found$", result.stdout, re.M)
    output_lines = (result.stdout + result.stderr).splitlines()
    diagnostics = [line for line in output_lines if line and not line.startswith("\t")]
    return LoaderTrace(loaded, tuple(dict.fromkeys(missing)), tuple(dict.fromkeys(diagnostics)))
