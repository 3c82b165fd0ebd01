"""Finds the `#include` directives of a file, and whether its preprocessor conditions leave them active."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torchforge.runtime.conditions import UNKNOWN, evaluate_condition

_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(if\w*|el\w+|endif|include|define)\b((?:\\\r?\n|.)*)", re.M)
_HEADER_NAME = re.compile(r'\s*(?P<delimiter>[<"])(?P<name>[^>"\s]+)[>"]')
_MACRO_DEFINITION = re.compile(r"\s*(?P<name>\w+)(?:\(\))?\s*(?P<value>\S*)")
_COMMENT_OR_LINE_CONTINUATION = re.compile(r"//.*|/\*.*?\*/|\\\r?\n")
_MACRO_REFERENCE = re.compile(
    r"defined\s*\(\s*(?P<parenthesized>\w+)\s*\)|defined\s+(?P<bare>\w+)|\b(?P<name>[A-Za-z_]\w*)(?:\s*\([^()]*\))?"
)
"""`defined(NAME)`, `defined NAME`, or `NAME` with optional arguments."""
_CONDITION_PREFIXES = {"ifdef": "defined ", "ifndef": "!defined "}


class Include(NamedTuple):
    name: str
    is_quoted: bool = False
    is_active: bool = False
    """Whether all enclosing conditions are certainly true."""


class _Conditional(NamedTuple):
    """An `#if` whose `#endif` has not been reached."""

    is_active: bool
    """Whether the current branch is taken."""
    has_taken_branch: bool
    """Whether the current branch or an earlier one is taken."""


def iter_includes(text: str, macros: Mapping[str, str]) -> Iterator[Include]:
    """Yield the includes of `text`. A macro is undefined unless it is in `macros` or `text` defines it earlier."""
    file_macros: dict[str, str] = {}
    conditionals: list[_Conditional] = []
    for keyword, operand in _DIRECTIVE.findall(text):
        if keyword == "include":
            header = _HEADER_NAME.match(operand)
            if header:
                yield Include(header["name"], header["delimiter"] == '"', _is_branch_active(conditionals))
        elif keyword == "define":
            definition = _MACRO_DEFINITION.match(operand)
            if definition and _is_branch_active(conditionals):
                file_macros[definition["name"]] = definition["value"]
        elif keyword.startswith("if"):
            is_taken = _is_condition_true(_CONDITION_PREFIXES.get(keyword, "") + operand, file_macros, macros)
            conditionals.append(_Conditional(is_taken, is_taken))
        elif conditionals and keyword == "endif":
            conditionals.pop()
        elif conditionals:
            was_taken = conditionals[-1].has_taken_branch
            is_taken = not was_taken and (keyword == "else" or _is_condition_true(operand, file_macros, macros))
            conditionals[-1] = _Conditional(is_taken, is_taken or was_taken)


def _is_branch_active(conditionals: list[_Conditional]) -> bool:
    return all(conditional.is_active for conditional in conditionals)


def _is_condition_true(condition: str, file_macros: Mapping[str, str], build_macros: Mapping[str, str]) -> bool:
    """Return whether `condition` is certainly true. `file_macros` take precedence over `build_macros`."""

    def expand_reference(reference: re.Match[str]) -> str:
        tested_name = reference["parenthesized"] or reference["bare"]
        if tested_name:
            return str(int(tested_name in file_macros or tested_name in build_macros))
        name = reference["name"]
        value = file_macros.get(name, build_macros.get(name, "0"))
        return value if value.isdigit() else UNKNOWN

    expression = _COMMENT_OR_LINE_CONTINUATION.sub(" ", condition)
    return bool(evaluate_condition(_MACRO_REFERENCE.sub(expand_reference, expression)))
