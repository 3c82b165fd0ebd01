"""Follows changed names through the declarations of a translation unit."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import cached_property
from typing import NamedTuple

from torchforge.backends.overlay.engine.analysis.declarations import Declaration
from torchforge.backends.overlay.engine.analysis.preprocessed import FileExpansion, TranslationUnit

# An edit that affects this many names nearly always reaches the source, so the search stops and the source is compiled.
_MAX_NAMES = 300


class Reachability(NamedTuple):
    is_unconditional: bool
    """Whether a declaration that takes effect without being named is affected."""
    source_names: frozenset[str] = frozenset()
    """The affected names that the source file mentions."""
    files: frozenset[FileExpansion] = frozenset()
    """The headers that mention an affected name."""
    names: frozenset[str] = frozenset()
    """All affected names."""


class MentionIndex:
    """Finds the expansions that contain a term, and their declarations that mention it."""

    def __init__(self, units: Collection[TranslationUnit]) -> None:
        self._sources = [unit.files[0] for unit in units]
        self._headers = list({file for unit in units for file in unit.files[1:]})
        self._headers_by_term: dict[str, set[FileExpansion]] = {}
        self._mentions: dict[tuple[FileExpansion, str], list[Declaration]] = {}

    def find_headers(self, term: str) -> set[FileExpansion]:
        if term not in self._headers_by_term:
            padded_term = f" {term} "
            self._headers_by_term[term] = {file for file in self._headers if padded_term in file.index_terms}
        return self._headers_by_term[term]

    def expand_macros(self, words: Iterable[str]) -> set[str]:
        """Return `words` with every word that the macros among them can expand to, in any unit."""
        expanded = set(words)
        pending = list(expanded)
        for word in pending:
            for file in self._defining_files.get(word, ()):
                pending += file.macros[word] - expanded
                expanded.update(file.macros[word])
        return expanded

    def find_defining_files(self, words: Iterable[str]) -> set[FileExpansion]:
        return {file for word in words for file in self._defining_files.get(word, ())}

    @cached_property
    def _defining_files(self) -> dict[str, list[FileExpansion]]:
        files_by_macro: dict[str, list[FileExpansion]] = {}
        for file in (*self._headers, *self._sources):
            for name in file.macro_names:
                files_by_macro.setdefault(name, []).append(file)
        return files_by_macro

    def find_mentions(self, file: FileExpansion, name: str) -> list[Declaration]:
        if (file, name) not in self._mentions:
            self._mentions[file, name] = [entry for entry in file.declarations if name in entry.words]
        return self._mentions[file, name]


def follow_names(
    unit: TranslationUnit, changed_names: Iterable[str], index: MentionIndex, *, stops_at_source: bool
) -> Reachability:
    """Return what `changed_names` affect in `unit`, which is the unit before the edits.

    A declaration that mentions an affected name is affected, and so are its own names. With `stops_at_source`, the
    search ends at the first affected name that the source file mentions.
    """
    positions: dict[FileExpansion, list[int]] = {}
    for position, file in enumerate(unit.files):
        positions.setdefault(file, []).append(position)
    pending = sorted(changed_names)
    affected_names = set(pending)
    source_names = set()
    files = set()
    for name in pending:
        if f" {name} " in unit.files[0].index_terms:
            source_names.add(name)
            if stops_at_source:
                break
        for file in sorted(index.find_headers(name).intersection(positions), key=positions.__getitem__):
            if name.endswith("!") or not all(map(unit.is_at_namespace_scope, positions[file])):
                return Reachability(is_unconditional=True)
            for declaration in index.find_mentions(file, name):
                if declaration.names is None or len(pending) > _MAX_NAMES:
                    return Reachability(is_unconditional=True)
                files.add(file)
                # Code that uses a member of an affected class is found through the class.
                if affected_names.isdisjoint(declaration.class_names):
                    pending += sorted(declaration.names - affected_names)
                    affected_names.update(declaration.names)
    return Reachability(False, frozenset(source_names), frozenset(files), frozenset(affected_names))
