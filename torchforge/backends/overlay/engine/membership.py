"""Determine the library, and the CMake target in it, that a source belongs to."""

from __future__ import annotations

import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.cmake_model.model import CompiledTarget
from torchforge.backends.overlay.engine.cmake_model.values import matches_pattern


class _SourceGlob(NamedTuple):
    literal_prefix: str
    """The text before the first wildcard, which rejects most paths quickly."""
    pattern: str
    target: str


class _SourceGroup(NamedTuple):
    directory: str
    is_recursive: bool
    is_cuda: bool


class TargetMembership:
    """CMake lists most sources. A new or generated one that it does not list is assigned like its neighbours."""

    def __init__(self, targets: Mapping[str, CompiledTarget], get_sources: Callable[[], Iterable[str]]) -> None:
        self._targets = targets
        self._get_sources = get_sources
        self._targets_by_path: dict[str, list[str]] = {}
        self._globs: list[_SourceGlob] = []
        for name, target in targets.items():
            for source in target["sources"]:
                if "*" in source:
                    self._globs.append(_SourceGlob(source.partition("*")[0], source, name))
                else:
                    self._targets_by_path.setdefault(source, []).append(name)

    def get_listing_targets(self, path: str) -> list[str]:
        """Return the targets that name `path` or match it by a glob pattern."""
        names = list(self._targets_by_path.get(path, ()))
        for literal_prefix, pattern, name in self._globs:
            if path.startswith(literal_prefix) and matches_pattern(path, pattern):
                names.append(name)
        return names

    def get_listing_libraries(self, path: str) -> list[str]:
        """Return the libraries of the targets that list `path`."""
        if torch_layout.KERNEL_SOURCE.match(path):
            # CMake lists a generated wrapper for each variant instead.
            return [torch_layout.CPU]
        return list(dict.fromkeys(self._targets[name]["library"] for name in self.get_listing_targets(path)))

    def get_target(self, path: str, library: str) -> str:
        """Return the target whose flags compile `path` for `library`."""
        names = self.get_listing_targets(path)
        return next((name for name in names if self._targets[name]["library"] == library), library)

    def get_neighbour_libraries(self, path: str) -> list[str]:
        """Return the libraries of the sources in the same top-level directory as `path`, the nearest first."""
        is_cuda = path.endswith(".cu") or "CUDA" in posixpath.basename(path)
        libraries: list[str] = []
        directory = posixpath.dirname(path)
        while directory:
            for is_recursive in (False, True):
                counts = self._library_counts.get(_SourceGroup(directory, is_recursive, is_cuda), Counter())
                libraries += [library for library, _ in counts.most_common()]
            directory = posixpath.dirname(directory)
        other_language = _SourceGroup(path.partition("/")[0], is_recursive=True, is_cuda=not is_cuda)
        libraries += self._library_counts.get(other_language, ())
        return list(dict.fromkeys(libraries))

    @cached_property
    def _library_counts(self) -> dict[_SourceGroup, Counter[str]]:
        """The number of sources that each library has in each group."""
        counts: dict[_SourceGroup, Counter[str]] = {}
        for path in self._get_sources():
            libraries = self.get_listing_libraries(path)
            if not libraries:
                continue
            is_cuda = path.endswith(".cu")
            directory = path.rpartition("/")[0]
            groups = [_SourceGroup(directory, is_recursive=False, is_cuda=is_cuda)]
            while directory:
                groups.append(_SourceGroup(directory, is_recursive=True, is_cuda=is_cuda))
                directory = directory.rpartition("/")[0]
            for group in groups:
                counts.setdefault(group, Counter())[libraries[0]] += 1
        return counts
