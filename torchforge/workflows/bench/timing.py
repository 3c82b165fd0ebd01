"""Time the two builds alternately. Each round starts a new worker process for each build."""

import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from subprocess import Popen
from typing import Any, NamedTuple

from torchforge.backends.build_python import get_child_python
from torchforge.common.directories import TARGET_SCRIPTS_DIRECTORY
from torchforge.common.errors import ForgeError
from torchforge.resolve.configuration import Configuration
from torchforge.runtime.files import read_bytes_or_empty
from torchforge.tools import process
from torchforge.workflows.bench.builds import BenchmarkBuild
from torchforge.workflows.bench.ratios import PairedTimings

_WORKER_SCRIPT = TARGET_SCRIPTS_DIRECTORY / "bench/timing_worker.py"
_MIN_TIMINGS_PER_CASE = 2
_MAX_TIMINGS_PER_CASE = 20
_SECONDS_PER_CASE = 1.0
_MAX_EVIDENCE_LINES = 8
# Indexes into `BenchmarkRunner.builds`.
_BEFORE = 0
_AFTER = 1


class TimingWorker(NamedTuple):
    """A running `timing_worker.py`."""

    build_name: str
    child: Popen[str]
    log_path: Path

    def send_request(self, method: str, **arguments: object) -> Any:
        """Call `method` in the worker and return its result. Raise ForgeError if the worker exits instead."""
        assert self.child.stdin
        assert self.child.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([method, arguments]), file=self.child.stdin, flush=True)
        response = self.child.stdout.readline()
        if response:
            return json.loads(response)
        status = self.child.wait()
        log_lines = read_bytes_or_empty(self.log_path).decode(errors="replace").splitlines()
        error = ForgeError(
            "benchmark-failed",
            f"The benchmarked code fails {self.build_name} the change, with exit status {status}.",
            evidence="\n".join(log_lines[-_MAX_EVIDENCE_LINES:]),
            fix="It must run in both builds. Try it with `forge run python ...` first.",
        )
        error.log = self.log_path
        raise error


class BenchmarkRunner(NamedTuple):
    configuration: Configuration
    builds: tuple[BenchmarkBuild, BenchmarkBuild]
    """The baseline, then the working tree."""
    cwd: Path
    work_directory: Path
    thread_count: int

    @contextmanager
    def start_worker(self, build: BenchmarkBuild) -> Iterator[TimingWorker]:
        """Start a worker that has imported the package from `build`."""
        log_path = self.work_directory / f"{build.name}.log"
        command = [get_child_python(build.environment, self.configuration.python.path), _WORKER_SCRIPT]
        # A fixed hash seed gives sets and dictionaries the same order in both workers.
        environment = {"PYTHONHASHSEED": "0", **build.environment}
        with process.open_coprocess(command, cwd=self.cwd, env=environment, log=log_path) as child:
            worker = TimingWorker(build.name, child, log_path)
            worker.send_request(
                "import_package",
                package_name=self.configuration.package,
                root=str(build.root),
                thread_count=self.thread_count,
            )
            yield worker

    def run_script_round(self, round_index: int, script_command: Sequence[str]) -> list[PairedTimings]:
        """Run `script_command`, a script's path and its arguments, once in each build as a single case."""
        seconds = {}
        for build_index in _get_build_order(round_index):
            with self.start_worker(self.builds[build_index]) as worker:
                seconds[build_index] = worker.send_request("time_script", argv=list(script_command))
        return [[(seconds[_BEFORE], seconds[_AFTER])]]

    def run_interleaved_round(
        self, round_index: int, cases: int, kind: str, **arguments: object
    ) -> list[PairedTimings]:
        """Time `cases` cases, which the request `kind` (`statement` or `operator`) prepares from `arguments`.

        Both workers stay alive and alternate every few milliseconds, so that they run under the same system load.
        """
        cores = sorted(os.sched_getaffinity(0))
        with ExitStack() as stack:
            workers = {}
            for build_index in _get_build_order(round_index):
                workers[build_index] = stack.enter_context(self.start_worker(self.builds[build_index]))
            for worker in workers.values():
                worker.send_request(kind, **arguments)
                if self.thread_count == 1:
                    # Cores differ in speed, by their type and by the load on their other hardware thread.
                    os.sched_setaffinity(worker.child.pid, [cores[round_index % len(cores)]])
            return [_time_case(workers, case_index, round_index) for case_index in range(cases)]


def _time_case(workers: dict[int, TimingWorker], case_index: int, round_index: int) -> PairedTimings:
    call_count = min(worker.send_request("calibrate_case", case_index=case_index) for worker in workers.values())
    timings: list[tuple[float, float]] = []
    deadline = time.monotonic() + _SECONDS_PER_CASE
    while len(timings) < _MAX_TIMINGS_PER_CASE:
        if len(timings) >= _MIN_TIMINGS_PER_CASE and time.monotonic() >= deadline:
            break
        seconds = {}
        for build_index in _get_build_order(round_index + len(timings)):
            worker = workers[build_index]
            seconds[build_index] = worker.send_request("time_case", case_index=case_index, call_count=call_count)
        timings.append((seconds[_BEFORE], seconds[_AFTER]))
    return timings


def _get_build_order(iteration: int) -> tuple[int, int]:
    """Alternate which build runs first, to cancel out a gradual change in the machine's speed."""
    if iteration % 2:
        return _AFTER, _BEFORE
    return _BEFORE, _AFTER
