"""Find the line around an offset in a log, and classify it as a warning, quoted source or feature-test output.

A physical line ends at a newline. Forums often join lines with spaces, so it can hold several logical lines.
"""

import re

# No search for the end of a line or the start of a message extends further than this many characters.
_MAX_SEARCH_DISTANCE = 1500
_MAX_FEATURE_TEST_DISTANCE = 6000
_MAX_SOURCE_LINE_LENGTH = 400
_MAX_STATUS_LINE_LENGTH = 100
_MAX_UNINDENTED_CMAKE_LINES = 3

# How the lines of build tools start.
_LINE_STARTS = (
    r"FAILED: ",
    r"\[ {0,2}\d+(?:/\d+|%)\] ",
    r"(?:ninja|g?make(?:\[\d+\])?|collect2|cc1(?:plus)?|sccache|OMP): ",
    r"CMake (?:Error|Warning|Deprecation)",
    r"-- +[A-Z]",
    r"Call Stack \(|Traceback \(|File \"|In file included |compilation terminated",
    r"(?:[a-z_.]{1,40}\.)?[A-Z]\w{1,40}(?:Error|Exception): ",
    r"[a-z_]{1,40}\.error: ",
    r"(?:nvcc|ptxas|nvlink|fatbinary) (?:fatal|error|warning)",
    r"\S{1,300}(?::\d+|\(\d+\)): (?:fatal |internal compiler |catastrophic )?(?:error|warning|note)",
    r"\S{1,300}: In (?:member |lambda )?(?:function|instantiation)",
    r"\S{1,300}:\d+: +required from |from \S{1,300}:\d+[,:]|>>> |detected during",
    r"(?:\S{0,300}[/-])?(?:ld(?:\.\w+)?|mold|[cg]\+\+|gcc): ",
    r"\S{1,300}: undefined reference",
    r"error: command ",
    r"#\d+ +0x|\d+ \| ",
)
_LINE_BOUNDARY = re.compile(rf" (?={'|'.join(_LINE_STARTS)})")
# Does not split after a colon, so that a prefix such as `ld:` stays with its message.
_STRICT_LINE_BOUNDARY = re.compile(rf"(?<=[^\s:]) (?={'|'.join(_LINE_STARTS)})")
_SEVERITY_LABEL = re.compile(
    r"(?P<nonfatal>warning(?: #[\w-]+| {1,3})?:|\bnote:|\bwarn\()|\berror\b ?:|\bfatal\b", re.IGNORECASE
)
_WARNING_LINE = re.compile(r"\s*\S{1,300}(?::\d+|\(\d+\)): (?:warning|note|remark|\w*Warning)\b")
_ERROR_LINE = re.compile(r"\s*[^\s\"]{1,300}(?::\d+|\(\d+\)): (?:fatal )?error")
_NUMBERED_SOURCE_LINE = re.compile(r"\s*(?:\d+ \| |-+> *\d+ )")
_CARET_LINE = re.compile(r"\n[ \t]*~*\^[~^ \t]*(?:\n|$)")
_PYTHON_LOCATION_LINE = re.compile(r'\s*(?:File "[^"]+", line \d+|\S+:\d+: \w*Warning: )')
_CMAKE_STATUS_PREFIX = re.compile(r"\s*-- +")
_FEATURE_TEST_END = re.compile(r"\s-- [A-Z]|Traceback \(|FAILED: |\[ *\d+(?:/\d+|%)\] (?![^\n]{0,300}cmTC_)")
_CMAKE_HEADER = re.compile(r"CMake (?:Error|Warning|Deprecation Warning)\b")
_CMAKE_MESSAGE_END = re.compile(r"\s-- +[A-Z]|Call Stack \(|FAILED: |Traceback \(|\[ *\d+(?:/\d+|%)\] |\serror: ")


def find_physical_line(text: str, position: int) -> tuple[int, int]:
    """Return the start and end offsets of the line at `position`, limited to `_MAX_SEARCH_DISTANCE` on each side."""
    min_start = max(0, position - _MAX_SEARCH_DISTANCE)
    max_end = min(len(text), position + _MAX_SEARCH_DISTANCE)
    start = max(min_start, text.rfind("\n", min_start, position) + 1)
    end = text.find("\n", position, max_end)
    if end < 0:
        end = max_end
    return start, end


def find_logical_line(text: str, position: int) -> tuple[int, int]:
    """Return the start and end offsets of the line at `position` as the tool printed it, before any joining."""
    start, end = find_physical_line(text, position)
    for boundary in _LINE_BOUNDARY.finditer(text, start, end):
        if boundary.start() >= position:
            return start, boundary.start()
        start = boundary.end()
    return start, end


