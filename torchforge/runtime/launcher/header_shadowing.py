"""Detect a cache hit whose object was compiled without a header that the compiler would now find.

ccache checks only the headers that the cached compile read. It cannot detect a new header that shadows one of them,
whether in the checkout or in this user's copy of a library, or a new header that `__has_include` finds.

ccache 4.7 also keys a result by the content of those headers and not by their paths. After a header was copied to a
directory where it shadows the original, a hit for the original can therefore return the depfile of the copy. To detect
that, the cached depfile carries a checksum of the files that it lists.
"""

from __future__ import annotations

import os
import zlib

from torchforge.runtime.files import read_bytes_or_empty, remove_files, write_atomically
from torchforge.runtime.launcher.invocation import (
    append_dependencies,
    capture_output,
    get_include_directories,
    get_option_value,
    read_dependencies,
    remove_options,
)

_SYSTEM_DIRECTORIES = ("/usr/", "/lib/")
# The checksum is written as a rule without prerequisites, which ccache ignores.
_CHECKSUM_RULE_PREFIX = b"\nforge-checksum-"


def may_be_stale(command: list[str], cached_checksum: bytes) -> bool:
    """Return whether the object that ccache returned for `command` must be recompiled.

    Listing the include directories is enough to accept nearly every object. The preprocessor decides the other cases.
    """
    depfile = get_option_value(command, "-MF")
    if cached_checksum != _compute_dependency_checksum(depfile):
        return True
    search = _HeaderSearch(command)
    has_probed_headers = bool(search.find_unlisted_probed_headers())
    if has_probed_headers and not _does_compiler_list_probed_headers():
        return True
    if not has_probed_headers and not search.has_shadowing_candidate():
        return False

    scan_command = [
        argument for argument in remove_options(command, "-o", "-MF", "-MT") if argument not in ("-c", "-MD")
    ]
    current_depfile = f"{depfile}.now"
    try:
        if capture_output([*scan_command, "-M", "-MF", current_depfile]) is None:
            return True
        return not _resolve_parent_directories(read_dependencies(current_depfile)) <= search.dependencies
    finally:
        remove_files(current_depfile)


def add_probed_headers(command: list[str]) -> None:
    """Add to the depfile the headers that `__has_include` found and no file included, which GCC omits."""
    if _does_compiler_list_probed_headers():
        return
    probed_headers = _HeaderSearch(command).find_unlisted_probed_headers()
    if probed_headers:
        append_dependencies(get_option_value(command, "-MF"), probed_headers)


def append_checksum(depfile: str) -> None:
    checksum = _compute_dependency_checksum(depfile)
    if checksum:
        rules = read_bytes_or_empty(depfile).rstrip(b"\n")
        write_atomically(depfile, rules + _CHECKSUM_RULE_PREFIX + checksum + b":\n")


def pop_checksum(depfile: str) -> bytes:
    """Remove the checksum from `depfile` and return it. The result is empty if there is none."""
    rules, match, checksum = read_bytes_or_empty(depfile).partition(_CHECKSUM_RULE_PREFIX)
    if match:
        write_atomically(depfile, rules + b"\n")
    return checksum.strip(b": \n")


def _compute_dependency_checksum(depfile: str) -> bytes:
    """Return a checksum of the files that `depfile` lists. Cache entries contain it, so its format must not change."""
    file_checksums = [b"%x" % zlib.crc32(_read_dependency(path)) for path in read_dependencies(depfile)]
    if not file_checksums:
        return b""
    return b"%x" % zlib.crc32(b" ".join(file_checksums))


def _does_compiler_list_probed_headers() -> bool:
    return os.environ.get("FORGE_COMPILER") == "clang"


