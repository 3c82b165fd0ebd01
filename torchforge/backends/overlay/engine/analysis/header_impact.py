"""Applies the proof rules to each includer of the edited headers."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from torchforge.backends.overlay.engine.analysis.header_edit import HeaderEdit
from torchforge.backends.overlay.engine.analysis.preprocessed import TranslationUnit
from torchforge.backends.overlay.engine.analysis.reachability import MentionIndex, Reachability, follow_names
from torchforge.backends.overlay.engine.analysis.tokens import find_words
from torchforge.backends.overlay.engine.analysis.unit_diff import UnitDifference, compare_units

UnitsBySource = Mapping[str, Sequence[TranslationUnit]]
"""One unit for each vector variant or nvcc pass of a source. A source that cannot be preprocessed has none."""

CHECK_REASON = "checks"
"""Starts the reason of a source that is compiled only to report the errors in a header."""

_UNPROVEN = UnitDifference(None)
_MAX_PATHS_IN_REASON = 2


class Preprocessor(Protocol):
    def preprocess_sources(self, paths: Collection[str], *, in_base: bool) -> UnitsBySource: ...


class ImpactRequest(NamedTuple):
    edits: Mapping[str, HeaderEdit]
    sources: Collection[str]
    """The sources that may include an edited header or use one of `variables`, and are not compiled anyway."""
    generated_texts: Mapping[str, str] = {}
    """The base text of those sources that are generated, and can therefore be compiled in part."""
    regenerated_sources: Collection[str] = ()
    """The generated sources whose own text has changed."""
    changed_macros: Collection[str] = ()
    """The macros whose definitions on the command line have changed."""
    has_shadowing_header: bool = False
    """Whether a new header can satisfy an `#include` or a `__has_include` of an unedited file."""
    variables: Mapping[str, str] = {}
    """The hidden variables that the overlay redefines, each with the source that defines it."""


class Impact(NamedTuple):
    reasons: dict[str, str]
    """Why each source has to be compiled whole."""
    affected_words: dict[str, set[str]]
    """For a generated source that need not be compiled whole, the words of the declarations that have to be."""
    names: set[str]
    """The names that are affected in any source."""


class _SkippedUnit(NamedTuple):
    source: str
    size: int
    """The number of files up to the end of the first edited header. With fewer, a missing `#include` shows sooner."""
    checks: dict[tuple[object, ...], str]
    """The contexts in which an edit could fail to compile, each with the header concerned."""


def analyze_includers(request: ImpactRequest, preprocessor: Preprocessor) -> Impact:
    """Return which of `request.sources` have to be compiled. That is every one for which no proof rule applies."""
    base_units = preprocessor.preprocess_sources(request.sources, in_base=True)
    index = MentionIndex([unit for units in base_units.values() for unit in units])
    differences = _compare_with_checkout(request, base_units, index, preprocessor)
    impact = Impact({}, {}, set())
    skipped_units = []
    compiled_checks: set[tuple[object, ...]] = set()
    for source in sorted(request.sources):
        if not base_units[source]:
            impact.reasons[source] = f"may be affected by an edit of {format_origin(request, request.edits)}"
        for variant, unit in enumerate(base_units[source]):
            difference = differences[source, variant]
            reachability = _apply_rules(request, source, unit, difference, index, impact)
            checks = _list_checks(unit, difference, reachability, index)
            if source in impact.reasons:
                compiled_checks.update(checks)
                break
            if source in impact.affected_words:
                compiled_checks.update(checks)
            elif source not in request.generated_texts:
                skipped_units.append(_SkippedUnit(source, _measure_context(unit, difference.paths), checks))
    _add_checking_sources(skipped_units, compiled_checks, impact)
    return impact


def _apply_rules(
    request: ImpactRequest,
    source: str,
    unit: TranslationUnit,
    difference: UnitDifference,
    index: MentionIndex,
    impact: Impact,
) -> Reachability:
    """Record in `impact` whether `difference` can change the code of `unit`."""
    paths = difference.paths.intersection(request.edits) or {file.path for file in unit.files}.intersection(
        request.edits
    )
    origin = format_origin(request, paths)
    if difference.names is None:
        impact.reasons[source] = f"includes {origin}" if paths else f"is affected by an edit of {origin}"
        return Reachability(is_unconditional=True)
    is_generated = source in request.generated_texts
    reachability = follow_names(
        unit, difference.names.union(request.variables), index, stops_at_source=not is_generated
    )
    impact.names.update(name.rstrip("!") for name in (*difference.names, *reachability.names))
    if reachability.is_unconditional:
        impact.reasons[source] = f"includes code that an edit of {origin} affects"
    elif reachability.source_names:
        words = _find_source_words(unit, reachability.source_names, request.generated_texts.get(source))
        if words is None:
            name = min(reachability.source_names).rstrip("!")
            impact.reasons[source] = f"uses {name}, which an edit of {origin} affects"
        else:
            impact.affected_words.setdefault(source, set()).update(words)
    return reachability


def _find_source_words(unit: TranslationUnit, names: frozenset[str], generated_text: str | None) -> set[str] | None:
    """Return `names` and the macros that expand to them, or None if the source has to be compiled whole."""
    if generated_text is None or any(name.endswith("!") for name in names):
        return None
    definitions = [item for file in unit.files for item in file.macros.items()]
    # A name that is spelled neither in the source nor in a macro is the result of token pasting.
    if not names <= find_words(generated_text).union(*(words for _, words in definitions)):
        return None
    words = set(names)
    while macros := {name for name, body in definitions if name not in words and not words.isdisjoint(body)}:
        words.update(macros)
    return words


def _compare_with_checkout(
    request: ImpactRequest, base_units: UnitsBySource, index: MentionIndex, preprocessor: Preprocessor
) -> dict[tuple[str, int], UnitDifference]:
    """Return the difference of each unit. Of the units that must preprocess alike, only one is preprocessed again."""
    groups: dict[object, list[tuple[str, int]]] = {}
    context = _MacroContext(request, index)
    for source in sorted(base_units, key=lambda path: (path.endswith(".cu"), path)):
        for variant, unit in enumerate(base_units[source]):
            key = None if source in request.regenerated_sources else context.compute_key(unit)
            groups.setdefault((source, variant) if key is None else key, []).append((source, variant))
    differences = dict.fromkeys(groups.pop((), ()), UnitDifference(frozenset()))
    current_units = preprocessor.preprocess_sources({members[0][0] for members in groups.values()}, in_base=False)
    keeps_macros = not request.changed_macros and not any(
        edit.changes_macros_or_conditional_code for edit in request.edits.values()
    )
    for members in groups.values():
        source, variant = members[0]
        difference = _UNPROVEN
        if len(current_units[source]) == len(base_units[source]):
            # The generated source's own changes are found when it is sliced, unless they come from a macro.
            compares_source = not (keeps_macros and source in request.regenerated_sources)
            before = base_units[source][variant]
            difference = compare_units(before, current_units[source][variant], compares_source=compares_source)
        differences.update(dict.fromkeys(members, difference))
    return differences


class _MacroContext:
    """Identifies the units in which the edited headers are certain to expand to the same text."""

    def __init__(self, request: ImpactRequest, index: MentionIndex) -> None:
        self._edits = request.edits
        edits = request.edits.values()
        changed_macros = index.expand_macros(word for edit in edits for word in edit.changed_words)
        # A new use of __COUNTER__ changes the value of every later one.
        self._is_shareable = not (
            request.changed_macros or request.has_shadowing_header or "__COUNTER__" in changed_macros
        )
        words = index.expand_macros(find_words("\n".join(line for edit in edits for line in edit.lines)))
        self._defining_files = index.find_defining_files(words)

    def compute_key(self, unit: TranslationUnit) -> tuple[object, ...] | None:
        """Return a key that is equal for such units and empty if no edit can matter, or None if it is unknown."""
        if not self._is_shareable:
            return None
        positions = [position for position, file in enumerate(unit.files) if file.path in self._edits]
        if not positions:
            return ()
        if any(self._edits[unit.files[position].path].changes_directives for position in positions):
            return None
        key: list[object] = [unit.is_at_namespace_scope(position) for position in positions]
        for file in unit.files[: _find_subtree_end(unit, positions)]:
            if file.path in self._edits or file in self._defining_files:
                key.append(file.digest)
        return tuple(key)


def _find_subtree_end(unit: TranslationUnit, positions: Sequence[int]) -> int:
    """Return the position after the last file that was entered from one of `positions`."""
    end = 0
    for position in positions:
        end = max(end, position + 1)
        while end < len(unit.files) and unit.parents[end] >= position:
            end += 1
    return end


def _list_checks(
    unit: TranslationUnit, difference: UnitDifference, reachability: Reachability, index: MentionIndex
) -> dict[tuple[object, ...], str]:
    """Return what compiling `unit` would check: each edited or affected header, and the names that it lacks there."""
    positions = [position for position, file in enumerate(unit.files) if file.path in difference.paths]
    checks: dict[tuple[object, ...], str] = {}
    if not difference.paths:
        return checks
    visible_files = set(unit.files[: _find_subtree_end(unit, positions)])
    unknown_words = frozenset(
        word for word in difference.added_words if visible_files.isdisjoint(index.find_headers(word))
    )
    edited_path = min(difference.paths)
    for path in difference.paths:
        checks[path, unknown_words] = path
    for file in reachability.files:
        checks[(file.path,)] = edited_path
    return checks


def _measure_context(unit: TranslationUnit, paths: Collection[str]) -> int:
    positions = [position for position, file in enumerate(unit.files) if file.path in paths]
    return _find_subtree_end(unit, positions[:1])


def _add_checking_sources(skipped_units: list[_SkippedUnit], covered: set[tuple[object, ...]], impact: Impact) -> None:
    """Add enough of the skipped sources to `impact` that every edited or affected header is compiled once."""
    for skipped in sorted(skipped_units, key=lambda entry: (entry.source.endswith(".cu"), entry.size, entry.source)):
        paths = [path for check, path in skipped.checks.items() if check not in covered]
        if paths:
            impact.reasons.setdefault(skipped.source, f"{CHECK_REASON} {min(paths)}")
            covered.update(skipped.checks)


def format_origin(request: ImpactRequest, edited_paths: Collection[str]) -> str:
    """Return the edited files to name as the cause for a source that includes `edited_paths`."""
    unique_paths = sorted(set(edited_paths or request.variables.values() or request.edits or ["the CMake files"]))
    if len(unique_paths) > _MAX_PATHS_IN_REASON:
        return f"{unique_paths[0]} and {len(unique_paths) - 1} other files"
    return " and ".join(unique_paths)
