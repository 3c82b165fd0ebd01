"""Locates headers and libraries below an install prefix, in each supported directory layout."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from torchforge.common.files import glob_sorted, read_text_if_readable
from torchforge.common.versions import Version

_CUDA_TARGETS = {"x86_64": ("x86_64-linux",), "aarch64": ("sbsa-linux", "aarch64-linux")}


def list_include_directories(root: Path, processor: str) -> list[Path]:
    """Return the existing include directories of `root`, in search order."""
    target_directories = [f"targets/{target}/include" for target in _CUDA_TARGETS[processor]]
    return _list_existing_directories(root, [*target_directories, "include", f"include/{processor}-linux-gnu"])


def list_library_directories(root: Path, processor: str) -> list[Path]:
    """Return the existing library directories of `root`, in search order."""
    target_directories = [f"targets/{target}/lib" for target in _CUDA_TARGETS[processor]]
    other_directories = ["lib64", "lib", f"lib/{processor}-linux-gnu", "lib/intel64"]
    return _list_existing_directories(root, target_directories + other_directories)


def find_header(directories: Iterable[Path], name: str) -> Path | None:
    for directory in directories:
        if os.path.isfile(directory / name):
            return directory / name
    return None


def find_library(
    directories: Iterable[Path], name: str, *, static: bool = False, major: int | None = None
) -> Path | None:
    """Return `lib<name>.so`, else a versioned name as in a wheel (preferring `major`), else an archive.

    If `static` is true, return only an archive. The result can be a dangling symlink.
    """
    patterns = []
    if not static:
        patterns.append(f"lib{name}.so")
        if major:
            patterns.append(f"lib{name}.so.{major}")
        patterns.append(f"lib{name}.so.[0-9]*")
    patterns += [f"lib{name}_static.a", f"lib{name}.a"]

    directories = list(directories)
    for pattern in patterns:
        for directory in directories:
            if os.path.lexists(directory / pattern):
                return directory / pattern
            if "*" in pattern:
                matches = glob_sorted(directory, pattern)
                if matches:
                    return min(matches, key=lambda path: len(path.name))
    return None


def read_header_version(headers: Iterable[Path], macros: Iterable[str]) -> Version:
    """Return the integer values of `macros` in `headers`, up to the first macro that is not defined."""
    text = "\n".join(map(read_text_if_readable, headers))
    version = []
    for macro in macros:
        definition = re.search(rf"^\s*#\s*define\s+{macro}\s+\(?([0-9]{{1,9}})\b", text, re.M)
        if definition is None:
            break
        version.append(int(definition[1]))
    return tuple(version)


def _list_existing_directories(root: Path, relative_paths: Iterable[str]) -> list[Path]:
    return [root / path for path in relative_paths if os.path.isdir(root / path)]