class _HeaderSearch:
    """Searches the include directories of one compile for unlisted headers: those that its depfile omits."""

    def __init__(self, command: list[str]) -> None:
        self.dependencies = _resolve_parent_directories(read_dependencies(get_option_value(command, "-MF")))
        self._include_directories = [
            os.path.realpath(directory) for directory in get_include_directories(command, "-iquote", "-I", "-isystem")
        ]
        self._contents_by_path = {
            path: _read_dependency(path) for path in self.dependencies if not path.startswith(_SYSTEM_DIRECTORIES)
        }
        self._directories_by_entry: dict[str, list[str]] = {}
        if self.dependencies:
            # `#include "name"` also searches the directory of the including file.
            for directory in {*self._include_directories, *map(os.path.dirname, self._contents_by_path)}:
                for entry in _list_directory(directory):
                    self._directories_by_entry.setdefault(entry, []).append(directory)

    def find_unlisted_probed_headers(self) -> list[str]:
        """Return the unlisted headers that a `__has_include` in a dependency can find."""
        headers = set()
        for path, content in self._contents_by_path.items():
            for name in _parse_probed_names(content):
                for directory in self._find_directories_with_unlisted_header(name):
                    if directory in self._include_directories or directory == os.path.dirname(path):
                        headers.add(f"{directory}/{name}")
        return sorted(headers)

    def has_shadowing_candidate(self) -> bool:
        """Return whether an unlisted header matches a name by which a dependency is included."""
        prefixes = tuple(f"{directory}/" for directory in self._include_directories)
        include_names = {name for path in self.dependencies for name in _get_possible_include_names(path, prefixes)}
        for name in include_names:
            for directory in self._find_directories_with_unlisted_header(name):
                if self._can_include_from(directory, name):
                    return True
        return False

    def _can_include_from(self, directory: str, name: str) -> bool:
        """Return whether a dependency spells `name` in a form for which the compiler searches `directory`."""
        spellings = [os.fsencode(f'"{name}"')]
        if directory in self._include_directories:
            spellings.append(os.fsencode(f"<{name}>"))
            includers = self.dependencies
        else:
            includers = {path for path in self.dependencies if os.path.dirname(path) == directory}
        for path in includers:
            content = self._contents_by_path.get(path) or _read_dependency(path)
            if any(spelling in content for spelling in spellings):
                return True
        return False

    def _find_directories_with_unlisted_header(self, name: str) -> list[str]:
        directories = []
        for directory in self._directories_by_entry.get(name.partition("/")[0], ()):
            path = f"{directory}/{name}"
            if path in self.dependencies or not os.path.isfile(path):
                continue
            if not _resolve_parent_directories([path]) <= self.dependencies:
                directories.append(directory)
        return directories


def _get_possible_include_names(header: str, directory_prefixes: tuple[str, ...]) -> list[str]:
    """Return the names that can resolve to `header`, through `directory_prefixes` or else a built-in directory."""
    if header.startswith(directory_prefixes):
        return [header[len(prefix) :] for prefix in directory_prefixes if header.startswith(prefix)]
    components = header.rpartition("/include/")[2].split("/")
    return ["/".join(components[start:]) for start in range(len(components)) if components[start]]


def _parse_probed_names(content: bytes) -> list[str]:
    """Return the header name of each `__has_include` in `content`. `re` takes too long to import."""
    names = []
    for remainder in content.split(b"__has_include")[1:]:
        operand = remainder.partition(b")")[0].partition(b"(")[2].strip()
        if operand.startswith((b"<", b'"')):
            names.append(os.fsdecode(operand[1:-1]))
    return names


def _read_dependency(path: str) -> bytes:
    """Return the content of `path`, or no bytes if it is unreadable: a cached depfile can list another user's file."""
    try:
        return read_bytes_or_empty(path)
    except OSError:
        return b""


def _list_directory(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except OSError:
        return []


def _resolve_parent_directories(paths: list[str]) -> set[str]:
    """Return `paths` with the symlinks in their directories resolved. Each directory is resolved only once."""
    real_directories: dict[str, str] = {}
    resolved_paths = set()
    for path in paths:
        directory, _, name = path.rpartition("/")
        if directory not in real_directories:
            real_directories[directory] = os.path.realpath(directory or ".")
        resolved_paths.add(f"{real_directories[directory]}/{name}")
    return resolved_paths
