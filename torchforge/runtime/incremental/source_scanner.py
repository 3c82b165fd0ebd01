"""List the files that CMake's globs can match, and read git revisions."""

from __future__ import annotations

import fnmatch
import glob
import os

from torchforge.runtime.files import get_file_signature, read_bytes_if_readable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_NATIVE_SUFFIXES = (".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".cuh", ".inc", ".in", ".yaml")
_GENERATOR_SUFFIXES = (*_NATIVE_SUFFIXES, ".py", ".pyi")
_GENERATED_DIRECTORY_NAMES = frozenset({"generated", "packaged", "__pycache__"})


class _DirectoryListing:
    def __init__(self) -> None:
        self.directory_names: list[str] = []
        self.file_names: list[str] = []


class SourceScanner:
    """Scan the checkout at `root`, reading each directory once."""

    def __init__(self, root: str, package: str) -> None:
        self._root = root
        self._package = package
        self._listings: dict[str, _DirectoryListing] = {}
        self.read_signatures: dict[str, str] = {}
        """The signature of each directory and git file that was read. The results are valid until one changes."""

    def find_sources(self) -> set[str]:
        """Return the files that a glob without CONFIGURE_DEPENDS may match, since CMake does not report such globs.

        Each submodule in `third_party` is not scanned, but represented by the entry "<directory> at <revision>".
        """
        sources: set[str] = set()
        for relative_path, suffixes in self._get_suffixes_by_source_directory().items():
            for directory in self._walk_directories(f"{self._root}/{relative_path}", _GENERATED_DIRECTORY_NAMES):
                file_names = self._list_directory(directory).file_names
                sources.update(f"{directory}/{name}" for name in file_names if name.endswith(suffixes))
        for name in self._list_directory(f"{self._root}/third_party").directory_names:
            submodule = f"{self._root}/third_party/{name}"
            revision = self.read_revision(submodule)
            if revision:
                sources.add(f"{submodule} at {revision}")
        return sources

    def find_glob_differences(self, pattern: str, recorded_matches: list[str], *, is_recursive: bool) -> set[str]:
        """Return the new matches of `pattern`, and those of `recorded_matches` that no longer exist."""
        directory_pattern, name_pattern = os.path.split(pattern)
        directories = [directory_pattern]
        if not os.path.isdir(directory_pattern) and any(wildcard in directory_pattern for wildcard in "*?["):
            directories = glob.glob(directory_pattern)
        if is_recursive:
            directories = [path for top in directories for path in self._walk_directories(top, follow_symlinks=False)]
        current_matches = set()
        for directory in directories:
            for name in fnmatch.filter(self._list_directory(directory).file_names, name_pattern):
                current_matches.add(os.path.normpath(f"{directory}/{name}"))
        # CMake also matches directories and hidden files, so a recorded match counts only if it no longer exists.
        removed_files = {path for path in set(recorded_matches) - current_matches if not os.path.lexists(path)}
        return current_matches.difference(recorded_matches) | removed_files

    def read_revision(self, checkout: str) -> str:
        """Return a string that changes with the HEAD commit of `checkout`, or "" if it is not a git repository.

        git's files are read directly, because starting git for each submodule would be too slow.
        """
        git_directory = f"{checkout}/.git"
        if os.path.isfile(git_directory):
            git_directory = os.path.join(checkout, _read_git_file(git_directory).removeprefix("gitdir: "))
        head = self._read_watched_file(f"{git_directory}/HEAD")
        if not head.startswith("ref: "):
            return head
        branch = head.removeprefix("ref: ")
        common_directory = os.path.join(git_directory, _read_git_file(f"{git_directory}/commondir"))
        # All three are read in any case, so that all three are watched.
        loose_ref = self._read_watched_file(f"{common_directory}/{branch}")
        packed_refs = self._read_watched_file(f"{common_directory}/packed-refs")
        reftable_names = self._read_watched_file(f"{common_directory}/reftable/tables.list")
        packed_ref = "".join(line.split()[0] for line in packed_refs.splitlines() if line.endswith(f" {branch}"))
        return loose_ref or packed_ref or " ".join(reftable_names.split())

    def _get_suffixes_by_source_directory(self) -> dict[str, tuple[str, ...]]:
        package = self._package
        top_level_names = self._list_directory(self._root).directory_names
        native_directories = [name for name in top_level_names if os.path.isfile(f"{self._root}/{name}/CMakeLists.txt")]
        native_directories += [f"{package}/csrc", f"{package}/headeronly", f"{package}/lib/libshm", "test/cpp"]
        suffixes: dict[str, tuple[str, ...]] = dict.fromkeys(native_directories, _NATIVE_SUFFIXES)
        suffixes["tools"] = _GENERATOR_SUFFIXES
        suffixes[f"{package}gen"] = _GENERATOR_SUFFIXES
        # The build installs into the package directory, so only its source subdirectories are scanned.
        suffixes.pop(package, None)
        return suffixes

    def _read_watched_file(self, path: str) -> str:
        self.read_signatures[path] = get_file_signature(path)
        return _read_git_file(path)

    def _walk_directories(
        self, top: str, excluded_names: frozenset[str] = frozenset(), *, follow_symlinks: bool = True
    ) -> Iterator[str]:
        """Yield `top` and the directories below it. Follow a symlink once for each target, and never to an ancestor."""
        queue = [top]
        visited_targets = set()
        for directory in queue:
            yield directory
            for name in self._list_directory(directory).directory_names:
                if name in excluded_names:
                    continue
                path = f"{directory}/{name}"
                if os.path.islink(path):
                    target = os.path.realpath(path)
                    is_ancestor = os.path.realpath(directory).startswith(target)
                    if not follow_symlinks or target in visited_targets or is_ancestor:
                        continue
                    visited_targets.add(target)
                queue.append(path)

    def _list_directory(self, directory: str) -> _DirectoryListing:
        """Return the entries of `directory` that are not hidden, or none if it is not readable."""
        if directory in self._listings:
            return self._listings[directory]
        self.read_signatures[directory] = get_file_signature(directory)
        listing = _DirectoryListing()
        if os.path.isdir(directory) and os.access(directory, os.R_OK):
            for entry in os.scandir(directory):
                if entry.name.startswith("."):
                    continue
                if entry.is_dir():
                    listing.directory_names.append(entry.name)
                else:
                    listing.file_names.append(entry.name)
        self._listings[directory] = listing
        return listing


def _read_git_file(path: str) -> str:
    return os.fsdecode(read_bytes_if_readable(path)).strip()
