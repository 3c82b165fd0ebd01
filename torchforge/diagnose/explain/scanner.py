"""Search a stream of text for the rules' signatures, in bounded memory and linear time."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from torchforge.diagnose.explain.excerpts import Excerpt, extract_excerpt
from torchforge.diagnose.explain.lines import (
    find_logical_line,
    is_in_feature_test,
    is_in_nonfatal_message,
    is_quoted_source,
)
from torchforge.diagnose.explain.log_steps import LogStep, split_into_steps
from torchforge.diagnose.explain.patterns import Pattern, WordIndex, normalize_text
from torchforge.diagnose.explain.rules import Level, Rule, Signature

NEAR_DISTANCE = 2500
"""The number of characters on each side of a match that `near` and `not_near` search."""

# A window has this many extra characters on each side, for matches and context that cross its boundary.
_WINDOW_OVERLAP = 8192
_MIN_WINDOW_SIZE = 4 * _WINDOW_OVERLAP
_MAX_MATCHES_PER_SIGNATURE = 16
# Checking a match's conditions costs far more than finding it, so each signature has a budget of rejected matches.
_INITIAL_REJECTION_BUDGET = 500
_MIN_REJECTION_BUDGET_PER_WINDOW = 8


@dataclass(frozen=True)
class SignatureMatch:
    rule: Rule
    signature: Signature
    position: int
    """The offset in the whole cleaned input."""
    step: LogStep
    excerpt: Excerpt
    is_recovered: bool = False
    """Whether the log that contains the match ended successfully."""

    @property
    def level(self) -> Level:
        return self.signature.level


class _Window:
    """A part of the input. Only matches that start in `text[start:end]` belong to it; the rest is overlap."""

    def __init__(self, text: str, start: int, end: int, previous: _Window | None) -> None:
        self.text = text
        self.start = start
        self.end = end
        self.normalized_text = normalize_text(text)
        self.word_index = WordIndex(self.normalized_text)
        self.input_offset: int = 0
        first_step = LogStep()
        if previous:
            self.input_offset = previous.input_offset + previous.end - start
            first_step = previous.get_step(previous.end - 1)
        boundaries = split_into_steps(text, start, first_step)
        self.steps: list[LogStep] = [boundary.step for boundary in boundaries]
        self._step_offsets = [boundary.offset for boundary in boundaries] + [len(text)]

    def get_step(self, position: int) -> LogStep:
        return self.steps[self._get_step_index(position)]

    def get_step_span(self, position: int) -> tuple[int, int]:
        """Return the start and end offsets of the step at `position`."""
        index = self._get_step_index(position)
        return self._step_offsets[index], self._step_offsets[index + 1]

    def get_nearby_text(self, position: int) -> str:
        """Return the step's normalized text near `position`, and its title, which a long command can put far away."""
        start, end = self.get_step_span(position)
        nearby_text = self.normalized_text[max(start, position - NEAR_DISTANCE) : min(end, position + NEAR_DISTANCE)]
        return f"{normalize_text(self.get_step(position).title)}\n{nearby_text}"

    def has_match(self, pattern: Pattern) -> bool:
        return pattern.can_match(self.word_index) and pattern.regex.search(self.normalized_text) is not None

    def _get_step_index(self, position: int) -> int:
        return bisect_right(self._step_offsets, position, hi=len(self.steps)) - 1


class _SignatureSearch:
    """The state of the search for one signature across windows."""

    def __init__(self, rule: Rule, signature: Signature) -> None:
        self.rule = rule
        self.signature = signature
        self.matches: list[SignatureMatch] = []
        self._rejection_budget = _INITIAL_REJECTION_BUDGET

    def scan_window(self, window: _Window) -> None:
        """Append the first accepted match of each step in `window` to `matches`."""
        pattern = self.signature.pattern
        if len(self.matches) >= _MAX_MATCHES_PER_SIGNATURE or not pattern.can_match(window.word_index):
            return
        self._rejection_budget = max(self._rejection_budget, _MIN_REJECTION_BUDGET_PER_WINDOW)
        position = window.start
        while self._rejection_budget and len(self.matches) < _MAX_MATCHES_PER_SIGNATURE:
            if self.matches and self.matches[-1].step == window.get_step(position):
                # This step already has a match, so continue at its end.
                _, position = window.get_step_span(position)
            match = pattern.regex.search(window.normalized_text, position)
            if match is None or match.start() >= window.end:
                return
            position = match.start()
            if self._accepts_match(window, position):
                step = window.get_step(position)
                excerpt = extract_excerpt(window.text, position, match.end(), step.title)
                input_position = window.input_offset + position
                self.matches.append(SignatureMatch(self.rule, self.signature, input_position, step, excerpt))
            else:
                self._rejection_budget -= 1
                position += 1

    def _accepts_match(self, window: _Window, position: int) -> bool:
        signature = self.signature
        if signature.near or signature.not_near:
            nearby_text = window.get_nearby_text(position)
            if not _satisfies_patterns(nearby_text, signature.near, signature.not_near):
                return False
        line_start, line_end = find_logical_line(window.text, position)
        line = window.normalized_text[line_start:line_end].strip()
        if not _satisfies_patterns(line, signature.line, signature.not_line):
            return False
        if is_quoted_source(window.text, position):
            return False
        if not signature.in_warnings and is_in_nonfatal_message(window.text, line_start, position):
            return False
        return signature.severity == "note" or not is_in_feature_test(window.text, position)


def find_matches(blocks: Iterable[str], rules: Iterable[Rule]) -> list[SignatureMatch]:
    """Return the first match of each signature in each step of the text `blocks`, sorted by position."""
    searches = [_SignatureSearch(rule, signature) for rule in rules for signature in rule.signatures]
    unmatched_patterns = {pattern for search in searches for pattern in search.signature.anywhere}
    recovered_logs: set[int] = set()
    for window in _iterate_windows(blocks):
        unmatched_patterns = {pattern for pattern in unmatched_patterns if not window.has_match(pattern)}
        for search in searches:
            search.scan_window(window)
        successful_logs = {step.log_index - 1 for step in window.steps if step.follows_success}
        if successful_logs:
            # Storing only the logs that have matches keeps memory bounded.
            logs_with_matches = {match.step.log_index for search in searches for match in search.matches}
            recovered_logs |= successful_logs & logs_with_matches

    matches: list[SignatureMatch] = []
    for search in searches:
        anywhere_patterns = search.signature.anywhere
        if anywhere_patterns and unmatched_patterns.issuperset(anywhere_patterns):
            continue
        matches += (replace(match, is_recovered=match.step.log_index in recovered_logs) for match in search.matches)
    return sorted(matches, key=lambda match: match.position)


def _iterate_windows(blocks: Iterable[str]) -> Iterator[_Window]:
    text = ""
    start = 0
    window = None
    for block in blocks:
        if len(text) > _MIN_WINDOW_SIZE:
            window = _Window(text, start, len(text) - _WINDOW_OVERLAP, window)
            yield window
            # Keep the unsearched end, and the overlap before it.
            text = text[-2 * _WINDOW_OVERLAP :]
            start = _WINDOW_OVERLAP
        text += block
    yield _Window(text + "\n", start, len(text), window)


def _satisfies_patterns(normalized_text: str, required: Pattern | None, forbidden: Pattern | None) -> bool:
    if required and not required.regex.search(normalized_text):
        return False
    return not (forbidden and forbidden.regex.search(normalized_text))
