"""Selects the libraries of the wheel that a source belongs to, by the CMake files and the wheel's symbol tables."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Iterator

from torchforge.backends.overlay.engine import naming, torch_layout
from torchforge.backends.overlay.engine.analysis.include_graph import PYTHON_NODE, IncludeGraph
from torchforge.backends.overlay.engine.build_context import NO_VARIANT, BuildContext


class LibrarySelector:
    """A library is identified by the name of its CMake target."""

    def __init__(self, context: BuildContext, include_graph: IncludeGraph) -> None:
        self._context = context
        self._membership = context.membership
        self._libraries = context.libraries
        self._include_graph = include_graph

    def get_candidate_libraries(self, path: str) -> list[str]:
        """Return the libraries that the source `path` may belong to, most likely first."""
        listing_libraries = self._membership.get_listing_libraries(path)
        if listing_libraries:
            return listing_libraries
        libraries = self._membership.get_neighbour_libraries(path)
        if path in self._context.tree.base_files:
            libraries = libraries or self._list_all_libraries(path)
            return [library for library in libraries if self._has_unlisted_object(library, path)]
        uses_python = path in self._include_graph.get_transitive_includers(PYTHON_NODE)
        return sorted(libraries, key=lambda library: self._libraries.uses_python(library) != uses_python)

    def find_for_existing_source(self, path: str, excluded_libraries: Collection[str] = ()) -> str | None:
        """Return the first library that has an object for `path`, or None if the wheel was built without it."""
        return next(self._iter_containing_libraries(path, excluded_libraries), None)

    def find_all_for_existing_source(self, path: str, excluded_libraries: Collection[str] = ()) -> list[str]:
        """Return each library that has an object for `path`. There are several only if CMake lists it for each."""
        libraries = list(self._iter_containing_libraries(path, excluded_libraries))
        return libraries if self._membership.get_listing_libraries(path) else libraries[:1]

    def find_for_new_source(self, path: str) -> str | None:
        """Return the library to add `path` to, or None for a CUDA source if the wheel has no CUDA."""
        if torch_layout.CUDA_SOURCE.search(path) and not self._context.wheel.cuda_version:
            return None
        # A source of the base commit is new if an edited CMake file starts to list it. It then has no candidates.
        libraries = self.get_candidate_libraries(path) or self._membership.get_neighbour_libraries(path)
        return next(iter(libraries), torch_layout.CPU)

    def _iter_containing_libraries(self, path: str, excluded_libraries: Collection[str]) -> Iterator[str]:
        variant = NO_VARIANT
        if torch_layout.KERNEL_SOURCE.match(path):
            variant = self._context.runnable_variants[0]
        object_name = naming.get_object_name(posixpath.basename(path), variant)
        for library in self.get_candidate_libraries(path):
            objects = self._libraries[library].object_ranges
            # A stripped library lists no objects. It is selected here and refused later, with that reason.
            if library not in excluded_libraries and (object_name in objects or not objects):
                yield library

    def _list_all_libraries(self, path: str) -> list[str]:
        """Return the wheel's libraries for a source near which CMake lists none, so that their symbol tables decide."""
        targets = self._context.baseline.cmake_model["targets"].values()
        libraries = dict.fromkeys(target["library"] for target in targets)
        top_directory = path.partition("/")[0]
        return sorted(libraries, key=lambda library: not library.startswith(top_directory))

    def _has_unlisted_object(self, library: str, path: str) -> bool:
        """Return whether `library` has more objects with the file name of `path` than CMake's lists account for."""
        file_name = posixpath.basename(path)
        objects = self._libraries[library].object_ranges
        if file_name not in objects:
            return not objects
        same_name_sources = [source for source in self._context.baseline.sources if source.endswith(f"/{file_name}")]
        listed_count = sum(library in self._membership.get_listing_libraries(source) for source in same_name_sources)
        return len(objects[file_name]) > listed_count
