"""The target Python: the interpreter that the build is for, which need not be the one that runs forge."""

import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchforge.common.directories import TARGET_SCRIPTS_DIRECTORY
from torchforge.common.errors import ForgeError
from torchforge.common.versions import Version
from torchforge.tools.process import run_captured

_NOT_FOUND_FIX = "Specify a Python 3.9 or newer with `forge configure --python EXE`, or activate its environment."


@dataclass(frozen=True)
class Distribution:
    version: str
    metadata_directory: Path


@dataclass(frozen=True)
class TargetPython:
    executable: Path
    origin: str
    version: Version
    prefix: Path
    base_prefix: Path
    site_packages: Path
    scripts_directory: Path
    include_dir: Path
    library: Path
    extension_suffix: str
    numpy_include_dir: Path | None
    search_path: tuple[Path, ...]
    markers: Mapping[str, str]
    """The PEP 508 environment markers that can differ from those of forge's interpreter."""
    distributions: Mapping[str, Distribution]
    """The installed distributions by normalized name. Among duplicates, the first on `search_path` is listed."""


def find_default_python(environ: Mapping[str, str]) -> tuple[str, str]:
    """Return the executable and the origin of the active environment's Python, or else of `python3` on PATH."""
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        prefix = environ.get(variable)
        if not prefix:
            continue
        executable = os.path.join(prefix, "bin", "python")
        if os.path.exists(executable):
            return executable, variable
    return "python3", "PATH"


def inspect_python(
    name: str, origin: str, environ: Mapping[str, str], *, with_pythonpath: bool = False
) -> TargetPython:
    """Run the interpreter `name` and return its facts. `name` is a program name, a path or an environment directory."""
    if os.path.isdir(name) and os.sep in name:
        name = os.path.join(name, "bin", "python")
    executable = shutil.which(name, path=environ.get("PATH", os.defpath))
    if executable is None:
        cause = f"The target Python {name} (from {origin}) does not exist."
        raise ForgeError("python-not-found", cause, fix=_NOT_FOUND_FIX)
    command: list[str | Path] = [executable]
    if not with_pythonpath:
        # A package on PYTHONPATH is not installed, and another shell will not have it.
        command.append("-E")
    result = run_captured([*command, TARGET_SCRIPTS_DIRECTORY / "probes/describe.py"])
    try:
        return _parse_description(json.loads(result.stdout.splitlines()[-1]), origin)
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise ForgeError(
            "python-not-found",
            f"{executable} (from {origin}) does not run as a Python interpreter.",
            evidence=result.output[-500:],
            fix=_NOT_FOUND_FIX,
        ) from error


def _parse_description(description: dict[str, Any], origin: str) -> TargetPython:
    numpy_include_dir = None
    if description["numpy_include_dir"]:
        numpy_include_dir = Path(description["numpy_include_dir"])
    distributions = {name: Distribution(version, Path(path)) for name, version, path in description["distributions"]}
    return TargetPython(
        executable=Path(description["executable"]),
        origin=origin,
        version=tuple(description["version"]),
        prefix=Path(description["prefix"]),
        base_prefix=Path(description["base_prefix"]),
        site_packages=Path(description["site_packages"]),
        scripts_directory=Path(description["scripts"]),
        include_dir=Path(description["include_dir"]),
        library=Path(description["library"]),
        extension_suffix=description["extension_suffix"],
        numpy_include_dir=numpy_include_dir,
        search_path=tuple(map(Path, description["search_path"])),
        markers=description["markers"],
        distributions=distributions,
    )
