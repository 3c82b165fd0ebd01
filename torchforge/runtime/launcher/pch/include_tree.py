"""The headers that one source includes, as the preprocessor reports them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from functools import cached_property

from torchforge.runtime.files import read_bytes_or_empty
from torchforge.runtime.launcher.invocation import get_include_directories

SOURCE_SUFFIXES = (".cpp", ".cc")
_HEADER_SUFFIXES = (".h", ".hpp")
_INCLUDE_GUARD = re.compile(rb"#[ \t]*pragma[ \t]+once|#[ \t]*ifndef[ \t]+(\w+)\s*\n#[ \t]*define[ \t]+\1\b")
_STANDARD_HEADER = re.compile(r"/c\+\+/[^/]+/([a-z_]+)$")
# For each byte, the standard library compiles much faster than the code that instantiates it.
_STANDARD_LIBRARY_SIZE_DIVISOR = 4


class IncludeTree:
    def __init__(self, dependencies: list[str], include_trace: str, get_signature: Callable[[str], str]) -> None:
        """`dependencies` are the paths in the depfile, and `include_trace` is the compiler's output for `-H`."""
        self.dependencies = dependencies
        """The source, then the files that it includes in the order of their first inclusion."""
        self.headers = frozenset(path for path in dependencies[1:] if not path.endswith(SOURCE_SUFFIXES))
        self.signatures = {path: get_signature(path) for path in dependencies}
        self._inclusions: list[tuple[int, str]] = []
        """The nesting depth and the path of each included file, in order. The source's direct includes have depth 1."""
        for line in include_trace.splitlines():
            if line.startswith("."):
                dots, _, path = line.partition(" ")
                self._inclusions.append((len(dots), normalize_path(path)))

    @cached_property
    def _weighted_sizes(self) -> dict[str, int]:
        sizes = {}
        for path in self.dependencies:
            sizes[path] = get_file_size(path)
            if "/c++/" in path:
                sizes[path] //= _STANDARD_LIBRARY_SIZE_DIVISOR
        return sizes

    def get_weighted_size(self, headers: frozenset[str]) -> int:
        """Return the total size of `headers` in bytes, weighted to estimate their compile time."""
        return sum(map(self._weighted_sizes.__getitem__, headers))

    def get_headers_read_until_end_of(self, path: str) -> set[str]:
        """Return the headers that the preprocessor has opened when it reaches the end of `path`."""
        headers: set[str] = set()
        path_depth = None
        for depth, header in self._inclusions:
            if path_depth is not None and depth <= path_depth:
                break
            headers.add(header)
            if path_depth is None and header == path:
                path_depth = depth
        return headers

    def get_headers_completed_before(self, path: str) -> set[str]:
        """Return the headers that the preprocessor has read entirely when it opens `path`."""
        headers: set[str] = set()
        include_stack: list[str] = []
        for depth, header in self._inclusions:
            del include_stack[depth - 1 :]
            if header == path:
                return headers.difference(include_stack)
            include_stack.append(header)
            headers.add(header)
        return set()

    def get_transitive_includes(self, includer: str, path_suffixes: tuple[str, ...]) -> set[str]:
        """Return the direct includes of `includer` that end in `path_suffixes`, and their includes outside /usr."""
        headers: set[str] = set()
        include_stack = [self.dependencies[0]]
        for depth, header in self._inclusions:
            include_stack[depth:] = [header]
            is_direct = include_stack[-2] == includer and header.endswith(path_suffixes)
            if is_direct or (not headers.isdisjoint(include_stack) and not header.startswith("/usr/")):
                headers.add(header)
        return headers

    def get_include_names(self, headers: frozenset[str], flags: list[str]) -> list[str]:
        """Return the `#include <...>` names of the outermost `headers` that can be included directly with `flags`."""
        user_prefixes = _get_directory_prefixes(flags, "-I")
        system_prefixes = _get_directory_prefixes(flags, "-isystem")
        names = []
        skipped_subtree_depth = None
        for depth, path in self._inclusions:
            if skipped_subtree_depth is not None and depth > skipped_subtree_depth:
                continue
            skipped_subtree_depth = depth
            # A system header must remain a system header, so it is named relative to the innermost system directory.
            prefix = max(_get_matching_prefixes(path, system_prefixes), key=len, default=None)
            is_system_header = prefix is not None
            if not is_system_header:
                # The longest name is the least likely to resolve to another file.
                prefix = min(_get_matching_prefixes(path, user_prefixes), key=len, default=None)

            standard_header = _STANDARD_HEADER.search(path)
            if path in headers and standard_header:
                names.append(standard_header[1])
            elif path in headers and prefix is not None and _is_guarded_header(path):
                names.append(path[len(prefix) :])
            elif prefix is not None and not is_system_header:
                # This user header is not named, but the headers that it includes can be.
                skipped_subtree_depth = None
        return names


def get_ctime_ns(path: str) -> int:
    """Return the time of the last change to `path`, which `touch` cannot set back, or 0 if it does not exist."""
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return 0


def get_file_size(path: str) -> int:
    """Return the size of `path` in bytes, or 0 if it does not exist."""
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


def normalize_path(path: str) -> str:
    """Apply `os.path.normpath`, which is slow, only to a path that needs it."""
    if path.startswith("./") or "/." in path.lstrip("./") or "//" in path:
        return os.path.normpath(path)
    return path


def _is_guarded_header(path: str) -> bool:
    return path.endswith(_HEADER_SUFFIXES) and _INCLUDE_GUARD.search(read_bytes_or_empty(path)) is not None


def _get_directory_prefixes(flags: list[str], option: str) -> list[str]:
    """Return the directories that `option` specifies in `flags`, each with a trailing slash."""
    return [os.path.join(os.path.normpath(directory), "") for directory in get_include_directories(flags, option)]


def _get_matching_prefixes(path: str, prefixes: list[str]) -> list[str]:
    """Return the `prefixes` whose directories contain `path`. The working directory is returned as ""."""
    matches = [prefix for prefix in prefixes if path.startswith(prefix) and not path.startswith("../", len(prefix))]
    if "./" in prefixes and not path.startswith(("/", "../")):
        matches.append("")
    return matches
