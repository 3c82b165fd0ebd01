"""Finds where a declaration ends, and reduces it to its top-level tokens."""

from __future__ import annotations

import re
from typing import NamedTuple

from torchforge.backends.overlay.engine.analysis.tokens import is_identifier

_ATTRIBUTE_KEYWORDS = {"__attribute__", "__attribute", "__declspec", "alignas", "asm", "__asm", "__asm__"}
_GROUPS = {"(": "()", "[": "[]", "{": "{}"}
# After a closing brace, these tokens continue the declaration: a constructor's initializers, a handler, a constraint.
_CONTINUATIONS = {";", ",", "{", "...", "catch", "&&", "||"}
LITERAL = '""'
QUALIFIED_NAME = r"(?::: )?(?:[\w$]+ (?:<> )?:: (?:template )?)*(?P<name>[\w$]+)(?: <>)?"
TYPE_DEFINITION = re.compile(
    rf"(?P<specifiers>(?:(?:template <>|[\w$]+) )*?)(?P<key>class|struct|union|enum(?: class| struct)?)"
    rf"(?: {QUALIFIED_NAME})??(?: final)?(?: : [^{{]*)? \{{\}}"
)
NAMESPACE_DEFINITION = re.compile(r'(?:inline )?namespace(?: [\w$]+| ::)* \{\}|extern "" \{\}')


class DeclarationHead(NamedTuple):
    """The top-level tokens of a declaration, without attributes and the final semicolon.

    A bracketed group is one part: `()`, `[]`, `{}` or `<>`. An operator's whole name is the part `operator`, and
    a quoted literal is `LITERAL`.
    """

    parts: list[str]
    indexes: list[int]
    """The index of the first token of each part."""
    end: int
    """The index after the declaration's last token."""
    is_complete: bool
    """False if the declaration could not be delimited, in which case it may extend over several declarations."""

    @property
    def text(self) -> str:
        return " ".join(self.parts)


def read_head(tokens: list[str], closing_indexes: dict[int, int], start: int, limit: int) -> DeclarationHead:
    """Read the declaration that starts at `tokens[start]`, within a scope that ends at `limit`."""
    parts: list[str] = []
    indexes: list[int] = []
    angle_depth = 0
    has_initializer = False
    index = start
    while index < limit:
        token = tokens[index]
        next_index = closing_indexes.get(index, index) + 1
        if token == ";":
            return DeclarationHead(parts, indexes, next_index, is_complete=angle_depth == 0)
        if token == "operator":
            next_index = _skip_operator_name(tokens, index, limit)
        if angle_depth:
            if token == "<" and is_identifier(tokens[index - 1]):
                angle_depth += 1
            elif token in (">", ">>"):
                angle_depth -= len(token)
            if angle_depth < 0:
                return DeclarationHead(parts, indexes, limit, is_complete=False)
        elif token in _ATTRIBUTE_KEYWORDS and next_index in closing_indexes:
            next_index = closing_indexes[next_index] + 1
        elif token == "__extension__" or (token == "[" and tokens[index + 1] == "["):
            pass
        else:
            if token == "<" and not has_initializer:
                angle_depth = 1
                token = "<>"
            has_initializer = has_initializer or token == "="
            parts.append(LITERAL if '"' in token or "'" in token else _GROUPS.get(token, token))
            indexes.append(index)
            if token == "{" and not has_initializer and _is_final_brace(parts, tokens[next_index : next_index + 1]):
                return DeclarationHead(parts, indexes, next_index, is_complete=True)
        index = next_index
    return DeclarationHead(parts, indexes, limit, is_complete=False)


def _skip_operator_name(tokens: list[str], index: int, limit: int) -> int:
    """Return the index after the name of the operator function that starts at `tokens[index]`."""
    index += 2
    while index < limit and tokens[index] not in ("(", ";"):
        index += 1
    return index


def _is_final_brace(parts: list[str], following: list[str]) -> bool:
    """Return whether the braces that end `parts` also end the declaration, as a function body or a namespace does."""
    text = " ".join(parts)
    if NAMESPACE_DEFINITION.fullmatch(text):
        return True
    if TYPE_DEFINITION.match(text) or text.endswith(("requires {}", "requires requires () {}")):
        return False
    return "()" in parts and _CONTINUATIONS.isdisjoint(following)
