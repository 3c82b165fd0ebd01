"""Three-valued evaluation of C-style conditions whose operands may be unknown."""

from __future__ import annotations

import operator
import re

UNKNOWN = "?"
"""The operand that stands for an unknown value in an expression."""
_TRUE = "1"
_FALSE = "0"
_COMPARISON_OPERATORS = {
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


def evaluate_condition(expression: str) -> bool | None:
    """Evaluate integers, `?`, comparisons, `!`, `&&`, `||` and parentheses. Return None if the result is unknown."""
    text = re.sub(r"\s", "", expression)
    replacement_count = 1
    while replacement_count:
        # Replace each innermost parenthesized expression with its value.
        text, replacement_count = re.subn(r"\(([^()]*)\)", lambda match: _reduce_expression(match[1]), text)
    value = _reduce_expression(text)
    if value == UNKNOWN:
        return None
    return int(value) != 0


def _reduce_expression(text: str) -> str:
    """Return the value of `text`, which has no parentheses or whitespace, as a decimal integer or `UNKNOWN`."""
    if "||" in text:
        return _reduce_logical_operation(text.split("||"), short_circuit_value=_TRUE)
    if "&&" in text:
        return _reduce_logical_operation(text.split("&&"), short_circuit_value=_FALSE)
    comparison = re.fullmatch(r"([0-9]{1,18})([<>]=?|[=!]=)([0-9]{1,18})", text)
    if comparison:
        left, symbol, right = comparison.groups()
        return str(int(_COMPARISON_OPERATORS[symbol](int(left), int(right))))
    literal = re.fullmatch(r"(!*)([0-9]{1,18})", text)
    if not literal:
        return UNKNOWN
    negations, digits = literal.groups()
    value = int(digits)
    for _ in negations:
        value = int(not value)
    return str(value)


def _reduce_logical_operation(operands: list[str], short_circuit_value: str) -> str:
    """Return the value of `||` or `&&`. An operand with `short_circuit_value` decides it even if others are unknown."""
    truth_values = set()
    for value in map(_reduce_expression, operands):
        if value in (_FALSE, UNKNOWN):
            truth_values.add(value)
        else:
            truth_values.add(_TRUE)
    if short_circuit_value in truth_values:
        return short_circuit_value
    if UNKNOWN in truth_values:
        return UNKNOWN
    return truth_values.pop()
