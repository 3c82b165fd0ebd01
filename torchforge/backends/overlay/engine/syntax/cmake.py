"""Parses CMake commands and evaluates the conditions of `if` commands."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torchforge.runtime.conditions import UNKNOWN, evaluate_condition

_BRACKET_COMMENT = r"#\[(?P<fence>=*)\[.*?(?:\](?P=fence)\]|\Z)"
_LINE_COMMENT = r"#[^\n]*"
_QUOTED_ARGUMENT = r'"(?P<quoted>(?:\\.|[^"\\])*)"'
_UNQUOTED_ARGUMENT = r'(?:\\.|[^\s()#"\\])(?:\\.|[^\s()#"\\]|"[^"\n]*")*'
_TOKEN = re.compile(f"{_BRACKET_COMMENT}|{_LINE_COMMENT}|{_QUOTED_ARGUMENT}|[()]|{_UNQUOTED_ARGUMENT}", re.S)

_BINARY_TEST = re.compile(r"(?:STR|VERSION_)?(?:EQUAL|LESS|GREATER)(?:_EQUAL)?|MATCHES|IN_LIST|IS_NEWER_THAN")
_UNARY_TESTS = ("DEFINED", "EXISTS", "TARGET", "COMMAND", "POLICY", "IS_DIRECTORY", "IS_ABSOLUTE")
_C_OPERATORS = {"AND": "&&", "OR": "||", "NOT": "!", "(": "(", ")": ")"}
"""The spelling of CMake's logical operators in the C expression that `evaluate_condition` takes."""
_FALSE_CONSTANT = re.compile(r"0|OFF|NO|FALSE|N|IGNORE|(.*-)?NOTFOUND|", re.I)
_TRUE_CONSTANT = re.compile(r"[1-9][0-9]*|ON|YES|TRUE|Y", re.I)
_VARIABLE_REFERENCE = re.compile(r"\$\{(\w+)\}")

VariableLookup = Callable[[str], "str | None"]
"""Return the value of the named variable: "" if it is not set, and None if its value is unknown."""


class QuotedArgument(str):
    """An argument that was written in quotes. CMake passes it as one argument, even if it is empty or a list."""


class Command(NamedTuple):
    name: str
    """In lower case."""
    arguments: tuple[str, ...]
    """Variables are not expanded. A nested parenthesis is an argument of its own."""


def parse_commands(text: str) -> Iterator[Command]:
    """Yield the command invocations in the CMake code `text`."""
    name = ""
    arguments: list[str] = []
    depth = 0
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token.startswith("#"):
            continue
        if token == "(":
            depth += 1
        elif token == ")" and depth > 0:
            depth -= 1

        if depth == 0 and token == ")":
            # The first element is the opening parenthesis.
            yield Command(name.lower(), tuple(arguments[1:]))
            arguments = []
        elif depth == 0:
            name = token
        elif match["quoted"] is None:
            arguments.append(token)
        else:
            arguments.append(QuotedArgument(match["quoted"]))


def is_true(value: str | None) -> bool | None:
    """Return whether CMake treats a variable with `value` as true, or None if `value` is unknown."""
    if value is None:
        return None
    return not _FALSE_CONSTANT.fullmatch(value)


def evaluate_if_condition(arguments: Sequence[str], lookup: VariableLookup) -> bool | None:
    """Evaluate `if(arguments)` with the variables of `lookup`. Return None if the result cannot be determined."""
    terms = []
    pending = list(arguments)
    while pending:
        if pending[0] in _C_OPERATORS:
            terms.append(_C_OPERATORS[pending.pop(0)])
            continue
        result = _consume_test(pending, lookup)
        terms.append(UNKNOWN if result is None else str(int(result)))
    return evaluate_condition("".join(terms))


def _consume_test(pending: list[str], lookup: VariableLookup) -> bool | None:
    """Remove one operand, unary test or binary test from the start of `pending`, and return its truth value."""
    first = pending.pop(0)
    if first in _UNARY_TESTS:
        operand = pending.pop(0) if pending else ""
        if first == "DEFINED" and operand.startswith("ENV{"):
            # The wheel's options already reflect what its build took from the environment.
            return False
        return None
    value = _resolve_operand(first, lookup)
    if len(pending) >= 2 and _BINARY_TEST.fullmatch(pending[0]):
        operator = pending.pop(0)
        return _evaluate_comparison(value, operator, pending.pop(0))
    return is_true(value)


def _resolve_operand(operand: str, lookup: VariableLookup) -> str | None:
    """Return the value of a constant, `NAME` or `${NAME}`, or None if it is unknown or `operand` has another form."""
    if _TRUE_CONSTANT.fullmatch(operand) or _FALSE_CONSTANT.fullmatch(operand):
        return operand
    reference = _VARIABLE_REFERENCE.fullmatch(operand)
    if reference:
        return lookup(reference[1])
    if re.fullmatch(r"\w+", operand):
        return lookup(operand)
    return None


def _evaluate_comparison(left: str | None, operator: str, right: str) -> bool | None:
    """Evaluate STREQUAL or MATCHES for a non-empty `left` and a literal `right`. Return None for anything else."""
    if not left or "$" in right:
        return None
    if operator == "STREQUAL":
        return left == right
    if operator != "MATCHES":
        return None
    try:
        return bool(re.search(right, left))
    except re.error:
        return None
