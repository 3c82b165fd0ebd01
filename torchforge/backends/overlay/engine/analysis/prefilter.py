"""Narrows the includers of a central header to those that have to be preprocessed.

Preprocessing a thousand includers takes many minutes. Here the affected names are found by preprocessing only headers,
each on its own. An includer whose text cannot contain one of those names needs no further analysis.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

from torchforge.backends.overlay.engine.analysis.header_edit import (
    HeaderEdit,
    iter_lines_with_conditions,
    split_logical_lines,
)
from torchforge.backends.overlay.engine.analysis.header_impact import Preprocessor
from torchforge.backends.overlay.engine.analysis.preprocessed import TranslationUnit
from torchforge.backends.overlay.engine.analysis.reachability import MentionIndex, follow_names
from torchforge.backends.overlay.engine.analysis.tokens import find_words
from torchforge.backends.overlay.engine.analysis.unit_diff import compare_units

# Beyond this many headers, preprocessing the includers is no slower and more precise.
_MAX_PREPROCESSED_HEADERS = 60


class BaseText(Protocol):
    """Facts about the text of the wheel's commit, before preprocessing."""

    def read_text(self, path: str) -> str: ...

    def is_header(self, path: str) -> bool: ...

    def find_includers(self, paths: Collection[str]) -> set[str]:
        """Return `paths` and the files that may include one of them."""

    def find_files(self, name: str) -> set[str] | None:
        """Return the files that spell `name` or could paste it together, or None if any unit may contain it."""

    def can_produce(self, name: str, words: set[str]) -> bool:
        """Return whether a text with `words` spells `name` or could paste it together."""

    def find_expanding_macros(self, names: Collection[str]) -> set[str]:
        """Return the macros that can expand to one of `names`, directly or through other macros."""

    def count_definitions(self, macro: str) -> int: ...


class PrefilterResult(NamedTuple):
    suspect_files: frozenset[str] | None = None
    """Only these files and their includers need the full analysis. None if the prefilter does not apply."""
    affected_headers: frozenset[str] = frozenset()
    """The edited headers to which no proof rule applies, so that all their includers are compiled."""
    accounted_files: frozenset[str] = frozenset()
    """The headers that mention an affected name only in declarations whose own names are followed."""
    names: frozenset[str] = frozenset()


def select_suspect_files(
    edits: Mapping[str, HeaderEdit], variables: Collection[str], base: BaseText, preprocessor: Preprocessor
) -> PrefilterResult:
    """Return the files through which `edits`, or a use of one of `variables`, can affect a source."""
    new_paths = {path for path, edit in edits.items() if edit.base_text is None}
    dependent_paths = {path for path, edit in edits.items() if not _is_context_independent(edit)}
    paths = edits.keys() - new_paths - base.find_includers(dependent_paths)
    base_units = preprocessor.preprocess_sources(paths, in_base=True)
    current_units = preprocessor.preprocess_sources(paths, in_base=False)
    units = [header_units[0] for header_units in base_units.values() if header_units]
    index = MentionIndex(units)
    names = set(variables)
    affected_headers = set()
    for path in paths:
        if not (base_units[path] and current_units[path]) or _depends_on_includer(current_units[path][0], edits, base):
            dependent_paths.add(path)
            continue
        before = base_units[path][0]
        after = current_units[path][0]
        changed_names = compare_units(before, after).names
        if _changes_used_macro(before, after, base):
            dependent_paths.add(path)
        elif (
            changed_names is None or follow_names(before, changed_names, index, stops_at_source=False).is_unconditional
        ):
            # The includers of a header with a new `#include` may have had that file already.
            if edits[path].changes_directives:
                dependent_paths.add(path)
            else:
                affected_headers.add(path)
        else:
            names.update(changed_names)
    selection = _NameSearch(names, base, preprocessor, units).find_suspect_files()
    if selection.suspect_files is not None:
        selection = selection._replace(suspect_files=selection.suspect_files | dependent_paths)
    return selection._replace(affected_headers=frozenset(affected_headers), names=frozenset(names))


