"""Find the CMake options of a build that differ from their defaults, and those that exclude a source file."""

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from torchforge.checkout.tree import list_build_files, read_cmake_code
from torchforge.common.files import read_text_if_readable
from torchforge.runtime.workspace import read_cmake_cache
from torchforge.settings.layer import parse_boolean

_OPTION = re.compile(r'option\(\s*(\w+)\s+(?:"[^"]*"\s+)+(ON|OFF)\b')
_COMMAND = re.compile(r"^[ \t]*(\w+)[ \t]*\(([^()]*(?:\([^()]*\)[^()]*)*)\)", re.MULTILINE)
_SOURCE_LIST = re.compile(r"^(\w+) = (.*?)(?=^\w|\Z)", re.MULTILINE | re.DOTALL)


def find_changed_options(root: Path, build_dir: Path) -> dict[str, bool]:
    """Return the value of each boolean option in the cache of `build_dir` that differs from the default in `root`."""
    cache = read_cmake_cache(build_dir)
    changed_options = {}
    for name, default in sorted(_OPTION.findall(read_cmake_code(list_build_files(root, "torch")))):
        value = parse_boolean(cache.get(name, ""))
        if value is not None and value != parse_boolean(default):
            changed_options[name] = value
    return changed_options


def find_guarding_options(root: Path, source: str) -> set[str]:
    """Return the identifiers in the `if()` conditions around the CMake commands that list `source`."""
    source_lists = _SOURCE_LIST.findall(read_text_if_readable(root / "build_variables.bzl"))
    references = [f'"{name}"' for name, definition in source_lists if f'"{source}"' in definition]
    references.append("/".join(source.split("/")[-2:]) if posixpath.dirname(source) else source)
    identifiers = set()
    for file in list_build_files(root, "torch"):
        for arguments, conditions in _iter_commands(read_cmake_code([file])):
            if any(reference in arguments for reference in references):
                identifiers.update(re.findall(r"\w+", conditions))
    return identifiers


def _iter_commands(cmake_code: str) -> Iterator[tuple[str, str]]:
    """Yield the arguments of each command in `cmake_code`, and the conditions of the blocks that contain it."""
    conditions: list[str] = []
    for name, arguments in _COMMAND.findall(cmake_code):
        match name.lower():
            case "if":
                conditions.append(arguments)
            case "elseif" if conditions:
                conditions[-1] += f" {arguments}"
            case "endif" if conditions:
                conditions.pop()
            case _:
                yield arguments, " ".join(conditions)
