"""Normalizes a function's parameter names, so that two declarations that differ only in those compare equal."""

from __future__ import annotations

from torchforge.backends.overlay.engine.analysis.naming_rules import (
    QUALIFIERS,
    TYPE_KEYWORDS,
    DeclarationSyntax,
    find_parameter_list,
    split_parameters,
)
from torchforge.backends.overlay.engine.analysis.tokens import is_identifier

_KEYWORDS = TYPE_KEYWORDS | QUALIFIERS
_MEMBER_ACCESS = (".", "->", "::")


def normalize_parameter_names(syntax: DeclarationSyntax) -> list[str]:
    """Return the declaration's tokens, with each reference to a parameter replaced by the parameter's position.

    Members of the same name stay as they are: a name after `.`, `->` or `::`, and the member in `: member(value)`.
    """
    tokens = syntax.tokens
    normalized = tokens[syntax.start : syntax.head.end]
    position = find_parameter_list(syntax)
    if position is None:
        return normalized
    top_level_indexes = set(syntax.head.indexes)
    for number, indexes in enumerate(split_parameters(syntax, position)):
        if len(indexes) < 2 or not _is_parameter_name(tokens[indexes[-2]], tokens[indexes[-1]]):
            continue
        name = tokens[indexes[-1]]
        for index in range(indexes[-1], syntax.head.end):
            if tokens[index] != name or index in top_level_indexes:
                continue
            if tokens[index - 1] not in _MEMBER_ACCESS and tokens[index + 1 : index + 2] != ["::"]:
                normalized[index - syntax.start] = f"@{number}"
    return normalized


def _is_parameter_name(previous: str, last: str) -> bool:
    """Return whether a parameter's `last` token is its name, which requires that `previous` ends its type."""
    if not is_identifier(last) or last in _KEYWORDS:
        return False
    return previous in ("*", "&", "&&", ">", ">>", "...") or (is_identifier(previous) and previous not in QUALIFIERS)
