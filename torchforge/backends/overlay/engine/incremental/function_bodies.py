"""Splits a source into its preamble, its function bodies and the text between them, and compares two versions."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from torchforge.backends.overlay.engine.syntax import heads
from torchforge.backends.overlay.engine.syntax.outline import (
    OutlineDeclaration,
    blank_comments,
    parse_outline,
    split_tokens,
    strip_comments,
)

STUB_SYMBOL = "forge_omitted_body"
"""The undefined function that each stub calls, by which the stubs are found in an object."""
STUB_DECLARATION = f'extern "C" [[noreturn]] void {STUB_SYMBOL}();\n'
GUARD_FLAGS = (
    "-Wno-unknown-warning-option",
    "-Werror=ignored-attributes",
    *(f"-Werror={name}" for name in ("c++23-extensions", "c++2b-extensions", "pre-c++23-compat", "pre-c++2b-compat")),
)
"""With these flags, the two guards below are errors in a function whose callers can contain its result or its code."""

_CONSTEXPR_GUARD = "forge_body:;"
"""For a function that a macro declares `constexpr`."""
_INLINING_GUARD = "__attribute__((optnone)) "
"""For a function that a macro or another declaration makes `always_inline`. It changes no code at -O0."""
_USED_ATTRIBUTE = "__attribute__((used)) "
_LINKAGE_SPECIFIER = re.compile(r'\A(?:extern\s*"[^"]*"\s*)?')
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w*)[ \t]*(\w*)", re.M)
_PREAMBLE_LINE = re.compile(r"[ \t]*(?:#[ \t]*(include|define|undef|if|el|endif|error).*)?\n")
_FUNCTION_MACRO = re.compile(r"TORCH_(?:IMPL|META|PRECOMPUTE_META)_FUNC2?|TORCH_LIBRARY(?:_IMPL|_FRAGMENT)?")
"""The macros that expand to the head of an ordinary function."""
_LOCAL_PRAGMAS = ("omp", "unroll", "nounroll", "loop")
# Omitting a body changes the later values of the counter, and `#line` invalidates the line table. The attributes make
# a caller inline other functions.
_UNSUPPORTED_TEXT = re.compile(
    r"\b__COUNTER__\b|\bC10_UID\b|^[ \t]*#[ \t]*(?:line\b|\d)"
    r"|(?:__attribute__\s*\(\([\w\s,]*|gnu::_*)flatten|clang::always_inline",
    re.M,
)
_LINE_NUMBER_USE = re.compile(r"__LINE__|__builtin_LINE|source_location")
# The callers of such a function can contain its result or its code, or it has no rows in the line table.
_INSEPARABLE_HEAD = re.compile(r"(?i:constexpr|consteval|(?:always|force)_?inline|nodebug)|\b(?:auto|try)\b")
_INITIALIZED_DECLARATOR = re.compile(r"[)\]]\s*=")
"""The outline takes `long (*const table[])() = {...}` for a function."""
_AUTO_WITH_TRAILING_TYPE = re.compile(r"\bauto\b(?=[^()]*\(.*\)[^()]*->)", re.S)
_ACCESS_SPECIFIERS = re.compile(r"(?:\s*(?:public|protected|private)\s*:(?!:)|\s*#.*)*\s*")


class FunctionBody(NamedTuple):
    """A body on which no other code depends at compile time. The first three fields are offsets in the source."""

    head_start: int
    start: int
    end: int
    lines: range
    """The line numbers of the head and the body."""
    is_template: bool
    """Whether only its users cause it to be compiled, so that it needs no stub and cannot be forced into an object."""


class SourceLayout(NamedTuple):
    text: str
    bodies: list[FunctionBody]


class BodyChanges(NamedTuple):
    """The difference between two versions. The line numbers are those of the earlier version."""

    changed_indexes: set[int]
    changed_lines: set[int]
    moved_indexes: set[int]
    moved_lines: set[int]
    """These include the lines between bodies."""


class _Segment(NamedTuple):
    text: str
    first_line: int

    @property
    def lines(self) -> range:
        return range(self.first_line, self.first_line + self.text.count("\n") + 1)


def get_preamble(text: str) -> str:
    """Return the directives at the start of `text`, up to the last `#include` and the end of its conditionals."""
    code = blank_comments(text)
    offset = end = depth = 0
    has_pending_include = False
    while match := _PREAMBLE_LINE.match(code, offset):
        offset = match.end()
        depth += (match[1] == "if") - (match[1] == "endif")
        has_pending_include = has_pending_include or match[1] == "include"
        if depth == 0 and has_pending_include:
            end = offset
            has_pending_include = False
    return text[:end]


def remove_preamble(text: str) -> str:
    """Return `text` with empty lines in place of its preamble."""
    preamble = get_preamble(text)
    return _extract_newlines(preamble) + text[len(preamble) :]


def parse_layout(text: str) -> SourceLayout | None:
    """Return the layout of `text`, or None if it cannot be compiled in part."""
    code = blank_comments(text)
    outline = parse_outline(code)
    if not outline.is_balanced or outline.text != code or _UNSUPPORTED_TEXT.search(code):
        return None
    macro_names = {name for keyword, name in _DIRECTIVE.findall(code) if keyword == "define"}
    bodies = []
    offset = 0
    line = 1
    for function, is_template in _find_functions(outline.declarations, macro_names, is_in_template=False):
        prefix = _ACCESS_SPECIFIERS.match(function.text)
        head_start = function.start + (prefix.end() if prefix else 0)
        end = function.start + len(function.text)
        line += text.count("\n", offset, head_start)
        offset = head_start
        lines = _Segment(text[head_start:end], line).lines
        bodies.append(FunctionBody(head_start, function.start + function.body_offset, end, lines, is_template))
    return SourceLayout(text, bodies)


def compare_layouts(before: SourceLayout, after: SourceLayout) -> BodyChanges | None:
    """Return the changes of the bodies, or None if another part of the source differs."""
    if len(before.bodies) != len(after.bodies):
        return None
    changes = BodyChanges(set(), set(), set(), set())
    for index, (old, new) in enumerate(zip(_split_segments(before), _split_segments(after))):
        if old == new:
            continue
        body_index, is_body = divmod(index, 2)
        if is_body and old.text != new.text:
            changes.changed_indexes.add(body_index)
            changes.changed_lines.update(before.bodies[body_index].lines)
            continue
        if is_body:
            changes.moved_indexes.add(body_index)
        elif _LINE_NUMBER_USE.search(old.text) or not _has_equal_tokens(old.text, new.text):
            return None
        changes.moved_lines.update(old.lines)
    return changes


def render_partial_source(layout: SourceLayout, selected_indexes: Collection[int], changes: BodyChanges) -> str:
    """Return the source with a stub for each body that is not selected. All tokens keep their line numbers."""
    pieces = []
    offset = 0
    for index, body in enumerate(layout.bodies):
        head = layout.text[body.head_start : body.start]
        body_text = layout.text[body.start : body.end]
        if index in changes.changed_indexes:
            body_text = f"{{{_CONSTEXPR_GUARD}{body_text[1:]}"
        if not body.is_template:
            if index not in selected_indexes:
                body_text = f"{{{_CONSTEXPR_GUARD}::{STUB_SYMBOL}();{_extract_newlines(body_text)}}}"
            elif not head.startswith("extern"):
                # The compiler would omit a static or inline function whose callers are all stubs.
                head = _USED_ATTRIBUTE + head
            if index in changes.changed_indexes:
                head = _LINKAGE_SPECIFIER.sub(rf"\g<0>{_INLINING_GUARD}", head, count=1)
        pieces += [layout.text[offset : body.head_start], head, body_text]
        offset = body.end
    return "".join([*pieces, layout.text[offset:]])


def _find_functions(
    declarations: list[OutlineDeclaration], macro_names: set[str], *, is_in_template: bool
) -> Iterator[tuple[OutlineDeclaration, bool]]:
    """Yield each function with a separable body, and whether it is a template or a member of one."""
    for declaration in declarations:
        if not declaration.body or not macro_names.isdisjoint(declaration.head_identifiers):
            continue
        is_template = is_in_template or "template" in declaration.head_identifiers
        if declaration.kind == heads.CLASS:
            yield from _find_functions(declaration.members, macro_names, is_in_template=is_template)
        elif _is_separable_function(declaration):
            yield declaration, is_template


def _is_separable_function(declaration: OutlineDeclaration) -> bool:
    is_known_macro = declaration.kind == heads.MACRO_USE and _FUNCTION_MACRO.fullmatch(declaration.names[0])
    if not (declaration.kind == heads.FUNCTION or is_known_macro) or not declaration.body.endswith("}"):
        return False
    head = declaration.head_text
    if _INSEPARABLE_HEAD.search(_AUTO_WITH_TRAILING_TYPE.sub("", head)) or _INITIALIZED_DECLARATOR.search(head):
        return False
    return _has_only_local_directives(declaration.body)


def _has_only_local_directives(body: str) -> bool:
    """Return whether no directive in `body` has an effect outside it."""
    depth = 0
    for keyword, operand in _DIRECTIVE.findall(body):
        if keyword.startswith("if"):
            depth += 1
        elif depth and keyword.startswith(("el", "endif")):
            depth -= keyword == "endif"
        elif keyword != "pragma" or operand not in _LOCAL_PRAGMAS:
            return False
    return depth == 0


def _split_segments(layout: SourceLayout) -> Iterator[_Segment]:
    """Yield the text before each body and the body, and finally the text after the last body."""
    offsets = [0, *(offset for body in layout.bodies for offset in (body.start, body.end)), len(layout.text)]
    line = 1
    for start, end in zip(offsets, offsets[1:]):
        segment = _Segment(layout.text[start:end], line)
        line = segment.lines[-1]
        yield segment


def _has_equal_tokens(first: str, second: str) -> bool:
    """Return whether the texts differ only in comments and in the amount of whitespace between tokens.

    Whether there is whitespace matters to `#define`, and to the argument of a macro that stringifies it.
    """
    if first == second:
        return True
    first, second = strip_comments(first), strip_comments(second)
    return first.split() == second.split() and split_tokens(first) == split_tokens(second)


def _extract_newlines(text: str) -> str:
    return "\n" * text.count("\n")