def split_joined_lines(physical_line: str) -> list[str]:
    if _NUMBERED_SOURCE_LINE.match(physical_line):
        return [physical_line]
    return _STRICT_LINE_BOUNDARY.split(physical_line)


def get_indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def find_cmake_header(text: str, position: int) -> re.Match[str] | None:
    """Return the `CMake Error` or `CMake Warning` header of the message that contains `position`."""
    search_start = max(0, position - _MAX_SEARCH_DISTANCE)
    headers = list(_CMAKE_HEADER.finditer(text, search_start, position + len("CMake Error ")))
    header = next((header for header in reversed(headers) if header.start() <= position), None)
    if header is None or _CMAKE_MESSAGE_END.search(text, header.end(), position):
        return None
    header_line_start, _ = find_physical_line(text, header.start())
    header_column = header.start() - header_line_start
    body_lines = text[header.end() : position + 1].split("\n")[1:]
    indents = [get_indent(line) for line in body_lines if line.strip()]
    if indents and indents[0] > header_column:
        # The body is indented under the header, so an unindented line ends it.
        has_ended = min(indents) <= header_column
    else:
        # The indentation was lost in pasting, so assume a short body.
        has_ended = len(indents) > _MAX_UNINDENTED_CMAKE_LINES
    return None if has_ended else header


def is_quoted_source(text: str, position: int) -> bool:
    """Return whether `position` is in source code that a compiler or Python quotes, and not in a message of theirs."""
    start, end = find_physical_line(text, position)
    warning = _WARNING_LINE.match(text, start, end)
    if warning and _is_quoted_by_warning(text[warning.end() : position], text[position:end]):
        return True
    logical_start, _ = find_logical_line(text, position)
    if _NUMBERED_SOURCE_LINE.match(text, logical_start):
        return True
    if warning or end - start > _MAX_SOURCE_LINE_LENGTH:
        return False
    if _NUMBERED_SOURCE_LINE.match(text, start):
        return True
    # If the source line was lost in pasting, the caret is directly under the error line.
    if _CARET_LINE.match(text, end) and not _ERROR_LINE.match(text, start):
        return True
    if start == 0:
        return False
    previous_start, _ = find_physical_line(text, start - 1)
    previous_line = text[previous_start : start - 1]
    return bool(_PYTHON_LOCATION_LINE.match(previous_line)) and get_indent(text[start:end]) > get_indent(previous_line)


def is_in_nonfatal_message(text: str, line_start: int, position: int) -> bool:
    """Return whether `position`, in the logical line at `line_start`, is in a warning or a CMake status line."""
    if _WARNING_LINE.match(text, line_start) or _is_in_status_line(text, line_start, position):
        return True
    labels = list(_SEVERITY_LABEL.finditer(text, line_start, position + len("error:")))
    if labels:
        return labels[-1]["nonfatal"] is not None
    header = find_cmake_header(text, position)
    return header is not None and "Warning" in header[0]


def is_in_feature_test(text: str, position: int) -> bool:
    """Return whether `position` is in the output of a CMake `try_compile` that is allowed to fail."""
    search_start = max(0, position - _MAX_FEATURE_TEST_DISTANCE)
    _, line_end = find_physical_line(text, position)
    test_start = text.rfind("cmTC_", search_start, line_end)
    if test_start < 0 or _FEATURE_TEST_END.search(text, test_start, position):
        return False
    fatal_markers = ("CMake Error", "compiler works failed")
    return all(text.find(marker, search_start, position + len(marker)) < 0 for marker in fatal_markers)


def _is_quoted_by_warning(text_before: str, text_after: str) -> bool:
    """Return whether the point between `text_before` and `text_after` is in the message of a warning line."""
    has_open_quote = text_before.count('"') % 2 == 1 or text_before.count("\u2018") > text_before.count("\u2019")
    if has_open_quote:
        return True
    # `[-Wname]` ends the message, unless it belongs to another warning that was joined to this line.
    remainder, option, _ = text_after.partition(" [-W")
    return bool(option) and " [-W" not in text_before and ": warning: " not in remainder


def _is_in_status_line(text: str, line_start: int, position: int) -> bool:
    prefix = _CMAKE_STATUS_PREFIX.match(text, line_start)
    if prefix is None:
        return False
    # Nothing marks the end of a status line among joined lines, so only a match at its start counts there.
    start, end = find_physical_line(text, position)
    is_joined = bool(text[start:line_start].strip()) or end - line_start > _MAX_STATUS_LINE_LENGTH
    return position <= prefix.end() or not is_joined
