"""Runs ninja with a progress display, and records the steps that ran."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

from torchforge.backends.jobs import halve_local_jobs
from torchforge.backends.logged_step import parse_outage_warning, run_logged_step, strip_color_codes
from torchforge.common.errors import Finding, ForgeError
from torchforge.common.units import format_count
from torchforge.reporter import Activity, Reporter
from torchforge.reports.timings import TimedStep, mark_build_start, record_build
from torchforge.resolve.configuration import Configuration
from torchforge.runtime import run
from torchforge.runtime.incremental.cmake_cache import has_incremental_checks
from torchforge.runtime.incremental.graph import RECONFIGURE_MESSAGE
from torchforge.runtime.workspace import get_ninja_copy_path
from torchforge.tools.ninja import SCAN_DESCRIPTION, STATUS_LINE

# The description of a code generator's step lists every file that it writes.
_MAX_DESCRIPTION_LENGTH = 200


class _NinjaOutputHandler:
    """Routes each line of ninja's output to the progress display, the compiler output or the verbose log."""

    def __init__(self, activity: Activity, reporter: Reporter) -> None:
        self._activity = activity
        self._reporter = reporter
        self._step_description = ""
        # ninja prints the command line of a failed step after its `FAILED:` line.
        self._is_command_line_next = False
        self.has_run_steps = False

    def handle_line(self, line: str) -> None:
        plain_line = strip_color_codes(line)
        status_match = STATUS_LINE.match(plain_line)
        if status_match:
            self._update_progress(int(status_match[1]), int(status_match[2]), status_match[3])
        elif outage_warning := parse_outage_warning(plain_line):
            self._reporter.report_findings([outage_warning])
        elif (
            self._is_command_line_next
            or self._step_description.startswith(RECONFIGURE_MESSAGE)
            or plain_line.startswith("ninja: ")
        ):
            self._activity.log_verbose(line)
        else:
            self._activity.log_output(line)
        self._is_command_line_next = plain_line.startswith("FAILED: ")

    def _update_progress(self, finished_count: int, total_count: int, description: str) -> None:
        self._step_description = description
        if description != SCAN_DESCRIPTION:
            self.has_run_steps = True
            self._activity.update_progress(finished_count, total_count, description[:_MAX_DESCRIPTION_LENGTH])


def run_ninja(
    configuration: Configuration,
    build_dir: Path,
    targets: Sequence[str],
    job_count: int,
    reporter: Reporter,
    priority_targets: Sequence[str] = (),
    *,
    keep_going: bool = False,
) -> list[TimedStep]:
    """Build `priority_targets` and then `targets` in `build_dir`, and return the steps that ran.

    With `keep_going`, run every step that does not depend on a failed one before raising ForgeError.
    Retry with half of `job_count` whenever the kernel kills a compiler for lack of memory.
    """
    target_groups = [targets]
    if priority_targets and not keep_going:
        target_groups.insert(0, priority_targets)
    options = ["-k", "0"] if keep_going else []
    while True:
        try:
            return _build_target_groups(
                configuration, build_dir, target_groups, [*options, "-j", str(job_count)], reporter
            )
        except ForgeError as error:
            root_cause = error.findings[0]
            if job_count == 1 or root_cause.kind != "out-of-memory":
                raise
            configuration = halve_local_jobs(configuration)
            job_count //= 2
            cause = (
                "A compiler was killed, most likely for lack of memory. "
                f"Trying again with {format_count(job_count, 'job')}."
            )
            fix = f"To start with that job count next time, put `jobs = {job_count}` in forge.toml."
            reporter.report_findings([Finding("out-of-memory", "warning", cause, root_cause.evidence, fix)])


def _get_ninja_command(configuration: Configuration, build_dir: Path) -> list[str]:
    """Return the command that runs ninja. A CMake graph goes through `runtime.incremental`, as in `cmake --build`."""
    if not has_incremental_checks(str(build_dir)):
        return [configuration.ninja_program, "-C", str(build_dir)]
    wrapper = [sys.executable, "-E", "-S", run.__file__, "incremental.build"]
    return [*wrapper, str(build_dir), str(get_ninja_copy_path(configuration.root))]


def _build_target_groups(
    configuration: Configuration,
    build_dir: Path,
    target_groups: Sequence[Sequence[str]],
    options: Sequence[str],
    reporter: Reporter,
) -> list[TimedStep]:
    """Run ninja once for each of `target_groups`. The step timings are recorded even if the build fails."""
    steps: list[TimedStep] = []
    mark_build_start(build_dir)
    with reporter.start_activity("Building") as activity:
        output_handler = _NinjaOutputHandler(activity, reporter)
        environment = configuration.get_build_environment()
        command = [*_get_ninja_command(configuration, build_dir), *options, "--"]
        try:
            for targets in target_groups:
                run_logged_step(
                    "build",
                    [*command, *targets],
                    output_handler.handle_line,
                    cwd=configuration.root,
                    env=environment,
                    log_directory=configuration.records_directory,
                    source_build_dir=configuration.source_build_dir,
                )
        finally:
            if output_handler.has_run_steps:
                # A failure to record the timings, as on a full disk, must not mask the result of the build.
                with contextlib.suppress(OSError):
                    steps = record_build(build_dir)
    return steps
