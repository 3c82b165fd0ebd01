"""Execute the runs of a plan: the required ones on the terminal, then the others in parallel until the deadline."""

import re
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from subprocess import Popen
from typing import NamedTuple

from torchforge.backends.interface import Backend
from torchforge.common.files import read_text_if_readable
from torchforge.project.child_process import to_shell_status
from torchforge.workflows.testing.budget import can_run_in_parallel
from torchforge.workflows.testing.durations import DurationTable
from torchforge.workflows.testing.plan import TestPlan, TestRun
from torchforge.workflows.testing.pytest_process import EventKind, PytestProcess, RunLimits, RunResult

_EXIT_FIRST_OPTION = re.compile(r"-[qsvl]*x[qsvl]*|--exitfirst|--maxfail=1")
# Any other option may need the terminal, start workers, or write a file that parallel processes would share.
_PARALLEL_SAFE_OPTION = re.compile(r"-[qvlx]+|-r\w+|--(exitfirst|quiet|verbose|no-header|(tb|maxfail|durations)=\w+)")
_POLL_INTERVAL_SECONDS = 0.05
# The plugin cannot interrupt native code, so a process that outlives the deadline by this much is killed.
_KILL_DELAY_SECONDS = 15


class _BackgroundRun(NamedTuple):
    process: PytestProcess
    child: Popen[bytes]
    exit_stack: ExitStack


class RunScheduler:
    def __init__(
        self, backend: Backend, plan: TestPlan, pytest_arguments: Sequence[str], scratch_directory: Path
    ) -> None:
        self._backend = backend
        self._plan = plan
        self._pytest_arguments = pytest_arguments
        self._scratch_directory = scratch_directory
        self._durations = DurationTable(plan.root)
        self._deadline = time.time() + (plan.budget_seconds or 0)
        self._pending_runs = deque(plan.runs)
        self._background_runs: list[_BackgroundRun] = []
        self._results: list[RunResult] = []
        self._is_stopped = False

    def execute_runs(self) -> list[RunResult]:
        """Return the results. Stop at an interrupt, a usage error, or with `-x` at the first failure."""
        allows_background = all(map(_PARALLEL_SAFE_OPTION.fullmatch, self._pytest_arguments))
        try:
            while (self._pending_runs or self._background_runs) and not self._is_stopped:
                if not self._pending_runs or not self._can_start(self._pending_runs[0]):
                    self._poll_background_runs()
                    continue
                run = self._pending_runs.popleft()
                if run.estimated_seconds is None:
                    self._run_attached(run, RunLimits())
                elif not self._has_time_for(run):
                    continue
                elif allows_background:
                    self._start_in_background(run)
                else:
                    self._run_attached(run, self._get_limits(run, job_count=1))
        finally:
            for background_run in self._background_runs:
                background_run.exit_stack.close()
            self._durations.save()
        return self._results

    def _can_start(self, run: TestRun) -> bool:
        if not self._background_runs:
            return True
        runs = [run, *(background_run.process.run for background_run in self._background_runs)]
        return len(runs) <= self._plan.job_count and all(map(self._is_parallel, runs))

    def _has_time_for(self, run: TestRun) -> bool:
        remaining_seconds = self._deadline - time.time()
        is_first_run = not self._results and not self._background_runs
        return is_first_run or remaining_seconds > self._durations.get_startup_seconds(run.paths[0])

    def _is_parallel(self, run: TestRun) -> bool:
        is_budgeted = run.estimated_seconds is not None
        return is_budgeted and self._plan.job_count > 1 and can_run_in_parallel(self._plan.root, run)

    def _get_limits(self, run: TestRun, job_count: int) -> RunLimits:
        """Give `run` its share of the remaining time, so that a slow file leaves time for those after it."""
        runs = [run, *self._pending_runs]
        job_counts = [job_count if self._is_parallel(other) else 1 for other in runs]
        wall_seconds = sum(
            (other.estimated_seconds or 0) / count for other, count in zip(runs, job_counts, strict=True)
        )
        share = (self._deadline - time.time()) * (run.estimated_seconds or 0) / wall_seconds
        test_seconds = max(share - self._durations.get_startup_seconds(run.paths[0]), share / 2)
        return RunLimits(self._deadline, test_seconds, is_parallel=job_counts[0] > 1)

    def _run_attached(self, run: TestRun, limits: RunLimits) -> None:
        self._log_start(run)
        process = PytestProcess(self._plan, run, self._pytest_arguments, limits, self._scratch_directory)
        self._record_result(process.run_attached(self._backend))

    def _start_in_background(self, run: TestRun) -> None:
        self._log_start(run)
        limits = self._get_limits(run, self._plan.job_count)
        process = PytestProcess(self._plan, run, self._pytest_arguments, limits, self._scratch_directory)
        environment = self._backend.get_child_environment()
        exit_stack = ExitStack()
        child = exit_stack.enter_context(process.open_in_background(self._backend, environment, process.log_path))
        self._background_runs.append(_BackgroundRun(process, child, exit_stack))

    def _poll_background_runs(self) -> None:
        time.sleep(_POLL_INTERVAL_SECONDS)
        is_overdue = time.time() > self._deadline + _KILL_DELAY_SECONDS
        for background_run in list(self._background_runs):
            process, child, exit_stack = background_run
            return_code = child.poll()
            if return_code is None and not is_overdue:
                continue
            self._background_runs.remove(background_run)
            exit_stack.close()
            self._backend.reporter.log_info(read_text_if_readable(process.log_path).rstrip())
            result = process.read_result(to_shell_status(return_code or 0))
            if return_code is None:
                has_failure = any(map(result.list_events, (EventKind.FAILED, EventKind.IMPORT_ERROR)))
                result = result._replace(status=int(has_failure), was_killed=True)
            self._record_result(result)

    def _log_start(self, run: TestRun) -> None:
        run_count = len(self._plan.runs)
        if run_count > 1:
            number = run_count - len(self._pending_runs)
            self._backend.reporter.log_info(f"Run {number} of {run_count}: {' '.join(run.paths)}")

    def _record_result(self, result: RunResult) -> None:
        self._results.append(result)
        self._durations.record_result(result)
        stops_at_failure = any(map(_EXIT_FIRST_OPTION.fullmatch, self._pytest_arguments))
        self._is_stopped |= result.is_aborted or (stops_at_failure and result.is_failure)
