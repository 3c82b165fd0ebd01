"""Finds the code in the reference object that an edit invalidates, and the bodies to compile in its place."""

from __future__ import annotations

from typing import NamedTuple

from torchforge.backends.overlay.engine.incremental.function_bodies import BodyChanges, SourceLayout
from torchforge.backends.overlay.engine.incremental.relocatable import UnsupportedObjectError
from torchforge.backends.overlay.engine.incremental.section_graph import SectionGraph
from torchforge.runtime.graph_search import find_reachable

_RESUME_SYMBOL = b"_Unwind_Resume"


class StaleCode(NamedTuple):
    sections: set[int]
    """The sections of the reference that must not be used."""
    body_indexes: set[int]
    """The bodies to compile, so that none of `sections` is needed."""


def find_stale_code(reference: SectionGraph, layout: SourceLayout, changes: BodyChanges) -> StaleCode:
    """Return what `changes` invalidate in `reference`, which was compiled from `layout`.

    Raise UnsupportedObjectError for a changed body without code of its own. Its inlined copies may have no line rows.
    """
    first_lines = {lines[0] for lines in reference.source_lines.values() if lines}
    if any(first_lines.isdisjoint(layout.bodies[index].lines) for index in changes.changed_indexes):
        raise UnsupportedObjectError("a changed function is unused or only inlined")
    users: dict[int, list[int]] = {index: [] for index in reference.symbol_references}
    for index in users:
        for target in reference.get_referenced_sections(index):
            users[target].append(index)
    sections = _find_sections_on_lines(reference, changes.moved_lines)
    sections |= _add_dependent_callers(reference, users, _find_sections_on_lines(reference, changes.changed_lines))

    bodies_by_line: dict[int, list[int]] = {}
    for index, body in enumerate(layout.bodies):
        for line in () if body.is_template else body.lines:
            bodies_by_line.setdefault(line, []).append(index)

    def get_enclosing_bodies(section: int) -> list[int]:
        return bodies_by_line.get(reference.source_lines.get(section, [0])[0], [])

    # A template or an implicit member is compiled only for a user, so the search continues up to a function's body.
    required = find_reachable(sections, lambda section: () if get_enclosing_bodies(section) else users[section])
    body_indexes = {index for section in required for index in get_enclosing_bodies(section)}
    return StaleCode(sections, body_indexes | changes.changed_indexes | changes.moved_indexes)


def _find_sections_on_lines(reference: SectionGraph, lines: set[int]) -> set[int]:
    """Return the sections with code from `lines`, which includes those that inlined an `always_inline` function."""
    return {index for index, section_lines in reference.source_lines.items() if not lines.isdisjoint(section_lines)}


def _add_dependent_callers(reference: SectionGraph, users: dict[int, list[int]], changed: set[int]) -> set[int]:
    """Return `changed` and the callers that may rely on one of them not throwing.

    Even at -O0, Clang infers that a function cannot throw, and then omits its callers' handlers and cleanups. It
    cannot have inferred that of a function that resumes unwinding.
    """
    throwing = reference.find_users_of_import(_RESUME_SYMBOL)
    sections = reference.file.sections
    return find_reachable(
        changed, lambda index: () if index in throwing else [user for user in users[index] if sections[user].is_code]
    )
