"""Remove the entries of the loader's and Python's search paths that would load another installation of torch."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from torchforge.common.errors import Finding
lazy from torchforge.diagnose.catalog import create_finding

_SEPARATOR_PATTERNS = {"LD_LIBRARY_PATH": "[:;]", "LD_PRELOAD": "[: ]", "PYTHONPATH": ":"}
_LIBRARY_SUFFIXES = ("", "_cpu", "_cuda", "_python", "_global_deps")


def remove_foreign_torch_paths(
    environ: Mapping[str, str], root: Path, package: str
) -> tuple[dict[str, str], list[Finding]]:
    """Return `environ` without the entries that load another copy of `package`, and a finding per changed variable.

    `root / package` is the package directory that is meant to be loaded.
    """
    cleaned_environ = dict(environ)
    findings = []
    for variable, separator_pattern in _SEPARATOR_PATTERNS.items():
        entries = re.split(separator_pattern, environ.get(variable, ""))
        foreign_entries = [entry for entry in entries if entry and _is_foreign_entry(variable, entry, root, package)]
        if not foreign_entries:
            continue
        cleaned_value = os.pathsep.join(entry for entry in entries if entry not in foreign_entries).strip(os.pathsep)
        if cleaned_value:
            cleaned_environ[variable] = cleaned_value
            command = f"export {variable}={shlex.quote(cleaned_value)}"
        else:
            del cleaned_environ[variable]
            command = f"unset {variable}"
        evidence = "\n".join(foreign_entries)
        findings.append(
            create_finding("foreign-libtorch-on-path", evidence, variable=variable, package=package, command=command)
        )
    return cleaned_environ, findings


def _is_foreign_entry(variable: str, entry: str, root: Path, package: str) -> bool:
    return any(
        os.path.exists(file) and not _is_package_file(Path(file), root / package)
        for file in _list_provided_files(variable, entry, package)
    )


def _list_provided_files(variable: str, entry: str, package: str) -> list[str]:
    """Return the files of `package` that `entry` of `variable` would provide if they existed."""
    if variable == "PYTHONPATH":
        return [os.path.join(entry, package, "__init__.py")]
    library_names = [f"lib{package}{suffix}.so" for suffix in _LIBRARY_SUFFIXES]
    if package == "torch":
        library_names += ["libc10.so", "libc10_cuda.so"]
    if variable == "LD_LIBRARY_PATH":
        return [os.path.join(entry, name) for name in library_names]
    if os.path.basename(entry) in library_names:
        return [entry]
    return []


def _is_package_file(file: Path, package_directory: Path) -> bool:
    # Being inside the checkout is not enough: it may contain a virtual environment or another preset's build directory.
    return any(
        os.path.realpath(file) == os.path.realpath(directory / file.name)
        for directory in (package_directory, package_directory / "lib")
    )
