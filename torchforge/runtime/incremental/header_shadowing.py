"""Find the compiles that a new header can change although none of their recorded inputs changed.

A new header matters if it *shadows* another, that is, an `#include` now finds it first, or if a source tests for it
with `__has_include`.
"""

from __future__ import annotations

import os

from torchforge.runtime.files import read_bytes_if_readable, read_text_or_empty
from torchforge.runtime.incremental.ninja_logs import DepsLog
from torchforge.runtime.snapshot import DirectorySnapshot, find_files_modified_between, list_directory

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Iterable

    from torchforge.runtime.incremental.step_state import StepState

_HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".cuh", ".inc", ".inl")


class NewHeaderEffects:
    def __init__(self, shadowed_objects: dict[str, str], has_include_sources: dict[str, str]) -> None:
        self.shadowed_objects = shadowed_objects
        """By object file, the new file that may shadow one of its headers."""
        self.has_include_sources = has_include_sources
        """By source or header, the new header or directory that it names in a `__has_include`."""


class _DirectoryChanges:
    """The entries of the directories that differ between two snapshots, except for `ignored_paths`."""

    def __init__(self, previous: DirectorySnapshot, current: DirectorySnapshot, ignored_paths: set[str]) -> None:
        self.added: list[str] = []
        """The entries that were added to a directory."""
        self.retained: list[str] = []
        """The entries of a touched directory that are in both snapshots."""
        self.first_seen: list[str] = []
        """The entries of the directories that are not in `previous`."""

        def join_paths(directory: str, names: Iterable[str]) -> list[str]:
            paths = (f"{directory}/{name}" for name in names)
            return [path for path in paths if path not in ignored_paths]

        for directory, names in current.entry_names.items():
            if directory not in previous.signatures:
                self.first_seen += join_paths(directory, names)
            elif current.signatures[directory] != previous.signatures[directory]:
                self.added += join_paths(directory, names - previous.entry_names[directory])
                self.retained += join_paths(directory, names & previous.entry_names[directory])


def rescan_search_directories(
    build_dir: str, state: StepState, build_interval_ns: tuple[int, int] | None
) -> NewHeaderEffects:
    """Update `state.search_directories`, and return the effects of the files that are new in them.

    After a build, `build_interval_ns` is its start and end time.
    """
    headers = state.discovered_inputs
    include_dirs = state.graph.include_dirs
    previous_snapshot = state.search_directories
    state.search_directories = _scan_search_directories(previous_snapshot, headers, include_dirs)
    state.search_directories.remove_directory(f"{build_dir}/forge")

    configured_files = read_text_or_empty(f"{build_dir}/forge/configured.txt").splitlines()
    generated_files = {*state.graph.outputs, *state.output_signatures, *configured_files}
    changes = _DirectoryChanges(previous_snapshot, state.search_directories, generated_files)
    added_files = changes.added
    first_seen_files = changes.first_seen
    if build_interval_ns:
        # A file that existed before and after the build may have been absent while a compiler searched for it.
        added_files += find_files_modified_between(changes.retained, *build_interval_ns)
        # The compilers have already seen the files that are older than the build.
        first_seen_files = list(find_files_modified_between(first_seen_files, *build_interval_ns))

    added_source_files = [path for path in added_files if not path.startswith(f"{build_dir}/")]
    return NewHeaderEffects(
        shadowed_objects=_find_shadowed_objects(added_files + first_seen_files, headers, include_dirs, build_dir),
        has_include_sources=_find_has_include_sources(added_source_files, headers - generated_files),
    )


