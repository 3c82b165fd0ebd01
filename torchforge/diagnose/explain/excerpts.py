"""Extract the relevant lines around a match. A finding's evidence and all its facts come from this excerpt."""

import re
import textwrap
from dataclasses import dataclass, replace
from itertools import takewhile

from torchforge.diagnose.explain.lines import find_cmake_header, find_physical_line, get_indent, split_joined_lines

MAX_LINES = 9
MAX_WIDTH = 320
# One line of a template instantiation backtrace can have thousands of characters.
_CONTEXT_LENGTH = 8000
_MAX_MESSAGE_LINES = 60
_MAX_LINES_TO_FRAME = 8

COMPILER_ERROR = re.compile(
    r"(?<![^\s'\"])(?P<file>[^\s'\"]+?)"
    r"(?::\d+(?::\d+)?|\(\d+\)): ?(?:fatal |catastrophic )?error(?: #?[\w-]+)?:(?: |$)"
)
ASSEMBLER_ERROR = re.compile(r"(?:\.[sS]|\{standard input\}):\d+: Error: ")
FAILED_OBJECT = re.compile(r"(?:^FAILED: (?:\[code=\d+\] )?|\*\*\* \[(?:\S+: )?)(?P<source>\S+)\.o\b")
PYTHON_EXCEPTION = re.compile(r"\s*(?:E +)?(?:\w+\.)*(?P<type>(?:[A-Z]\w*)?(?:Error|Exception|Exit)|\w+\.error)(?::|$)")
PYTHON_FRAME = re.compile(r'(?:"|^)(?P<file>[^"]+)", line \d+')
INCLUDED_FROM = re.compile(r"\s*(?:In file included )?from \S+:\d+")
USE_SITE = re.compile(r"required from here|requested here|in expansion of macro|\(\d+\): here|at line \d+ of ")
"""Matches a line that locates the instantiation of a template or the expansion of a macro."""

_ENCLOSING_SCOPE = re.compile(
    r"(?:^|: )(?:In (?:\w+ ){0,3}(?:function|instantiation|substitution|\w+structor)|At global scope)"
)
_BACKTRACE_LINE = re.compile(r"required (?:from|by|for)|inlined from|expansion of")
_QUOTED_SOURCE = re.compile(r"\s*(?:\d+|\+\+\+)? \||\s*[~^]+\s*$")
_COMPILER_NOTE = re.compile(r"(?::\d+|\(\d+\)): note\b")
_NEXT_MESSAGE = re.compile(r": (?:fatal )?(?:error|warning)\b|^\s*(?:FAILED: |\[ *\d+[/%]|ninja: |g?make\b|```)")
_LINKER_ERROR = re.compile(r"undefined (?:reference|symbol)|multiple definition|duplicate symbol", re.IGNORECASE)
_LINKER_DETAIL = re.compile(r"\s*>>> (?:referenced|defined|\s)|.*(?:undefined reference|first defined here)")
_STANDARD_LIBRARY_FRAME = re.compile(r'File "(?:<frozen|[^"]*/python[\d.]+/(?!\w+-packages/))')
_CMAKE_MESSAGE_END = re.compile(r"\s*(?:-- |Call Stack|CMake (?:Error|Warning)|This warning is for|```|FAILED: )")
_SOURCE_FILE_STEM = re.compile(r"(?<![^/\s])([^/\s]+)\.\w+[:(]\d")


@dataclass(frozen=True)
class Excerpt:
    before: list[str]
    line: str
    """The line that contains the match."""
    after: list[str]
    column: int = 0
    """The offset of the match in `line`."""

    @property
    def lines(self) -> list[str]:
        return [*self.before, self.line, *self.after]

    @property
    def next_line(self) -> str:
        return "".join(self.after[:1])

    @property
    def failed_targets(self) -> list[str]:
        """The targets of ninja's `FAILED:` lines before the match."""
        return [line.split()[-1] for line in self.before if line.startswith("FAILED: ")]

    def format_evidence(self) -> str:
        lines = [
            *map(_truncate_line, self.before),
            _truncate_line(self.line, self.column),
            *map(_truncate_line, self.after),
        ]
        return textwrap.dedent("\n".join(lines)).strip("\n")


