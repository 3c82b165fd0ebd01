"""Indexes the words and macros in the text of the wheel's commit, before preprocessing."""

from __future__ import annotations

import os
import re
from array import array
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from torchforge.backends.overlay.engine import naming, torch_layout
from torchforge.backends.overlay.engine.analysis.include_graph import IncludeGraph, is_code
from torchforge.backends.overlay.engine.analysis.preprocessed import find_instantiation_names
from torchforge.backends.overlay.engine.analysis.tokens import find_words
from torchforge.backends.overlay.engine.cache import get_or_compute, get_or_compute_shared
from torchforge.backends.overlay.engine.headers import HeaderSearch
from torchforge.backends.overlay.engine.syntax.outline import mask_string_literals, strip_comments
from torchforge.backends.overlay.engine.tree import SourceTree
from torchforge.common.files import read_text_if_readable
from torchforge.runtime.digest import compute_json_digest

# Token pasting is assumed to build an identifier from at most this many tokens.
_MAX_PASTED_TOKENS = 4
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(\([^)]*\))?(.*)", re.MULTILINE)
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include\w*[ \t]*[<"]([^>"\n]+)', re.MULTILINE)


class _Postings(NamedTuple):
    paths: list[str]
    path_indexes: dict[str, bytes]
    """For each word, the positions in `paths` of the files that contain it, as an array of unsigned integers."""
    macros: dict[str, list[set[str]]]
    """For each macro, the words of each of its definitions, without its parameters."""


class IdentifierIndex:
    """Implements `prefilter.BaseText`."""

    def __init__(self, tree: SourceTree, include_graph: IncludeGraph, header_search: HeaderSearch) -> None:
        self._tree = tree
        self._include_graph = include_graph
        self._header_search = header_search
        self._generated_words: dict[str, set[str]] = {}

    def read_text(self, path: str) -> str:
        return self._tree.read_base_text(path)

    def is_header(self, path: str) -> bool:
        return not path.endswith(torch_layout.SOURCE_SUFFIXES)

    def find_includers(self, paths: Collection[str]) -> set[str]:
        return self._include_graph.find_possible_includers(paths)

    def find_spelling_files(self, word: str) -> set[str]:
        """Return the files that contain `word`, including the output of the generators that have run."""
        for path in self._tree.generated_files.keys() - self._generated_words.keys():
            self._generated_words[path] = _find_code_words(self.read_text(path)) if is_code(path) else set()
        paths = {self._postings.paths[index] for index in array("I", self._postings.path_indexes.get(word, b""))}
        return paths.union(path for path, words in self._generated_words.items() if word in words)

    def find_files(self, name: str) -> set[str] | None:
        if name in self._external_words:
            return None
        paths = self.find_spelling_files(name)
        for pieces in self._split_into_tokens(name, lambda piece: bool(self.find_spelling_files(piece))):
            if not pieces:
                return None
            paths.update(set.intersection(*map(self.find_spelling_files, pieces)))
        return paths

    def can_produce(self, name: str, words: set[str]) -> bool:
        if not words:
            return False
        return name in words or any(True for _ in self._split_into_tokens(name, words.__contains__))

    def find_expanding_macros(self, names: Collection[str]) -> set[str]:
        macros: set[str] = set()
        words = set(names)
        while words:
            words = {
                macro
                for macro, definitions in self._postings.macros.items()
                if macro not in macros and not all(map(words.isdisjoint, definitions))
            }
            macros.update(words)
        return macros

    def count_definitions(self, macro: str) -> int:
        return len(self._postings.macros.get(macro, ()))

    def _split_into_tokens(self, name: str, is_available: Callable[[str], bool]) -> Iterable[list[str]]:
        """Yield, for each way to paste `name` together, those of its pieces that no macro definition supplies."""
        pending: list[tuple[int, int, list[str]]] = [(0, 0, [])]
        while pending:
            start, count, pieces = pending.pop()
            if start == len(name):
                if count > 1:
                    yield pieces
                continue
            first_end = len(name) if count == _MAX_PASTED_TOKENS - 1 else start + 1
            for end in range(first_end, len(name) + 1):
                piece = name[start:end]
                if piece.isdigit() or piece in self._macro_words:
                    pending.append((end, count + 1, pieces))
                elif piece != name and is_available(piece):
                    pending.append((end, count + 1, [*pieces, piece]))

    @cached_property
    def _macro_words(self) -> set[str]:
        return {word for definitions in self._postings.macros.values() for words in definitions for word in words}

    @cached_property
    def _postings(self) -> _Postings:
        return _Postings(*self.load_base_index())

    def load_base_index(self) -> tuple[Any, ...]:
        return get_or_compute_shared(self._tree, "identifiers", lambda: tuple(self._index_base()))

    def _index_base(self) -> _Postings:
        paths = sorted(filter(is_code, self._tree.base_files | self._tree.wheel_generated_headers))
        path_indexes: dict[str, list[int]] = {}
        macros: dict[str, list[set[str]]] = {}
        for index, path in enumerate(paths):
            text = self.read_text(path)
            for word in _find_code_words(text):
                path_indexes.setdefault(word, []).append(index)
            if "define" in text:
                for name, parameters, body in _DEFINE.findall(_strip_text(text)):
                    macros.setdefault(name, []).append(find_words(body) - find_words(parameters))
        return _Postings(paths, {word: array("I", indexes).tobytes() for word, indexes in path_indexes.items()}, macros)

    @cached_property
    def _external_words(self) -> set[str]:
        """The words of the standard and third-party headers, whose templates can call PyTorch's functions."""
        names = self._include_graph.list_external_headers()
        directories = self._header_search.search_directories
        key = compute_json_digest([names, directories])
        return get_or_compute(self._tree.config, "external-words", lambda: self._read_external_words(names), key)

    def _read_external_words(self, names: Sequence[str]) -> set[str]:
        """Return the words of the headers `names` and of the external ones that they include, under any condition."""
        words: set[str] = set()
        visited_paths = set()
        pending = [(name, "") for name in names]
        visited_names = set(pending)
        for name, includer_directory in pending:
            for directory in filter(None, (includer_directory, *self._header_search.search_directories)):
                path = os.path.normpath(os.path.join(directory, name))
                if path in visited_paths or not os.path.isfile(path) or self._is_first_party(path):
                    continue
                visited_paths.add(path)
                text = read_text_if_readable(Path(path))
                words.update(_find_code_words(text))
                included_names = filter(self._include_graph.is_external, _INCLUDE.findall(text))
                includes = {(included, os.path.dirname(path)) for included in included_names} - visited_names
                visited_names.update(includes)
                pending += includes
        return words

    def _is_first_party(self, path: str) -> bool:
        """Return whether `path` is one of PyTorch's own files, in the checkout or among the wheel's headers."""
        tree = self._tree
        wheel_path = naming.get_header_source_path(os.path.relpath(path, tree.wheel.site_packages))
        return is_code(os.path.relpath(path, tree.config.root)) or wheel_path in tree.base_files


def _strip_text(text: str) -> str:
    """Return `text` with continuation lines joined, and without comments or the contents of literals."""
    return mask_string_literals(strip_comments(re.sub(r"\\[ \t]*\n", "", text)))


def _find_code_words(text: str) -> set[str]:
    code = _INCLUDE.sub("", _strip_text(text))
    return find_words(code) | find_instantiation_names(code)
