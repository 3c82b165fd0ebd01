"""Reduce an error to what a search of the history can match: source lines of the checkout, and search terms."""

import posixpath
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torchforge.diagnose.explain.excerpts import COMPILER_ERROR, INCLUDED_FROM, USE_SITE
from torchforge.diagnose.explain.owners import get_file_owner
from torchforge.diagnose.explain.refinement import Diagnosis
from torchforge.diagnose.investigation import history

_LOCATION = re.compile(r"(?<![^\s'\":])(?P<path>[^\s'\":(]+\.\w+)(?::(?P<line>\d+)|\((?P<nvcc_line>\d+)\))")
_OBJECT_SOURCE = re.compile(r"\.dir/(?:__/)*(?P<path>\S+?\.(?:c|cc|cpp|cu))(?:\.\w+\.cpp)?\.o\b")
_QUOTED_SOURCE = re.compile(r"\s*(?P<line>\d+) \| (?P<text>.*)")
_SUGGESTION = re.compile(r"; did you mean .*")
_WARNING_OPTION = re.compile(r"-W(?:error[=,](?:-W)?)?(?!error)([a-z][\w+-]+)")
_IDENTIFIER = re.compile(r"(?<![\w-])-[a-z][\w=-]{3,}|[A-Za-z_]\w{3,}")
_COMPOUND_NAME = re.compile(r"[A-Za-z\d][_.-][A-Za-z\d]|[a-z][A-Z]|[A-Z]{2}[a-z]{2}")
_BUNDLED_LIBRARY = re.compile(r"third_party/([\w-]+)/")
_INCOMPLETE_TYPE = re.compile(r"incomplete type|undefined template")
_STANDARD_NAME = re.compile(r"'std(?:'|::)|'u?int\d+_t'|'size_t'")
_CHECKOUT_OWNERS = ("pytorch", "project", "bundled")


class SourceLine(NamedTuple):
    path: str
    number: int
    text: str


@dataclass(frozen=True)
class ErrorProfile:
    message: str
    paths: frozenset[str]
    """The tracked files and submodules that the error names."""
    lines: tuple[SourceLine, ...]
    """The line of the error, and the line that uses the failing template or macro."""
    terms: frozenset[str]
    """The missing name, or else the identifiers in `message`, and the names of its warning options."""
    libraries: frozenset[str]
    """The lowercase names of the `third_party` directories that contain the error."""
    lacks_declaration: bool
    """Whether an `#include` could correct the error."""

    @property
    def lacks_standard_declaration(self) -> bool:
        return self.lacks_declaration and _STANDARD_NAME.search(self.message) is not None


def create_error_profile(root: Path, base: str, diagnosis: Diagnosis) -> ErrorProfile | None:
    """Return the profile of `diagnosis` in the commit `base`, or None if the log quotes another version of a file."""
    tracked_paths = history.list_paths(root, base)
    log_lines = [diagnosis.step_title, *diagnosis.excerpt.lines]
    paths = set()
    source_lines = []
    for log_line, next_line in zip(log_lines, [*log_lines[1:], ""], strict=True):
        location = _LOCATION.search(log_line) or _OBJECT_SOURCE.search(log_line)
        path = _find_tracked_path(root, location["path"], tracked_paths) if location else ""
        if not location or not path:
            continue
        paths.add(path)
        is_failing_line = COMPILER_ERROR.search(log_line) or USE_SITE.search(log_line) or "CMake Error" in log_line
        if location.re is _LOCATION and is_failing_line and not INCLUDED_FROM.match(log_line):
            number = int(location["line"] or location["nvcc_line"])
            text = "".join(history.read_file_lines(root, base, path)[number - 1 : number]).strip()
            if _is_quoted_differently(next_line, number, text):
                return None
            if text:
                source_lines.append(SourceLine(path, number, text))

    libraries = set(_BUNDLED_LIBRARY.findall("\n".join(log_lines))) if not source_lines else set()
    paths |= {f"third_party/{library}" for library in libraries}.intersection(tracked_paths)
    message = _SUGGESTION.sub("", diagnosis.facts.get("message", ""))
    name = diagnosis.facts.get("name", "")
    return ErrorProfile(
        message=message,
        paths=frozenset(paths),
        lines=tuple(source_lines),
        terms=_extract_terms(message, name),
        libraries=frozenset(library.lower() for library in libraries),
        lacks_declaration=bool(name or _INCOMPLETE_TYPE.search(message)) and "header" not in diagnosis.facts,
    )


def is_compound_name(term: str) -> bool:
    """Return whether `term` has several words, as `nccl.h` and `getVersion` do, so that prose is unlikely to use it."""
    return _COMPOUND_NAME.search(term) is not None


def _extract_terms(message: str, missing_name: str) -> frozenset[str]:
    terms = set(_WARNING_OPTION.findall(message))
    if missing_name:
        terms.add(posixpath.basename(missing_name.rpartition("::")[2]).rstrip("_"))
    else:
        for index, text in enumerate(message.partition(" [-W")[0].split("'")):
            identifiers = filter(is_compound_name, _IDENTIFIER.findall(text))
            # Outside quotes, a mixed-case word such as CMake is prose.
            is_quoted = index % 2 == 1
            terms.update(name for name in identifiers if is_quoted or not name.isalnum())
    return frozenset(term for term in terms if len(term) > 3)


def _find_tracked_path(root: Path, log_path: str, tracked_paths: list[str]) -> str:
    """Return the one of `tracked_paths` that `log_path` names, or "". The log may come from another directory."""
    path = posixpath.normpath(log_path)
    if not path.startswith(f"{root}/") and get_file_owner(path).kind not in _CHECKOUT_OWNERS:
        return ""
    name = posixpath.basename(path)
    candidates = [tracked for tracked in tracked_paths if tracked.endswith(name)]
    relative_path = path.removeprefix(f"{root}/")
    if relative_path in candidates or relative_path != path:
        return relative_path if relative_path in candidates else ""
    suffixes = [tracked for tracked in candidates if "/" in tracked and path.endswith(f"/{tracked}")]
    if suffixes:
        return max(suffixes, key=len)
    completions = [tracked for tracked in candidates if tracked.endswith(f"/{path}")]
    return completions[0] if len(completions) == 1 else ""


def _is_quoted_differently(log_line: str, number: int, text: str) -> bool:
    """Return whether `log_line` is the compiler's quotation of line `number`, and differs from `text`."""
    quotation = _QUOTED_SOURCE.match(log_line)
    if not text or not quotation or int(quotation["line"]) != number:
        return False
    return "".join(quotation["text"].split()).strip(".") not in "".join(text.split())
