"""The `#include` lines of the checkout, under every condition. It is a superset of what any compile includes."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from torchforge.backends.overlay.engine import naming, torch_layout
from torchforge.backends.overlay.engine.cache import get_or_compute_shared
from torchforge.backends.overlay.engine.syntax.conditions import Include, iter_includes
from torchforge.backends.overlay.engine.tree import SourceTree
from torchforge.runtime.graph_search import compute_closure

PYTHON_NODE = "<Python>"
_COMPUTED_INCLUDE_NODE = "?"
_COMPUTED_INCLUDE = re.compile(r"^[ \t]*#[ \t]*(?:include(?:[ \t]+[^\s<\"]|_next|\\)|import\b|embed\b)", re.MULTILINE)
_HAS_INCLUDE = re.compile(r'__has_include(?:_next)?\s*\(\s*[<"]([^>"\n]+)')
_INCLUDE_IN_TEMPLATE = re.compile(r'#include\s*\\?[<"]([^>"\s\\{$]+)')
_CODE_SUFFIXES = (*torch_layout.SOURCE_SUFFIXES, *torch_layout.HEADER_SUFFIXES)

Includers = dict[str, list[str]]
"""The direct includers of each file or node."""


def get_generator_node(generator: str) -> str:
    """Return the node that represents all the output of `generator` until it has run."""
    return f"<{generator} output>"


def get_external_node(name: str) -> str:
    """Return the node for the third-party header `name`, or for all headers in the directory `name`."""
    return f"<{name}>"


def is_code(path: str) -> bool:
    """Return whether `path` is a C, C++ or CUDA file of PyTorch's own, and not a generator's template."""
    is_native = path.startswith(torch_layout.NATIVE_DIRECTORIES) or path.count("/") == 1
    return is_native and path.endswith(_CODE_SUFFIXES) and not torch_layout.GENERATOR_TEMPLATE.search(path)


class IncludeGraph:
    """It starts from the base commit. Edges are only added, since a superfluous includer merely costs time."""

    def __init__(
        self,
        tree: SourceTree,
        macros: Mapping[str, str],
        include_directories: Sequence[str],
        generator_inputs: Mapping[str, Sequence[str]],
    ) -> None:
        """`generator_inputs` has the files that the `#include` lines of each generator's output can come from."""
        self._tree = tree
        self._macros = macros
        self._generator_inputs = generator_inputs
        self._include_prefixes = [posixpath.join(directory, "") for directory in include_directories]
        self._paths = tree.base_files | tree.wheel_generated_headers
        self._closures: dict[str, set[str]] = {}
        self._includers: Includers = {}
        self._unconditional_includers: Includers = {}
        """Only the `#include` lines that are active with the wheel's macros."""
        self._includers_by_name: Includers = {}
        """By the name as it is spelled in `#include` or `__has_include`, whichever file that resolves to."""
        self._includers, self._unconditional_includers, self._includers_by_name = get_or_compute_shared(
            tree, "includes", self._read_base
        )

    def __contains__(self, path: str) -> bool:
        """Return whether any file includes `path`."""
        return path in self._includers

    def add_files(self, paths: Iterable[str]) -> None:
        """Add the edges of the current version of `paths`, and of the files that may now find one of them."""
        paths = set(paths)
        new_paths = paths - self._paths
        self._paths |= paths
        self._closures.clear()
        for path in new_paths:
            for includer in self.find_naming_files(path):
                self._includers.setdefault(path, []).append(includer)
        for path in paths:
            self._add_text(path, self._tree.read_current_text(path))

    def get_direct_includers(self, path: str) -> list[str]:
        return self._includers.get(path, [])

    def get_transitive_includers(self, path: str) -> set[str]:
        """Return `path` and every file that includes it, directly or indirectly."""
        if path not in self._closures:
            self._closures[path] = compute_closure(self._includers, [path])
        return self._closures[path]

    def find_possible_includers(self, paths: Iterable[str]) -> set[str]:
        """Return the transitive includers of `paths`, counting a computed `#include` as including any header."""
        nodes = list(paths)
        if not all(path.endswith(torch_layout.SOURCE_SUFFIXES) for path in nodes):
            nodes.append(_COMPUTED_INCLUDE_NODE)
        return compute_closure(self._includers, nodes)

    def find_naming_files(self, path: str) -> set[str]:
        """Return the files with an `#include` or a `__has_include` that a file at `path` could satisfy."""
        components = path.split("/")
        names = ["/".join(components[start:]) for start in range(len(components))]
        return {
            includer
            for name in names
            for includer in self._includers_by_name.get(name, ())
            if path.removesuffix(name) in (*self._include_prefixes, posixpath.join(posixpath.dirname(includer), ""))
        }

    def get_unconditional_includers(self, node: str) -> set[str]:
        """Return the transitive includers of `node` through the lines that are active with the wheel's macros."""
        return compute_closure(self._unconditional_includers, [node])

    def get_external_names(self) -> list[str]:
        """Return the first path component of each `#include` name that the checkout lacks, under any condition."""
        return _list_external_nodes(self._includers)

    def list_required_external_headers(self) -> list[str]:
        """Return the names that some file is certain to include, and that are neither in the checkout nor generated."""
        return _list_external_nodes(self._unconditional_includers)

    def list_external_headers(self) -> list[str]:
        """Return the names that some file includes under any condition, and that are not PyTorch's."""
        return sorted(filter(self.is_external, self._includers_by_name))

    def is_external(self, name: str) -> bool:
        """Return whether `#include <name>` names a header that is neither in the checkout nor generated from it."""
        return not (self._resolve_include("", Include(name)) or naming.get_header_generator(name))

    def find_included_files(self, path: str) -> set[str]:
        """Return the files that the current version of `path` includes directly."""
        includes = iter_includes(self._tree.read_current_text(path), self._macros)
        return {target for include in includes for target in self._resolve_include(path, include)}

    def _read_base(self) -> tuple[Includers, Includers, Includers]:
        for generator, inputs in self._generator_inputs.items():
            for path in inputs:
                if not is_code(path):
                    for name in _INCLUDE_IN_TEMPLATE.findall(self._tree.read_base_text(path)):
                        self._add_include(get_generator_node(generator), Include(name))
        for path in sorted(self._paths):
            if is_code(path):
                self._add_text(path, self._tree.read_base_text(path))
            for generator in self._list_including_generators(path):
                self._includers.setdefault(path, []).append(get_generator_node(generator))
        return self._includers, self._unconditional_includers, self._includers_by_name

    def _list_including_generators(self, path: str) -> list[str]:
        """Return the generators whose output may include `path` by a name that they compute."""
        if path.startswith(torch_layout.UFUNC_DIRECTORY):
            return [torch_layout.ATEN]
        if path not in self._tree.wheel_generated_headers:
            return []
        if path.startswith("aten/"):
            return [torch_layout.ATEN, torch_layout.AUTOGRAD]
        return [torch_layout.AUTOGRAD]

    def _add_text(self, path: str, text: str) -> None:
        for include in iter_includes(text, self._macros):
            self._add_include(path, include)
        if "__has_include" in text:
            for name in _HAS_INCLUDE.findall(text):
                self._add_include(path, Include(name, is_quoted=True))
        if _COMPUTED_INCLUDE.search(text):
            self._includers.setdefault(_COMPUTED_INCLUDE_NODE, []).append(path)

    def _add_include(self, path: str, include: Include) -> None:
        name = include.name
        targets = self._resolve_include(path, include)
        unconditional_targets = targets
        if not targets:
            generator = naming.get_header_generator(name)
            if generator and include.is_active:
                targets = unconditional_targets = [get_generator_node(generator)]
            else:
                is_python = torch_layout.PYTHON_HEADER.match(name)
                targets = [PYTHON_NODE if is_python else get_external_node(name.partition("/")[0])]
                unconditional_targets = [get_external_node(name)]
        self._includers_by_name.setdefault(name, []).append(path)
        for target in targets:
            self._includers.setdefault(target, []).append(path)
        if include.is_active:
            for target in unconditional_targets:
                self._unconditional_includers.setdefault(target, []).append(path)

    def _resolve_include(self, path: str, include: Include) -> list[str]:
        name = include.name
        candidates = [posixpath.normpath(prefix + name) for prefix in self._include_prefixes]
        if include.is_quoted:
            candidates.insert(0, posixpath.normpath(posixpath.join(posixpath.dirname(path), name)))
        for candidate in candidates:
            if candidate in self._paths:
                return [candidate]
        if not include.is_quoted and "/" not in name:
            return []
        # Some targets have include directories of their own.
        namesakes = self._paths_by_file_name.get(posixpath.basename(name), ())
        return [namesake for namesake in namesakes if namesake.endswith(f"/{name}")]

    @cached_property
    def _paths_by_file_name(self) -> dict[str, list[str]]:
        paths: dict[str, list[str]] = {}
        for path in self._paths:
            if path.startswith(torch_layout.NATIVE_DIRECTORIES):
                paths.setdefault(posixpath.basename(path), []).append(path)
        return paths


def _list_external_nodes(includers: Includers) -> list[str]:
    return [node[1:-1] for node in includers if node.startswith("<") and not node.endswith(" output>")]
