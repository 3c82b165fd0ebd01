"""Shows the progress of a step: plain lines in a log, or a bar with a time estimate on a terminal."""

import threading
import time
from typing import TextIO

lazy from rich import progress
lazy from rich.console import Console
lazy from rich.progress import Progress
lazy from rich.table import Column
lazy from rich.text import Text

from torchforge.backends.logged_step import strip_color_codes
from torchforge.common.redaction import redact_secrets
from torchforge.common.units import format_duration

# A step that finishes within this delay does not import rich.
_BAR_DELAY_SECONDS = 0.5
# Compile times differ a hundredfold, so a short window would make the estimate fluctuate.
_ESTIMATE_WINDOW_SECONDS = 1800


class LineProgress:
    def __init__(self, title: str, stream: TextIO, verbose: bool, quiet: bool) -> None:
        self._stream = stream
        self._verbose = verbose
        self._quiet = quiet
        self._title = title

    def update_progress(self, done: int, total: int, step: str) -> None:
        self._title = ""
        self.log_output(f"[{done}/{total}] {step}")

    def log_output(self, line: str) -> None:
        if not self._quiet:
            print(redact_secrets(strip_color_codes(line)), file=self._stream)

    def log_verbose(self, line: str) -> None:
        if self._title and line.startswith("-- "):
            self.log_output(f"{self._title}...")
            self._title = ""
        if self._verbose:
            self.log_output(line)

    def close(self) -> None:
        self._stream.flush()


class _RemainingTime:
    """A countdown that rich formats on every refresh. It is empty once the deadline has passed."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline

    def __str__(self) -> str:
        seconds = self._deadline - time.monotonic()
        if seconds <= 0:
            return ""
        return f"about {format_duration(seconds)} left"


class BarProgress:
    def __init__(self, title: str, stream: TextIO, verbose: bool, quiet: bool) -> None:
        self._title = title
        self._stream = stream
        self._verbose = verbose and not quiet
        self._position: tuple[int, int | None, str] = (0, None, "")
        self._progress: Progress | None = None
        self._lock = threading.Lock()
        self._timer = threading.Timer(_BAR_DELAY_SECONDS, self._start_bar)
        self._timer.daemon = True
        self._timer.start()

    def update_progress(self, done: int, total: int, step: str) -> None:
        if step.startswith("Building"):
            step = step.rpartition("/")[2]
        with self._lock:
            self._position = (done, total, step)
            self._refresh_bar()

    def log_output(self, line: str) -> None:
        line = redact_secrets(line)
        with self._lock:
            if self._progress is None:
                print(line, file=self._stream)
            else:
                self._progress.console.print(Text.from_ansi(line), soft_wrap=True)

    def log_verbose(self, line: str) -> None:
        if self._verbose:
            self.log_output(line)

    def close(self) -> None:
        self._timer.cancel()
        self._timer.join()
        if self._progress:
            self._progress.stop()

    def _start_bar(self) -> None:
        with self._lock:
            self._progress = progress.Progress(
                progress.TextColumn("{task.description}"),
                progress.BarColumn(bar_width=24),
                progress.TextColumn("{task.fields[count]}"),
                progress.TimeElapsedColumn(),
                progress.TextColumn("{task.fields[left]}"),
                progress.TextColumn(
                    "{task.fields[step]}", markup=False, table_column=Column(ratio=1, no_wrap=True, overflow="ellipsis")
                ),
                console=Console(file=self._stream),
                speed_estimate_period=_ESTIMATE_WINDOW_SECONDS,
                refresh_per_second=4,
                expand=True,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._progress.add_task(self._title, total=None, count="", left="", step="")
            self._refresh_bar()
            self._progress.start()

    def _refresh_bar(self) -> None:
        done, total, step = self._position
        if self._progress and total:
            task = self._progress.tasks[0]
            self._progress.update(task.id, completed=done, total=total, count=f"{done}/{total}", step=step)
            if (seconds := task.time_remaining) is not None:
                self._progress.update(task.id, left=_RemainingTime(time.monotonic() + seconds))
