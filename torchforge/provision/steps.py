"""Runs an installer or git as a reported activity, and keeps the end of its output for an error message."""

import os
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torchforge.common.errors import ForgeError
from torchforge.common.redaction import redact_secrets
from torchforge.reporter import Reporter
from torchforge.tools import process

_TAIL_LINE_COUNT = 8


class StepOutcome(NamedTuple):
    exit_status: int
    output_tail: str
    """The last lines of the output, with secrets redacted."""


def run_reported_command(
    title: str,
    command: list[str],
    directory: Path,
    reporter: Reporter,
    *,
    is_important: Callable[[str], bool] | None = None,
) -> StepOutcome:
    """Run `command` in `directory` as the activity `title`.

    Its output is shown only with `-v`, except for the lines that `is_important` accepts.
    """
    tail: deque[str] = deque(maxlen=_TAIL_LINE_COUNT)
    with reporter.start_activity(title) as activity:

        def record_line(line: str) -> None:
            redacted_line = redact_secrets(line)
            tail.append(redacted_line)
            if is_important and is_important(line):
                activity.log_output(redacted_line)
            else:
                activity.log_verbose(redacted_line)

        exit_status = process.run_streamed(command, record_line, cwd=directory, env=os.environ)
    return StepOutcome(exit_status, "\n".join(tail))


def run_setup_step(title: str, command: list[str], directory: Path, reporter: Reporter) -> None:
    """Run one `command` of `forge setup` in `directory`. Raise ForgeError if it fails."""
    outcome = run_reported_command(title, command, directory, reporter)
    if outcome.exit_status:
        raise ForgeError(
            "setup-step-failed",
            f"{title} failed with exit status {outcome.exit_status}.",
            evidence=outcome.output_tail,
            fix="Fix that error, and run `forge setup` again.",
        )
