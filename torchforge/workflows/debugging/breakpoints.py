"""Resolve a `--break` location to a line at which gdb can stop, and to the source that needs debug information."""

import re
from pathlib import Path
from typing import NamedTuple

from torchforge.backends.interface import Backend
from torchforge.common.errors import Finding, ForgeError
from torchforge.common.files import read_text_if_readable
from torchforge.tools import git
from torchforge.tools.compile_commands import find_objects_by_source

_FILE_LOCATION = re.compile(r"(?P<file>[^:]+\.(?P<suffix>c|cc|cpp|cu|h|hpp|cuh)):(?P<line>[0-9]{1,9})?(?P<rest>.*)")
_HEADER_SUFFIXES = ("h", "hpp", "cuh")
_TOKEN = re.compile(
    r"""
      //[^\n]* | /\*.*?\*/                                # a comment
    | "(?:\\.|[^"\\\n])*" | (?<!\w)'(?:\\.|[^'\\\n])*'    # a string or character literal
    | \b(?P<macro>[A-Z][A-Z0-9]*_\w*)\s*\(                # the start of a macro call
    | [()]
    """,
    re.DOTALL | re.VERBOSE,
)
_MAX_FILES_SHOWN = 10


class Breakpoint(NamedTuple):
    gdb_location: str
    source: Path | None = None
    """The source to compile with debug information. None for a function, or for a line of a header."""


class MacroCall(NamedTuple):
    name: str
    line_number: int


def resolve_breakpoint(backend: Backend, location: str, cwd: Path) -> Breakpoint:
    """Resolve the file in `location`, and move a line inside a macro call to the call's first line.

    A function name is passed to gdb unchanged. A header has debug information only through the sources that have it.
    """
    match = _FILE_LOCATION.fullmatch(location)
    if not match:
        return Breakpoint(location)
    is_header = match["suffix"] in _HEADER_SUFFIXES
    file = _find_file(backend, match["file"], cwd, is_header=is_header)
    line = match["line"] or ""
    if line:
        macro = find_enclosing_macro(read_text_if_readable(file), int(line))
        if macro:
            cause = f"Line {line} is inside {macro.name}(...), and compilers attribute a macro call to its first line."
            fix = f"The breakpoint is at line {macro.line_number}. `continue` stops at each lambda inside the call."
            backend.reporter.report_findings([Finding("line-inside-macro", "warning", cause, fix=fix)])
            line = str(macro.line_number)
    gdb_location = f"{file.relative_to(backend.root)}:{line}{match['rest']}"
    if is_header:
        return Breakpoint(gdb_location)
    return Breakpoint(gdb_location, file)


def find_enclosing_macro(text: str, line_number: int) -> MacroCall | None:
    """Return the outermost macro call in `text` that starts before line `line_number` and is still open there."""
    preceding_text = "\n".join(text.split("\n")[: max(line_number - 1, 0)])
    open_parentheses: list[re.Match[str]] = []
    for token in _TOKEN.finditer(preceding_text):
        if token["macro"] or token[0] == "(":
            open_parentheses.append(token)
        elif token[0] == ")" and open_parentheses:
            open_parentheses.pop()
    for token in open_parentheses:
        if token["macro"]:
            return MacroCall(token["macro"], preceding_text.count("\n", 0, token.start()) + 1)
    return None


def _find_file(backend: Backend, name: str, cwd: Path, *, is_header: bool) -> Path:
    """Return the file that `name` identifies, as a path relative to `cwd` or, as in gdb, as the end of a path."""
    root = backend.root
    explicit_file = (cwd / name).resolve()
    if explicit_file.is_file() and explicit_file.is_relative_to(root):
        return explicit_file
    checkout_paths = [*(git.list_tracked_files(root) or ()), *git.list_untracked_files(root, ())]
    candidates = {root / path for path in checkout_paths if f"/{path}".endswith(f"/{name}")}
    if not is_header:
        candidates = set(find_objects_by_source(backend.configuration.build_dir, candidates))
    if len(candidates) == 1:
        return candidates.pop()
    candidate_paths = sorted(str(file.relative_to(root)) for file in candidates)
    raise ForgeError(
        "file-not-in-build",
        f"{len(candidates) or 'No'} files of this build are named {name}.",
        evidence="\n".join(candidate_paths[:_MAX_FILES_SHOWN]),
        fix="Pass the file's path in the checkout to --break.",
    )