def extract_excerpt(text: str, start: int, end: int, step_title: str) -> Excerpt:
    """Return at most `MAX_LINES` lines for the match `text[start:end]`, in a step with the title `step_title`."""
    context = _split_context(text, start)
    cmake_header = find_cmake_header(text, start)
    if COMPILER_ERROR.search(context.line):
        excerpt = _select_compiler_lines(context)
    elif ASSEMBLER_ERROR.search(context.line):
        excerpt = _select_assembler_lines(context)
    elif cmake_header:
        return _select_cmake_lines(_split_context(text, cmake_header.start()), context.line)
    elif PYTHON_EXCEPTION.match(context.line):
        excerpt = _select_exception_lines(context)
    elif _LINKER_ERROR.search(context.line):
        excerpt = _select_linker_lines(context)
    else:
        excerpt = replace(context, before=[], after=[line for line in context.after[:1] if "what():" in line])

    # A match that spans several lines is shown in full.
    line_break_count = text[start:end].rstrip().count("\n")
    matched_lines = [line for line in context.after[:line_break_count] if line.strip()]
    after = max(excerpt.after, matched_lines, key=len)
    before = excerpt.before
    if _is_title_informative(step_title, context.line):
        before = [step_title, *before]
    return replace(excerpt, before=before, after=after[: MAX_LINES - len(before) - 1])


def is_wrapped_line(line: str) -> bool:
    """Return whether the message in `line` continues on the next line, as when Clang wraps it to the terminal."""
    return line.endswith(("error:", " in", " of", " to", " for", " named", " namespace", " identifier"))


def _is_title_informative(step_title: str, error_line: str) -> bool:
    """Return whether `step_title` names a target that `error_line` does not already identify by its source file."""
    if not step_title or step_title in error_line:
        return False
    source_stem = _SOURCE_FILE_STEM.search(error_line)
    return not source_stem or f"{source_stem[1]}." not in step_title


