"""Extract facts from a linker or loader error: the missing symbol or library, and the binary that needs it."""

import posixpath
import re

from torchforge.diagnose.explain.excerpts import PYTHON_EXCEPTION, Excerpt
from torchforge.diagnose.explain.owners import (
    Facts,
    add_missing_name,
    demangle_qualified_name,
    find_bundled_library,
    get_file_facts,
    get_file_owner,
    get_symbol_provider,
)

_UNDEFINED_SYMBOL = re.compile(
    r"(?:(?<![^\s:])(?P<file>[^\s:]+): (?:error: )?)?"
    r"(?:[Uu]ndefined (?:reference(?: to|:)|symbol:?) '?|[Ss]ymbol not found(?::| in flat namespace) '?_)"
    r"(?:(?:vtable|typeinfo|VTT) for |(?:void|bool|int) )?(?P<name>operator \w+|[\w:~]*\w)"
)
_LIBRARY_NOT_LOADED = re.compile(r"(?<![^\s:])(?P<name>[^\s:]+): cannot open shared object")
_MACOS_LIBRARY_NOT_LOADED = re.compile(r"Library not loaded: '?(?:\S*/)?(?P<name>[^\s']+)")
_MISSING_LIBRARY = re.compile(r"(?:cannot find|find library|not found(?::| for)) (?P<name>-l[^\s:]+)")
_MISSING_DEPENDENCY = re.compile(r"(?<!\S)(?P<name>\S+), needed by (?P<file>\S+), not found")
_LINK_ERRORS = (
    _UNDEFINED_SYMBOL,
    _LIBRARY_NOT_LOADED,
    _MACOS_LIBRARY_NOT_LOADED,
    _MISSING_LIBRARY,
    _MISSING_DEPENDENCY,
)
_LOADER_MESSAGE = re.compile(r"\.so[.\d]*: undefined symbol|[Ss]ymbol not found|shared object|not loaded")
_FAILED_PROGRAM = re.compile(
    r"(?<!\S)(\S+): (?:symbol lookup error|relocation error|error while loading shared libraries)"
)
_BINARY_PATH = re.compile(r"(?<![^\s:()'])[^\s:()']+\.(?:o|a|dylib|so[.\d]*)(?![\w.])")


def extract_linker_facts(excerpt: Excerpt, line: str) -> Facts:
    """Return the facts if `line` reports a missing symbol or library, or else an empty dict."""
    error = next(filter(None, (pattern.search(line) for pattern in _LINK_ERRORS)), None)
    if error is None:
        return {}
    program = _FAILED_PROGRAM.search(line)
    is_loader = program or PYTHON_EXCEPTION.match(line) or _LOADER_MESSAGE.search(line)
    facts = {"tool": "loader" if is_loader else "linker", "message": line[error.start("name") :]}
    if program:
        facts |= {"program": program[1], "program_owner": get_file_owner(program[1]).kind}
    if error.re is _MISSING_DEPENDENCY:
        return facts | get_file_facts(error["file"]) | {"name": posixpath.basename(error["name"])}
    if error.re is not _UNDEFINED_SYMBOL:
        return facts | {"name": error["name"]}

    file = _find_referencing_binary([line[: error.start("name")], *reversed(excerpt.before), *excerpt.after])
    if not file and program:
        # The program itself references the symbol.
        file = error["file"]
    if file:
        facts |= get_file_facts(file) | {"copy_of": find_bundled_library(file)}
    name = demangle_qualified_name(error["name"])
    return add_missing_name(facts | {"symbol": name}, name, get_symbol_provider(name))


def _find_referencing_binary(lines: list[str]) -> str:
    """Return the first object or library path in `lines`, ignoring the output that ninja's `FAILED:` line names."""
    for line in lines:
        match = _BINARY_PATH.search(line)
        if match and not line.startswith("FAILED"):
            return match[0]
    return ""
