"""Score later commits as fixes of an error. `benchmarks/build_fixes` measures the weights and the threshold."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from torchforge.diagnose.investigation import history
from torchforge.diagnose.investigation.error_profile import ErrorProfile, SourceLine, is_compound_name
from torchforge.diagnose.investigation.history import CONTEXT_LINE_COUNT, Commit, Patch

_MIN_SCORE = 5
_MAX_CANDIDATE_COUNT = 20
_MAX_TERM_COUNT = 4
# A term is rare if at most this many messages of build fixes, and this many files, contain it.
_MAX_MESSAGE_COUNT = 6
_MAX_FILE_COUNT = 10
_MAX_CHANGED_LINE_COUNT = 100
_MIN_QUOTATION_LENGTH = 20
_MAX_QUOTATION_LENGTH = 60

# These patterns are searched in lowercase text.
_BUILD_WORD = r"(?:builds?|building|compil(?:ation|ing|able|ers?)|link(?:er|ing)|gcc|clang|nvcc|libc\+\+)(?![a-z])"
_FIX_WORD = r"(?:fix|unbreak|unblock|work ?around|suppress|broke)"
_FIX_SUBJECT = re.compile(
    rf"{_FIX_WORD}.*\b{_BUILD_WORD}|\b{_BUILD_WORD}.*(?:{_FIX_WORD}|error|failure)|compile error|undefined (?:ref|sym)"
    r"|missing .*(?:include|header|typename|override)|include <|(?:^|\] )guard "
)
_OTHER_PLATFORM = re.compile(r"\b(?:windows|msvc|mac(?:os)?|mps|ios|android|rocm|hip|xpu|buck|bazel)\b")
_FIX_BODY_PATTERNS = tuple(
    re.compile(pattern)
    for pattern in (
        r": (?:fatal )?error: ",
        r"undefined (?:reference|symbol)",
        r"build(?:s|ing)? (?:error|fail|break|issue)",
        r"compil(?:e|er|ation) (?:error|fail|issue)",
        r"fail(?:s|ed|ing)? to (?:build|compile|link)",
        r"fix(?:es|ed)? (?:\S+ ){0,3}(?:builds?|compilation)\b",
        r"br(?:oke|eaks?|eaking) (?:\S+ ){0,3}(?:builds?|compilation)\b",
    )
)
_FIX_BODY_WORDS = ("error: ", "undefined ", "build", "compil")
_REVERTED_COMMIT = re.compile(r"This reverts commit (\w{40,64})")
_CONDITIONAL = re.compile(r"\s*#\s*(if|el|endif)")
_INCLUDE = re.compile(r"#\s*include\b")
_STANDARD_INCLUDE = re.compile(r"#\s*include <[a-z_]+>")
_VERSION_CHECK = re.compile(r"#\s*(?:el)?if.*VERSION\w*\)? *[<>]")
_QUOTES_AND_SPACES = re.compile(r"[\s'\"`\u2018\u2019]+")


class Signal(Enum):
    """A relation between a commit and an error, with its weight and its description."""

    FIX_SUBJECT = 2, "its subject describes a build fix"
    FIX_BODY = 1, "its message mentions a build failure"
    QUOTES_ERROR = 4, "its message quotes the error"
    NAMES_TERM = 2, "its message names a rare term of the error"
    NAMES_LIBRARY = 1, "its subject names the failing library"
    CHANGES_TERM = 2, "its diff contains a term of the error"
    REWRITES_LINE = 3, "it rewrites the failing line"
    GUARDS_LINE = 3, "it changes the `#if` around the failing line"
    ADDS_STANDARD_INCLUDE = 3, "it adds a standard header to the failing file"
    ADDS_VERSION_CHECK = 3, "it adds a version check to the failing file"
    ADDS_INCLUDE = 2, "it adds an `#include` to the failing file"
    CHANGES_NEARBY_LINE = 2, "it changes code next to the failing line"
    CHANGES_FILE = 1, "it changes a file that the error names"

    def __init__(self, weight: int, description: str) -> None:
        self.weight = weight
        self.description = description


class ProbableFix(NamedTuple):
    commit: Commit
    signals: list[Signal]
    updates_submodule: bool = False

    @property
    def score(self) -> int:
        return sum(signal.weight for signal in self.signals)


def select_build_fixes(commits: Sequence[Commit]) -> list[Commit]:
    """Return those of `commits` whose message mentions a build failure, and that no later one reverts."""
    reverts = (commit for commit in commits if commit.subject.startswith("Revert"))
    reverted_hashes = {commit_hash for commit in reverts for commit_hash in _REVERTED_COMMIT.findall(commit.body)}
    return [commit for commit in commits if commit.hash not in reverted_hashes and _classify_message(commit)]


def rank_fixes(root: Path, base: str, error: ErrorProfile, build_fixes: Sequence[Commit]) -> list[ProbableFix]:
    """Return the `build_fixes` with strong evidence of fixing `error` in `base`: the best first, then the oldest."""
    changed_paths = history.find_changed_paths(root, build_fixes, error.paths)
    rare_mentions = _find_rare_mentions(root, base, error, build_fixes)
    candidates = []
    for commit in build_fixes:
        paths = changed_paths.get(commit.hash, set())
        # A plain word, such as `erase`, is evidence only in a commit that changes the failing file.
        terms = [term for term, hashes in rare_mentions.items() if commit.hash in hashes]
        names_term = any(paths or is_compound_name(term) for term in terms)
        signals = list(_find_message_signals(commit, error, names_term))
        if paths or signals:
            candidates.append(ProbableFix(commit, [_classify_message(commit) or Signal.FIX_BODY, *signals]))
    candidates.sort(key=lambda candidate: -candidate.score)

    fixes = []
    for commit, message_signals, _ in candidates[:_MAX_CANDIDATE_COUNT]:
        patch = history.read_commit_patch(root, commit)
        diff_signals = _find_diff_signals(root, commit, patch, error, changed_paths.get(commit.hash, set()))
        # The signals of one diff are not independent, so only the strongest counts.
        signals = message_signals + sorted(diff_signals, key=lambda signal: -signal.weight)[:1]
        updates_submodule = any(line.startswith("+Subproject commit ") for lines in patch.values() for line in lines)
        fix = ProbableFix(commit, signals, updates_submodule)
        if fix.score >= _MIN_SCORE and not _is_applied(root, base, patch):
            fixes.append(fix)
    return sorted(fixes, key=lambda fix: (-fix.score, build_fixes.index(fix.commit)))


def contains_term(text: str, term: str) -> bool:
    """Return whether `text` has `term` as a whole word, or after the `-W` of a warning option."""
    return term in text and re.search(rf"(?:(?<!\w)|(?<=-W)){re.escape(term)}(?![A-Za-z\d]|_\w)", text) is not None


def _classify_message(commit: Commit) -> Signal | None:
    subject = commit.subject.lower()
    if _FIX_SUBJECT.search(subject):
        return Signal.FIX_BODY if _OTHER_PLATFORM.search(subject) else Signal.FIX_SUBJECT
    body = commit.body.lower()
    if any(word in body for word in _FIX_BODY_WORDS) and any(pattern.search(body) for pattern in _FIX_BODY_PATTERNS):
        return Signal.FIX_BODY
    return None


def _find_rare_mentions(root: Path, base: str, error: ErrorProfile, commits: Sequence[Commit]) -> dict[str, set[str]]:
    """Return the hashes of the `commits` whose message has a term of `error`, for each term that is rare."""
    hashes_by_term = {}
    for term in sorted(error.terms, key=lambda term: (-len(term), term))[:_MAX_TERM_COUNT]:
        hashes = {commit.hash for commit in commits if contains_term(f"{commit.subject}\n{commit.body}", term)}
        if 0 < len(hashes) <= _MAX_MESSAGE_COUNT and history.count_files_with_word(root, base, term) <= _MAX_FILE_COUNT:
            hashes_by_term[term] = hashes
    return hashes_by_term


def _find_message_signals(commit: Commit, error: ErrorProfile, names_term: bool) -> Iterator[Signal]:
    message = f"{commit.subject}\n{commit.body}"
    names_file = any(contains_term(message, posixpath.basename(line.path)) for line in error.lines)
    quotation = _QUOTES_AND_SPACES.sub("", error.message)[:_MAX_QUOTATION_LENGTH]
    is_specific = len(quotation) >= _MIN_QUOTATION_LENGTH and (names_term or names_file)
    if is_specific and quotation in _QUOTES_AND_SPACES.sub("", message):
        yield Signal.QUOTES_ERROR
    elif names_term:
        yield Signal.NAMES_TERM
    if any(contains_term(commit.subject.lower(), library) for library in error.libraries):
        yield Signal.NAMES_LIBRARY


def _find_diff_signals(
    root: Path, commit: Commit, patch: Patch, error: ErrorProfile, changed_paths: set[str]
) -> Iterator[Signal]:
    """Yield the relations of `patch`, the diff of `commit`, to `error`. It changes `changed_paths` of the error."""
    if changed_paths:
        yield Signal.CHANGES_FILE
    diff_lines = [line for lines in patch.values() for line in lines]
    # A refactoring changes the failing line by coincidence.
    if sum(line[0] != " " for line in diff_lines) > _MAX_CHANGED_LINE_COUNT:
        return
    if not error.lines:
        if any(contains_term("\n".join(diff_lines), term) for term in error.terms):
            yield Signal.CHANGES_TERM
        return
    failing_paths = changed_paths.intersection(line.path for line in error.lines)
    whole_files = history.read_commit_patch(root, commit, failing_paths) if failing_paths else {}
    for line in error.lines:
        yield from _find_line_signals(whole_files.get(line.path, []), line)
    added_text = "\n".join(line[1:] for path in changed_paths for line in patch.get(path, []) if line[0] == "+")
    if error.lacks_standard_declaration and _STANDARD_INCLUDE.search(added_text):
        yield Signal.ADDS_STANDARD_INCLUDE
    if error.lacks_declaration and _VERSION_CHECK.search(added_text):
        yield Signal.ADDS_VERSION_CHECK
    if error.lacks_declaration and _INCLUDE.search(added_text):
        yield Signal.ADDS_INCLUDE


def _find_line_signals(diff_lines: list[str], line: SourceLine) -> Iterator[Signal]:
    """Yield what the whole-file diff `diff_lines` does to `line`, which earlier commits may have moved."""
    old_indexes = [index for index, diff_line in enumerate(diff_lines) if diff_line[0] != "+"]
    numbers = [number for number, index in enumerate(old_indexes, 1) if diff_lines[index][1:].strip() == line.text]
    if not numbers:
        return
    index = old_indexes[min(numbers, key=lambda number: abs(number - line.number)) - 1]
    if diff_lines[index][0] == "-":
        yield Signal.REWRITES_LINE
    if _is_in_added_conditional(diff_lines[:index]):
        yield Signal.GUARDS_LINE
    nearby_lines = diff_lines[max(0, index - CONTEXT_LINE_COUNT) : index + CONTEXT_LINE_COUNT + 1]
    if any(diff_line[0] != " " for diff_line in nearby_lines):
        yield Signal.CHANGES_NEARBY_LINE


def _is_in_added_conditional(preceding_lines: list[str]) -> bool:
    """Return whether the diff adds a preprocessor conditional that is still open after `preceding_lines`."""
    is_added_by_depth: list[bool] = []
    for diff_line in preceding_lines:
        directive = _CONDITIONAL.match(diff_line, 1)
        if not directive or diff_line[0] == "-":
            continue
        is_added = diff_line[0] == "+"
        if directive[1] != "if" and is_added_by_depth:
            is_added |= is_added_by_depth.pop()
        if directive[1] != "endif":
            is_added_by_depth.append(is_added)
    return any(is_added_by_depth)


def _is_applied(root: Path, base: str, patch: Patch) -> bool:
    """Return whether `base` has the lines that `patch` adds and none that it removes, as after a cherry-pick."""
    for path, diff_lines in patch.items():
        file_lines = set(history.read_file_lines(root, base, path))
        added_lines = {line[1:] for line in diff_lines if line[0] == "+"}
        removed_lines = {line[1:] for line in diff_lines if line[0] == "-"} - added_lines
        if not added_lines <= file_lines or removed_lines & file_lines:
            return False
    return bool(patch)