def _truncate_line(line: str, column: int = 0) -> str:
    """Return at most `MAX_WIDTH` characters of `line` around `column`, with `...` where text was removed."""
    if len(line) <= MAX_WIDTH:
        return line
    start = max(0, min(column - MAX_WIDTH // 2, len(line) - MAX_WIDTH))
    end = start + MAX_WIDTH
    truncated = line[start:end]
    if start > 0:
        truncated = "..." + truncated[3:]
    if end < len(line):
        truncated = truncated[:-3] + "..."
    return truncated


def _split_context(text: str, position: int) -> Excerpt:
    """Return the line at `position` with all lines within `_CONTEXT_LENGTH` characters of it."""
    start, end = find_physical_line(text, position)
    logical_lines = split_joined_lines(text[start:end])
    column = position - start
    index = 0
    while column > len(logical_lines[index]):
        column -= len(logical_lines[index]) + 1
        index += 1
    before = text[max(0, start - _CONTEXT_LENGTH) : start].split("\n")[:-1] + logical_lines[:index]
    after = logical_lines[index + 1 :] + text[end : end + _CONTEXT_LENGTH].split("\n")[1:]
    return Excerpt(
        before=[line.rstrip() for line in before],
        line=logical_lines[index].rstrip(),
        after=[line.rstrip() for line in after],
        column=column,
    )


def _select_compiler_lines(context: Excerpt) -> Excerpt:
    after = _select_lines_after_compiler_error(context.after)
    if is_wrapped_line(context.line):
        after = list(dict.fromkeys([*context.after[:1], *after]))
    return replace(context, before=_select_lines_before_compiler_error(context.before), after=after)


def _select_lines_before_compiler_error(lines: list[str]) -> list[str]:
    """Select the translation unit's `#include` line, and the last use site or else the enclosing function."""
    preamble = list(takewhile(_is_error_preamble, reversed(lines)))[::-1]
    include_chain = [line for line in preamble if INCLUDED_FROM.match(line)]
    # GCC prints the translation unit last, on a line without "In file included". Clang prints it first.
    if include_chain and "included" not in include_chain[-1]:
        translation_unit = include_chain[-1:]
    else:
        translation_unit = include_chain[:1]
    locations = [line for line in preamble if USE_SITE.search(line)]
    if not locations:
        locations = [line for line in preamble if _ENCLOSING_SCOPE.search(line)]
    selected_lines = {*translation_unit, *locations[-1:]}
    return [line for line in dict.fromkeys(preamble) if line in selected_lines]


def _is_error_preamble(line: str) -> bool:
    return bool(
        INCLUDED_FROM.match(line)
        or _ENCLOSING_SCOPE.search(line)
        or _BACKTRACE_LINE.search(line)
        or _QUOTED_SOURCE.match(line)
    )


def _select_lines_after_compiler_error(lines: list[str]) -> list[str]:
    """Select the quoted source, the first note and the last use site."""
    block = list(takewhile(lambda line: not _NEXT_MESSAGE.search(line), lines[:_MAX_MESSAGE_LINES]))
    if len(block) > 1 and block[1].strip().startswith(("^", "~")):
        source_lines = block[:2]
    else:
        source_lines = list(takewhile(lambda line: _QUOTED_SOURCE.match(line) or "types are: " in line, block[:3]))
    notes = [line for line in block if _COMPILER_NOTE.search(line)]
    use_sites = [line for line in block if USE_SITE.search(line)]
    return list(dict.fromkeys([*source_lines, *notes[:1], *use_sites[-1:]]))


def _select_assembler_lines(context: Excerpt) -> Excerpt:
    # The error names a temporary file. ninja names the real source in the step title, and make after the errors.
    other_lines = [line for line in context.after if not ASSEMBLER_ERROR.search(line)]
    make_error = [line for line in other_lines[:1] if "***" in line and FAILED_OBJECT.search(line)]
    return replace(context, before=[], after=make_error)


def _select_linker_lines(context: Excerpt) -> Excerpt:
    function_line = [line for line in context.before[-1:] if " function " in line.lower() and line.endswith(":")]
    details = list(dict.fromkeys(takewhile(_LINKER_DETAIL.match, context.after[:3])))
    return replace(context, before=function_line, after=details)


def _select_exception_lines(context: Excerpt) -> Excerpt:
    message_lines = []
    if context.line.endswith(":"):
        message_lines = list(takewhile(_is_exception_continuation, context.after[:2]))
    return replace(context, before=_select_innermost_frame(context.before), after=message_lines)


def _is_exception_continuation(line: str) -> bool:
    return bool(line.strip()) and not _NEXT_MESSAGE.search(line) and not PYTHON_EXCEPTION.match(line)


def _select_innermost_frame(lines: list[str]) -> list[str]:
    """Select the last frame of the traceback in `lines` that is outside the standard library, and its source line."""
    has_frame = False
    for index, line in reversed(list(enumerate(lines))):
        if PYTHON_FRAME.search(line):
            has_frame = True
            if not _STANDARD_LIBRARY_FRAME.search(line):
                source_lines = [text for text in lines[index + 1 : index + 2] if get_indent(text) > get_indent(line)]
                return [line, *source_lines]
        elif "Traceback (" in line or (not has_frame and len(lines) - index > _MAX_LINES_TO_FRAME):
            break
    return []


def _select_cmake_lines(context: Excerpt, matched_line: str) -> Excerpt:
    """Select the `CMake Error` header (`context.line`), its message, and the first caller outside CMake's modules."""
    # Two blank lines end a message with its call stack.
    block = "\n".join(context.after[:_MAX_MESSAGE_LINES]).split("\n\n\n")[0].split("\n")
    body_indent = get_indent(block[0])
    if body_indent <= get_indent(context.line):
        body_indent = 0

    def is_body_line(line: str) -> bool:
        return not _CMAKE_MESSAGE_END.match(line) and (not line or get_indent(line) >= body_indent)

    body = list(takewhile(is_body_line, block))
    call_stack = _select_cmake_caller(block[len(body) :])
    body = [line for line in body if line]
    max_body_lines = MAX_LINES - 1 - len(call_stack)
    if matched_line in body[max_body_lines:]:
        body = body[body.index(matched_line) :]
    return replace(context, before=[], after=[*body[:max_body_lines], *call_stack])


def _select_cmake_caller(lines: list[str]) -> list[str]:
    """Select the `Call Stack` line that starts `lines`, and the first of three callers that is not a CMake module."""
    if not lines or "Call Stack" not in lines[0]:
        return []
    for line in lines[1:4]:
        if re.search(r":\d+ \(\w+\)$", line) and "/Modules/" not in line:
            return [lines[0], line]
    return []
