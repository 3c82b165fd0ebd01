"""Remove the escape sequences, line prefixes and markup that terminals, CI systems and forums add to a log."""

import io
import re
from collections.abc import Iterable, Iterator

_BLOCK_SIZE = 1 << 18

_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-9;?]{0,30}[A-Za-z]|\][^\a\x1b\n]{0,400}(?:\a|\x1b\\)|\(B)")
# In pasted text the ESC character is dropped or replaced by a printable form, and the rest of the color code remains.
_PASTED_COLOR_CODE = re.compile(r"\[(?:\d{1,2}(?:;\d{1,3}){0,4}m|m(?![\w-])|K(?![a-z]{0,20}\]))")
_PRINTABLE_ESCAPE_PREFIXES = ("^[[", "\u241b[", "\ufffd[", "\\x1b[", "\\033[", "\\u001b[")

_ISO_TIME = r"\d\d-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?"
_LINE_PREFIXES = (
    rf"\[?20{_ISO_TIME}\]?(?: \d\d[OE])?",  # GitHub, Azure, GitLab, Jenkins
    r"\[?\d\d:\d\d:\d\d(?:\.\d{1,9})?\]?",
    r"[A-Z][a-z]{2} [ \d]\d \d\d:\d\d:\d\d",  # CircleCI
    r"(?:#\d{1,4} )?\d{1,6}\.\d{1,3}",  # BuildKit, and its summary of a failed step
    r"Step #\d{1,3}(?: - \"[^\"\n]{1,60}\")?:",  # Cloud Build
    r"\[(?:rank\d{1,5}|pip|build|cmake)\]:?",
    r"[a-z][\w.-]{0,40}[-_]\d{1,2} {1,12}\|",  # Docker Compose
    r"\[ {0,4}\d{1,6}s\]",  # Open Build Service
    r"remote:|DEBUG|>|\u2502",
)
# The lookahead is an optimization: it rejects most lines before the alternatives are tried.
_LINE_PREFIX = re.compile(rf"\n(?=[\d\[#>\u2502]|[A-Za-z]\S\S)(?:(?:{'|'.join(_LINE_PREFIXES)})(?: |(?=\n)|\Z)){{1,4}}")
_GITHUB_JOB_COLUMNS = re.compile(rf"\n[^\t\n]{{1,120}}\t[^\t\n]{{1,120}}\t(?=20{_ISO_TIME})")  # gh run view --log
# If lines were joined with spaces, these prefixes still mark the original line breaks.
_JOINED_LINE_PREFIXES = (
    re.compile(r" 20\d\d-\d\d-\d\dT[\d:]{8}\.\d{7}Z "),
    re.compile(r" #\d{1,4} \d{1,6}\.\d{1,3} "),
)
_REPLACEMENTS = {
    "\0": "",
    "\ufeff": "",
    "\xa0": " ",
    "##[error]": "",
    "&quot;": '"',
    "&#39;": "'",
    "&lt;": "<",
    "&gt;": ">",
    "&amp;": "&",
}
# Python escapes a compiler's output when it prints it as bytes or to an ASCII terminal.
_ESCAPED_QUOTE = re.compile(r"\\u201[89]|\\xe2\\x80\\x9[89]")
_BYTES_LITERAL_OUTPUT = re.compile(r"""(?P<prefix>Error building extension '\w+': )b['"](?P<output>.*)""")


def clean_chunks(chunks: Iterable[str]) -> Iterator[str]:
    """Yield the cleaned text of `chunks` in blocks of bounded size. The first block starts with an added newline."""
    newline_decoder = io.IncrementalNewlineDecoder(None, translate=True)
    pending_text = "\n"
    for chunk in chunks:
        pending_text += newline_decoder.decode(chunk)
        if len(pending_text) >= _BLOCK_SIZE:
            split_offset = _find_split_offset(pending_text)
            yield _clean_block(pending_text[:split_offset])
            pending_text = pending_text[split_offset:]
    yield _clean_block(pending_text + newline_decoder.decode("", final=True))


def _find_split_offset(text: str) -> int:
    """Return an offset near the end of `text` that is not inside a line prefix or a color code."""
    for separator in ("\n", " "):
        offset = text.rfind(separator, len(text) - _BLOCK_SIZE // 2)
        if offset > 0:
            return offset
    return len(text)


def _clean_block(text: str) -> str:
    # Each `in` test skips a slower substitution that cannot match.
    if "\x1b" in text:
        text = _ESCAPE_SEQUENCE.sub("", text)
    elif "[0m" in text or "[01m" in text:
        for escape_prefix in _PRINTABLE_ESCAPE_PREFIXES:
            text = text.replace(escape_prefix, "[")
        text = _PASTED_COLOR_CODE.sub("", text)
    if "\\" in text:
        text = _ESCAPED_QUOTE.sub("'", text)
        text = _BYTES_LITERAL_OUTPUT.sub(_unescape_output, text)
    for original, replacement in _REPLACEMENTS.items():
        if original[0] in text:
            text = text.replace(original, replacement)
    if "\t" in text:
        text = _GITHUB_JOB_COLUMNS.sub("\n", text)
    text = _LINE_PREFIX.sub("\n", text)
    for joined_prefix in _JOINED_LINE_PREFIXES:
        text = joined_prefix.sub("\n", text)
    return text


def _unescape_output(match: re.Match[str]) -> str:
    return match["prefix"] + match["output"].replace("\\n", "\n").replace("\\'", "'")
