"""Split the input into logs, and each log into steps, at the lines where build tools start, fail and finish.

The input can hold several logs: a forum thread or a terminal session has the output of more than one command.
"""

import re
from enum import Enum, auto
from typing import NamedTuple

_LOOKBEHIND_LENGTH = 100


class LogStep(NamedTuple):
    """A part of a log that describes at most one failure."""

    log_index: int = 0
    step_index: int = 0
    title: str = ""
    """ninja's line `FAILED: target`."""
    is_reported_failure: bool = False
    """Whether the step starts with a tool's report of a failure."""
    has_log_failed: bool = False
    has_run_ended: bool = False
    """Whether ninja or CMake has already exited with a failure in this log."""
    follows_success: bool = False
    """Whether this step starts a log, and the previous log ended successfully."""


class StepBoundary(NamedTuple):
    offset: int
    step: LogStep
    """The step that starts at `offset`."""


class _Event(Enum):
    FAILED_STEP = auto()
    TRACEBACK = auto()
    STEP_END = auto()
    FAILURE = auto()
    RUN_END = auto()
    RUN_START = auto()
    LOG_START = auto()
    SUCCESS = auto()


class _Marker(NamedTuple):
    event: _Event
    literal: str
    """Text that every match contains. Testing for it first is much faster than running `regex`."""
    regex: re.Pattern[str]


class _MarkerMatch(NamedTuple):
    offset: int
    event: _Event
    text: str


def _create_marker(event: _Event, literal: str, suffix_pattern: str = "") -> _Marker:
    return _Marker(event, literal, re.compile(re.escape(literal) + suffix_pattern))


_MARKERS = (
    _create_marker(_Event.FAILED_STEP, "FAILED: ", r"(?:\[code=\d+\] )?\S{0,300}"),
    _create_marker(_Event.FAILED_STEP, "CMake Error"),
    _create_marker(_Event.TRACEBACK, "Traceback (most recent"),
    _create_marker(_Event.STEP_END, "compilation terminated."),
    _create_marker(_Event.STEP_END, "detected in the compilation of"),
    _create_marker(_Event.STEP_END, "ld returned 1 exit status"),
    _create_marker(_Event.FAILURE, "] Error ", r"\d+\b(?! \(ignored)"),
    _create_marker(_Event.FAILURE, "failed with exit "),
    _create_marker(_Event.FAILURE, "Failed building "),
    _create_marker(_Event.FAILURE, "subprocess-exited-with-error"),
    _create_marker(_Event.RUN_END, "ninja: build stopped"),
    _create_marker(_Event.RUN_END, "Configuring incomplete"),
    _create_marker(_Event.RUN_START, "The CXX compiler identification"),
    _create_marker(_Event.RUN_START, "Building wheel torch"),
    _create_marker(_Event.LOG_START, "```"),
    _create_marker(_Event.LOG_START, ">>> import "),
    # Shell prompts: `(env) $ ` and `user@host:directory$ `.
    _Marker(_Event.LOG_START, "$ ", re.compile(r"\n {0,8}(?:\([\w.-]{1,40}\) )?\$ ")),
    _create_marker(_Event.LOG_START, "@", r"[\w.-]{1,60}(?::[~/][^\s$#]{0,200}| [^\]\n]{1,60}\])[$#] "),
    _create_marker(_Event.SUCCESS, "Successfully ", "(?:installed|built) "),
    _create_marker(_Event.SUCCESS, "Finished processing dependencies"),
    _create_marker(_Event.SUCCESS, "Build files have been written"),
)
# The markers of these events belong to the step that they end. The others belong to the step that they start.
_END_EVENTS = (_Event.STEP_END, _Event.FAILURE, _Event.RUN_END, _Event.SUCCESS)
_CHAINED_EXCEPTION = re.compile(r"(?:exception occurred|following exception):\s*$")


def split_into_steps(text: str, start: int, current_step: LogStep) -> list[StepBoundary]:
    """Return the steps of `text[start:]`. The first is `current_step`, which is in progress at `start`."""
    boundaries = [StepBoundary(0, current_step)]
    for match in _find_markers(text, start):
        if match.event is _Event.TRACEBACK and _is_chained_traceback(text, match.offset):
            continue
        next_step = _get_next_step(boundaries[-1].step, match)
        if next_step:
            boundaries.append(StepBoundary(match.offset, next_step))
    return boundaries


def _find_markers(text: str, start: int) -> list[_MarkerMatch]:
    """Return the markers whose step boundary is at or after `start`, sorted by its offset."""
    marker_matches = []
    for marker in _MARKERS:
        if marker.literal not in text:
            continue
        for match in marker.regex.finditer(text, max(0, start - _LOOKBEHIND_LENGTH)):
            offset = match.end() if marker.event in _END_EVENTS else match.start()
            if offset >= start:
                marker_matches.append(_MarkerMatch(offset, marker.event, match[0]))
    return sorted(marker_matches, key=lambda match: match.offset)


def _is_chained_traceback(text: str, offset: int) -> bool:
    return _CHAINED_EXCEPTION.search(text, max(0, offset - _LOOKBEHIND_LENGTH), offset) is not None


def _get_next_step(step: LogStep, marker: _MarkerMatch) -> LogStep | None:
    """Return the step that follows `step` at `marker`, or None if `step` continues."""
    same_log = LogStep(
        step.log_index, step.step_index + 1, has_log_failed=step.has_log_failed, has_run_ended=step.has_run_ended
    )
    new_log = LogStep(step.log_index + 1, step.step_index + 1)
    match marker.event:
        case _Event.FAILED_STEP:
            # A failure after the build tool has exited comes from another run.
            next_step = new_log if step.has_run_ended else same_log
            title = marker.text if marker.text.startswith("FAILED") else ""
            return next_step._replace(title=title, is_reported_failure=True, has_log_failed=True)
        case _Event.TRACEBACK if step.has_run_ended:
            return same_log._replace(is_reported_failure=True)
        case _Event.TRACEBACK:
            # The traceback is output of the target that ninja reported last.
            return same_log._replace(title=step.title, is_reported_failure=True)
        case _Event.STEP_END:
            return same_log
        case _Event.FAILURE:
            return same_log._replace(has_log_failed=True)
        case _Event.RUN_END:
            return same_log._replace(has_log_failed=True, has_run_ended=True)
        case _Event.LOG_START:
            return new_log
        case _Event.RUN_START if step.has_log_failed:
            return new_log
        case _Event.SUCCESS if not step.has_log_failed:
            return new_log._replace(follows_success=True)
    return None