class _NameSearch:
    """Follows affected names from header to header until every mention of one is accounted for or suspect."""

    def __init__(
        self, names: set[str], base: BaseText, preprocessor: Preprocessor, units: list[TranslationUnit]
    ) -> None:
        self._names = names
        self._base = base
        self._preprocessor = preprocessor
        self._units = units
        self._attempted_paths: set[str] = set()

    def find_suspect_files(self) -> PrefilterResult:
        while True:
            self._follow_names_in_units()
            macros = self._base.find_expanding_macros(self._names)
            mentioning_paths: set[str] = set()
            for word in self._names | macros:
                paths = self._base.find_files(word)
                if paths is None:
                    return PrefilterResult()
                mentioning_paths.update(paths)
            units_by_path = {file.path: unit for unit in self._units for file in unit.files}
            headers = set(filter(self._base.is_header, mentioning_paths)) - units_by_path.keys() - self._attempted_paths
            if not headers or len(self._attempted_paths) + len(headers) > _MAX_PREPROCESSED_HEADERS:
                break
            self._attempted_paths.update(headers)
            for units in self._preprocessor.preprocess_sources(headers, in_base=True).values():
                self._units += units[:1]
        accounted_paths = {
            path
            for path in mentioning_paths.intersection(units_by_path)
            if self._is_fully_expanded(path, units_by_path[path], macros)
        }
        return PrefilterResult(
            frozenset(mentioning_paths - accounted_paths), accounted_files=frozenset(accounted_paths)
        )

    def _follow_names_in_units(self) -> None:
        """Extend the affected names through the preprocessed headers, and drop the units that are affected outright."""
        index = MentionIndex(self._units)
        name_count = -1
        while name_count != len(self._names):
            name_count = len(self._names)
            remaining_units = []
            for unit in self._units:
                reachability = follow_names(unit, self._names, index, stops_at_source=False)
                if not reachability.is_unconditional:
                    self._names.update(reachability.names)
                    remaining_units.append(unit)
            self._units = remaining_units

    def _is_fully_expanded(self, path: str, unit: TranslationUnit, macros: set[str]) -> bool:
        """Return whether `unit` shows every mention of an affected name that the header `path` has in any includer."""
        conditional_lines: list[str] = []
        unconditional_lines: list[str] = []
        for line, is_conditional in iter_lines_with_conditions(split_logical_lines(self._base.read_text(path))):
            if line.lstrip().startswith("#"):
                continue
            if is_conditional:
                conditional_lines.append(line)
            else:
                unconditional_lines.append(line)
        conditional_words = find_words("\n".join(conditional_lines))
        if any(self._base.can_produce(name, conditional_words) for name in self._names | macros):
            return False
        used_macros = macros.intersection(find_words("\n".join(unconditional_lines)))
        has_alternatives = any(self._base.count_definitions(macro) > 1 for macro in used_macros)
        return not has_alternatives and not _has_undefined_macro(used_macros, unit, self._base)


def _has_undefined_macro(words: set[str], unit: TranslationUnit, base: BaseText) -> bool:
    """Return whether one of `words` is a macro that only some includers define."""
    defined_macros = {name for file in unit.files for name in file.macro_names}
    return any(map(base.count_definitions, words - defined_macros))


def _changes_used_macro(before: TranslationUnit, after: TranslationUnit, base: BaseText) -> bool:
    """Return whether a file that only one of the units includes defines a macro that the base may mention."""
    old_macros = {(file.path, name) for file in before.files[1:] for name in file.macro_names}
    new_macros = {(file.path, name) for file in after.files[1:] for name in file.macro_names}
    return any(base.find_files(name) != set() for _, name in old_macros ^ new_macros)


def _depends_on_includer(unit: TranslationUnit, edits: Mapping[str, HeaderEdit], base: BaseText) -> bool:
    """Return whether the edited lines in `unit` use a macro that only some includers define."""
    words = {word for file in unit.files if file.path in edits for word in edits[file.path].changed_words}
    return _has_undefined_macro(words, unit, base)


def _is_context_independent(edit: HeaderEdit) -> bool:
    """Return whether the edit is the same whatever an includer has defined and included before the header.

    An added `#include` is, because the header alone then shows all that it brings in. A removed one is not: the header
    alone may still get that file through a line that is inactive in some includer.
    """
    if edit.text is None or edit.changes_macros_or_conditional_code:
        return False
    includes = iter(edit.list_includes(in_base=False))
    return all(line in includes for line in edit.list_includes(in_base=True))
