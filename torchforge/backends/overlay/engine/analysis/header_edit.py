"""An edit of one header, seen as text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property

from torchforge.backends.overlay.engine.analysis.tokens import find_words, tokenize
from torchforge.backends.overlay.engine.syntax.outline import strip_comments

_DIRECTIVE_NAME = re.compile(r"\s*#\s*(\w*)")
_BRANCH_ENDS = ("else", "elif", "elifdef", "elifndef", "endif")
_PRAGMA_ONCE = re.compile(r"\s*#\s*pragma\s+once\s*")
_INCLUDE_GUARD = re.compile(r"\s*#\s*ifndef\s+(\w+)\s*#\s*define\s+\1\b")


class HeaderEdit:
    def __init__(self, path: str, base_text: str | None, text: str | None) -> None:
        """`base_text` is None for a new header, and `text` for a deleted one."""
        self.path = path
        self.base_text = base_text
        self.text = text

    @cached_property
    def base_lines(self) -> list[str]:
        return split_logical_lines(self.base_text or "")

    @cached_property
    def lines(self) -> list[str]:
        return split_logical_lines(self.text or "")

    @cached_property
    def changed_words(self) -> set[str]:
        """The words on the lines that only one version has."""
        return find_words("\n".join(set(self.base_lines).symmetric_difference(self.lines)))

    @cached_property
    def changes_directives(self) -> bool:
        """Whether the edit can change the macros, or the set of included files, for the code that follows."""
        if self.base_text is None or self.text is None or "_Pragma" in self.changed_words:
            return True
        return _list_directives(self.base_lines) != _list_directives(self.lines)

    @cached_property
    def changes_macros_or_conditional_code(self) -> bool:
        if any(
            is_conditional and "__LINE__" in line for line, is_conditional in iter_lines_with_conditions(self.lines)
        ):
            return True
        return _list_context_dependent_lines(self.base_lines) != _list_context_dependent_lines(self.lines)

    def list_includes(self, *, in_base: bool) -> list[str]:
        lines = self.base_lines if in_base else self.lines
        return [line.strip() for line in lines if _get_directive_name(line) == "include"]


def split_logical_lines(text: str) -> list[str]:
    """Return the lines of `text` that are not blank, with continuations joined and comments removed."""
    lines = strip_comments(re.sub(r"\\[ \t]*\n", "", text)).splitlines()
    return [line for line in lines if line.strip()]


def _get_directive_name(line: str) -> str | None:
    match = _DIRECTIVE_NAME.match(line)
    return match[1] if match else None


def _list_directives(lines: list[str]) -> list[str]:
    return [line.strip() for line in lines if _get_directive_name(line) is not None]


def _list_context_dependent_lines(lines: list[str]) -> list[list[str]]:
    """Return the tokens of every directive except `#include` and `#pragma once`, and of every conditional line."""
    return [
        tokenize(line)
        for line, is_conditional in iter_lines_with_conditions(lines)
        if is_conditional or (_get_directive_name(line) not in (None, "include") and not _PRAGMA_ONCE.fullmatch(line))
    ]


def iter_lines_with_conditions(lines: list[str]) -> Iterator[tuple[str, bool]]:
    """Yield each logical line, and whether it is inside an `#if` other than the include guard."""
    if _INCLUDE_GUARD.match("\n".join(lines[:2])) and _get_directive_name(lines[-1]) == "endif":
        guarded_lines = list(iter_lines_with_conditions(["", *lines[2:-1]]))
        if not any(_get_directive_name(line) in _BRANCH_ENDS and not inside for line, inside in guarded_lines):
            yield from guarded_lines
            return
    depth = 0
    for line in lines:
        yield line, depth > 0
        name = _get_directive_name(line)
        if name in ("if", "ifdef", "ifndef"):
            depth += 1
        elif name == "endif":
            depth -= 1
