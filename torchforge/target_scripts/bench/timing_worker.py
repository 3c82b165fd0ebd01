"""The worker process of `forge bench`, which times code in one of the two builds.

It reads one JSON request `[method, arguments]` per line, and writes one JSON response per line. The first request
imports the package, and the second specifies the code to time.
"""

from __future__ import annotations

import gc
import importlib
import json
import os
import runpy
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any

# A block of calls is short enough to fit between two context switches on a busy machine, and long enough for the clock.
_MIN_BLOCK_SECONDS = 0.001
_MIN_MEASUREMENT_SECONDS = 0.005


class TimingSession:
    def __init__(self) -> None:
        self._package: Any = None
        self._timers: list[timeit.Timer] = []
        """One timer for each benchmark case."""

    def import_package(self, package_name: str, root: str, thread_count: int) -> None:
        """Import `package_name`, and exit unless it comes from the build in `root`."""
        package = importlib.import_module(package_name)
        self._package = package
        if not str(package.__file__).startswith(root + os.sep):
            sys.exit(f"{package_name} was imported from {package.__file__}, and not from the build in {root}.")
        if hasattr(package, "set_num_threads"):
            package.set_num_threads(thread_count)
            package.manual_seed(0)

    def prepare_statement(self, statement: str, setup: str) -> None:
        """Run `setup`, and make `statement` the only case."""
        sys.path.append(os.getcwd())
        namespace = {self._package.__name__: self._package, "__name__": "__main__"}
        exec(compile(setup, "<setup>", "exec"), namespace)
        # timeit wraps the statement in a function, where `a += b` would otherwise make `a` a local variable.
        global_declaration = f"global {', '.join(name for name in namespace if name.isidentifier())}"
        self._timers = [timeit.Timer(statement, global_declaration, self._read_clock, namespace)]

    def prepare_operator(self, directory: str) -> None:
        """Create a case for each operator sample that was saved in `directory`."""
        calls = _import_operator_samples().load_timed_calls(directory)
        self._timers = [timeit.Timer(call, timer=self._read_clock) for call in calls]

    def process_samples(self, step: str, directory: str, **arguments: Any) -> object:
        """Save an operator's samples in `directory` (`choose`), or compare results with them (`check`)."""
        operator_samples = _import_operator_samples()
        steps = {"choose": operator_samples.select_samples, "check": operator_samples.compare_results}
        return steps[step](directory, **arguments)

    def time_script(self, argv: list[str]) -> float:
        """Run the script `argv[0]` as `__main__`, and return its duration in seconds."""
        sys.argv = argv
        sys.path[0] = os.path.dirname(os.path.abspath(argv[0]))
        start_time = self._read_clock()
        try:
            runpy.run_path(argv[0], run_name="__main__")
        except SystemExit as exit_request:
            if exit_request.code:
                raise
        return self._read_clock() - start_time

    def calibrate_case(self, case_index: int) -> int:
        """Warm up a case, and return the number of calls that one block needs."""
        timer = self._timers[case_index]
        timer.timeit(1)
        gc.collect()
        call_count = 1
        while min(timer.repeat(2, call_count)) < _MIN_BLOCK_SECONDS:
            call_count *= 2
        return call_count

    def time_case(self, case_index: int, call_count: int) -> float:
        """Return the seconds per call in the fastest block of `call_count` calls. System load only ever adds time."""
        block_seconds: list[float] = []
        while sum(block_seconds) < _MIN_MEASUREMENT_SECONDS:
            block_seconds.append(self._timers[case_index].timeit(call_count))
        return min(block_seconds) / call_count

    def _read_clock(self) -> float:
        """Wait for the GPUs in use, because kernel launches are asynchronous, and return the time in seconds."""
        cuda = getattr(self._package, "cuda", None)
        if cuda and cuda.is_initialized():
            for device in range(cuda.device_count()):
                if self._package._C._cuda_hasPrimaryContext(device):
                    cuda.synchronize(device)
        return time.perf_counter()


def _import_operator_samples() -> Any:
    """Import the sibling module on demand, because it imports torch."""
    return importlib.import_module("operator_samples")


def main() -> None:
    # The timed code may use the standard streams, so the protocol moves to duplicates of them.
    requests = os.fdopen(os.dup(0))
    responses = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    session = TimingSession()
    handlers: dict[str, Callable[..., object]] = {
        "import_package": session.import_package,
        "statement": session.prepare_statement,
        "operator": session.prepare_operator,
        "samples": session.process_samples,
        "time_script": session.time_script,
        "calibrate_case": session.calibrate_case,
        "time_case": session.time_case,
    }
    for line in requests:
        method, arguments = json.loads(line)
        responses.write(json.dumps(handlers[method](**arguments)) + "\n")


if __name__ == "__main__":
    main()
