"""Finds the environment variables that a tree's CMake files read."""

import re
from pathlib import Path

from torchforge.common.files import glob_sorted, read_text_if_readable

_CMAKE_FILES = ("CMakeLists.txt", "*/CMakeLists.txt", "aten/src/ATen/CMakeLists.txt", "cmake/**/*.cmake")
# These describe the user's session and not the build.
_SESSION_VARIABLES = frozenset({"DESTDIR", "HOME", "PATH"})
_DIRECT_READ = re.compile(r"ENV\{(\w+)\}", re.ASCII)
_FOREACH_IN_LISTS = re.compile(r"foreach\(\s*(\w+)\s+IN\s+LISTS\s+(\w+)\s*\)")


def read_environment_names(root: Path) -> frozenset[str]:
    """Return the names of the build-related environment variables that the checkout at `root` reads."""
    names: set[str] = set()
    for pattern in _CMAKE_FILES:
        for file in glob_sorted(root, pattern):
            names |= find_environment_reads(read_text_if_readable(file))
    return frozenset(names - _SESSION_VARIABLES)


def find_environment_reads(cmake_text: str) -> set[str]:
    """Return each NAME of `ENV{NAME}`, and the items of each list whose loop variable is used as `ENV{${item}}`."""
    text = re.sub(r"(?m)^[ \t]*#.*", "", cmake_text)
    names = set(_DIRECT_READ.findall(text))
    for loop_variable, list_name in _FOREACH_IN_LISTS.findall(text):
        items = re.search(rf"set\(\s*{list_name}\s([\w\s]*)\)", text, re.ASCII)
        if items and f"ENV{{${{{loop_variable}}}}}" in text:
            names.update(items[1].split())
    return names
