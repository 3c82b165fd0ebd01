"""CMake values: variable references, paths, glob patterns and generator expressions."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable
from functools import cache

from torchforge.backends.overlay.engine.syntax.cmake import VariableLookup, is_true

# Placeholders for the checkout, its build directory and the target Python.
SOURCE_ROOT = "/@source"
BUILD_ROOT = "/@build"
PYTHON_EXECUTABLE = "@python"

RECURSIVE_WILDCARD = "**/"
"""In a glob pattern, any number of directories."""

_REFERENCE = re.compile(r"\$\{([\w.+-]+)\}")
_NESTED_REFERENCE = re.compile(r"\$\{[^}]*\$\{")
_INNERMOST_EXPRESSION = re.compile(r"\$<(?!<)([^<>:]*)(?::([^<>]*))?>")


def expand_variables(text: str, lookup: VariableLookup) -> str:
    """Replace each `${NAME}`, innermost first. A reference to an unknown variable is retained."""

    def expand_reference(reference: re.Match[str]) -> str:
        value = lookup(reference[1])
        if value is None:
            return reference[0]
        return value

    if "${" not in text:
        return text
    pass_count = 1
    if _NESTED_REFERENCE.search(text):
        pass_count = text.count("${")
    for _ in range(pass_count):
        text = _REFERENCE.sub(expand_reference, text)
    return text


def is_resolved(value: str) -> bool:
    return "${" not in value and "$ENV{" not in value


def split_list(text: str | None) -> list[str]:
    return [item for item in (text or "").split(";") if item]


def split_sections(values: Iterable[str], keywords: Iterable[str], initial_keyword: str = "") -> dict[str, list[str]]:
    """Return the `values` that follow each of `keywords`. Leading values belong to `initial_keyword`, if specified."""
    sections: dict[str, list[str]] = {keyword: [] for keyword in keywords}
    current_section = sections.get(initial_keyword, [])
    for value in values:
        if value in sections:
            current_section = sections[value]
        else:
            current_section.append(value)
    return sections


def make_absolute(value: str, directory: str) -> str:
    """Resolve `value` against `directory`, which is relative to the checkout."""
    return posixpath.normpath(posixpath.join(SOURCE_ROOT, directory, value))


def get_checkout_path(value: str, directory: str) -> str | None:
    """Return the path of `value` relative to the checkout, or None if it is unresolved or outside the checkout."""
    path = f"{make_absolute(value, directory)}/"
    if not is_resolved(value) or not path.startswith(f"{SOURCE_ROOT}/"):
        return None
    return path[len(SOURCE_ROOT) + 1 : -1]


def matches_pattern(path: str, pattern: str) -> bool:
    """Return whether `path` matches `pattern`, in which `*` and RECURSIVE_WILDCARD are wildcards."""
    if "*" not in pattern:
        return path == pattern
    return _compile_pattern(pattern).fullmatch(path) is not None


@cache
def _compile_pattern(pattern: str) -> re.Pattern[str]:
    return re.compile(re.escape(pattern).replace(re.escape(RECURSIVE_WILDCARD), "(?:.*/)?").replace(r"\*", "[^/]*"))


def evaluate_expressions(values: Iterable[str]) -> list[str]:
    """Evaluate the generator expressions in `values` for a C++ source. One that refers to a target yields its name."""
    text = ";".join(values)
    while "$<" in text:
        text, replacement_count = _INNERMOST_EXPRESSION.subn(_evaluate_expression, text)
        if not replacement_count:
            break
    return split_list(text)


def _evaluate_expression(expression: re.Match[str]) -> str:
    operator = expression[1]
    argument = expression[2] or ""
    operands = argument.split(",")
    if operator in ("1", "BUILD_INTERFACE", "TARGET_OBJECTS"):
        return argument
    if operator == "TARGET_PROPERTY" and operands[-1].startswith("INTERFACE_"):
        return operands[0]
    if operator == "LINK_LIBRARY":
        return ";".join(operands[1:])
    conditions = {
        "BOOL": is_true(argument),
        "NOT": argument == "0",
        "AND": all(operand == "1" for operand in operands),
        "OR": "1" in operands,
        "COMPILE_LANGUAGE": "CXX" in operands,
    }
    if operator in conditions:
        return "1" if conditions[operator] else "0"
    return ""