def _scan_search_directories(
    previous: DirectorySnapshot, headers: Iterable[str], include_dirs: Collection[str]
) -> DirectorySnapshot:
    """Return a snapshot of every directory in which a compiler may have searched for one of `headers`.

    For `#include <a/b/c.h>` these are each base directory, and its subdirectories `a` and `a/b` where they exist.
    """
    header_directories = {os.path.dirname(header) for header in headers}
    # The tree of directory prefixes in #include names, such as {"": {"a"}, "/a": {"b"}}.
    child_names: dict[str, set[str]] = {}
    for directory in header_directories:
        for prefix in _get_include_names(directory, include_dirs):
            while prefix:
                prefix, _, child_name = prefix.rpartition("/")
                child_names.setdefault(prefix, set()).add(child_name)

    snapshot = DirectorySnapshot()
    # A quoted #include is first searched for in the directory of the including file, so that is a base directory too.
    queue = [(base_directory, "") for base_directory in {*include_dirs, *header_directories}]
    for base_directory, prefix in queue:
        directory = base_directory + prefix
        if directory not in snapshot.signatures:
            snapshot.record_directory(directory, previous)
        for child_name in child_names.get(prefix, set()) & snapshot.entry_names[directory]:
            queue.append((base_directory, f"{prefix}/{child_name}"))
    return snapshot


def _get_include_names(path: str, include_dirs: Iterable[str]) -> list[str]:
    """Return `path` relative to each of `include_dirs` that contains it, with a leading slash."""
    return [path[len(directory) :] for directory in include_dirs if path.startswith(f"{directory}/")]


def _find_shadowed_objects(
    new_files: Iterable[str], headers: Iterable[str], include_dirs: Collection[str], build_dir: str
) -> dict[str, str]:
    """Map each object file to the one of `new_files` that its compile may now find instead of one of `headers`."""
    headers_by_name: dict[str, list[str]] = {}
    for header in headers:
        headers_by_name.setdefault(header.rpartition("/")[2], []).append(header)

    # The key is a new file and the base directory from which it has the same #include name as the headers.
    shadowed_headers: dict[tuple[str, str], list[str]] = {}
    for new_file in new_files:
        for header in headers_by_name.get(new_file.rpartition("/")[2], ()):
            for include_name in _get_include_names(header, include_dirs):
                if header != new_file and new_file.endswith(include_name):
                    shadowed_headers.setdefault((new_file, new_file.removesuffix(include_name)), []).append(header)
    if not shadowed_headers:
        return {}

    deps_log = DepsLog(build_dir)
    shadowed_objects = {}
    for (new_file, base_directory), candidates in shadowed_headers.items():
        outputs = set(deps_log.find_dependent_outputs(candidates))
        outputs -= deps_log.find_dependent_outputs([new_file]).keys()
        if base_directory not in include_dirs:
            # Only a quoted #include in a file of `base_directory` searches there.
            sibling_files = [path for path in deps_log.paths if os.path.dirname(path) == base_directory]
            outputs &= deps_log.find_dependent_outputs(sibling_files).keys()
        shadowed_objects.update({output: new_file for output in outputs if output.endswith(".o")})
    return shadowed_objects


def _find_has_include_sources(new_paths: Iterable[str], sources: Iterable[str]) -> dict[str, str]:
    """Map each of `sources` to the header or directory in `new_paths` that can satisfy a `__has_include` in it."""
    new_paths_by_name: dict[str, list[str]] = {}
    for path in new_paths:
        if path.endswith(_HEADER_SUFFIXES) or _is_directory_with_headers(path):
            new_paths_by_name.setdefault(os.path.basename(path), []).append(path)
    if not new_paths_by_name:
        return {}
    import re

    has_include_pattern = re.compile(rb'__has_include(?:_next)?\s*\(\s*[<"]([^>"\n]+)')
    matches = {}
    for source in sources:
        if _is_library(source):
            continue
        for include_name in has_include_pattern.findall(read_bytes_if_readable(source)):
            components = os.fsdecode(include_name).split("/")
            for index, component in enumerate(components):
                for new_path in new_paths_by_name.get(component, ()):
                    if os.path.exists(os.path.join(new_path, *components[index + 1 :])):
                        matches[source] = new_path
    return matches


def _is_library(path: str) -> bool:
    return path.endswith((".a", ".so")) or ".so." in path


def _is_directory_with_headers(path: str) -> bool:
    return any(name.endswith(_HEADER_SUFFIXES) for name in list_directory(path))
