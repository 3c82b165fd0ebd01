"""The command of one test process, and the events that forge's pytest plugin reports from it."""

import json
import os
import signal
import tempfile
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from enum import StrEnum
from pathlib import Path
from subprocess import Popen
from typing import NamedTuple

from torchforge.backends.build_python import get_child_python
from torchforge.backends.interface import Backend
from torchforge.common.directories import TARGET_SCRIPTS_DIRECTORY
from torchforge.common.files import read_text_if_readable
from torchforge.project.child_process import run_child
from torchforge.tools.process import open_background_process
from torchforge.workflows.testing.plan import TestPlan, TestRun
from torchforge.workflows.testing.pytest_checks import NO_TESTS_COLLECTED_STATUS

_PLUGIN_DIRECTORY = TARGET_SCRIPTS_DIRECTORY / "pytest_plugin"
# pytest's statuses for an interrupt and a usage error, and a shell's for SIGINT.
_ABORT_STATUSES = (2, 4, 130)
_EXIT_TIMEOUT_STATUS = 128 + signal.SIGALRM


class EventKind(StrEnum):
    COLLECTED = "collected"
    """`detail` is the ID of the source function."""
    STARTED = "started"
    FAILED = "failed"
    """`detail` is the reproduction command that PyTorch printed, if any."""
    COMPLETED = "completed"
    """`detail` is `passed`, `failed` or `skipped`."""
    INTERRUPTED = "interrupted"
    DEADLINE = "deadline"
    IMPORT_ERROR = "not-imported"
    FILE_SKIPPED = "skipped"
    EXITING = "exiting"
    """`detail` is pytest's exit status."""


class PluginEvent(NamedTuple):
    """One line of the report that `forge_pytest.py` writes."""

    kind: EventKind
    node_id: str
    detail: str
    seconds: float


class RunLimits(NamedTuple):
    deadline: float | None = None
    """The time since the epoch after which no test starts."""
    test_seconds: float | None = None
    """With `deadline`, the time after the collection after which no test starts."""
    test_timeout: float | None = None
    """The duration of a single test that ends the process."""
    is_parallel: bool = False
    excluded_node_ids: Collection[str] = ()


class RunResult(NamedTuple):
    run: TestRun
    status: int
    seconds: float
    events: list[PluginEvent]
    has_exit_timeout: bool = False
    was_killed: bool = False

    @property
    def is_failure(self) -> bool:
        return self.status not in (0, NO_TESTS_COLLECTED_STATUS)

    @property
    def is_past_deadline(self) -> bool:
        return self.was_killed or bool(self.list_events(EventKind.DEADLINE))

    @property
    def is_aborted(self) -> bool:
        return self.status in _ABORT_STATUSES

    def list_events(self, kind: EventKind) -> list[PluginEvent]:
        return [event for event in self.events if event.kind == kind]

    def group_by_function(self) -> dict[str, list[str]]:
        """Return the node IDs of the tests that were generated from each selected function."""
        node_ids_by_test: dict[str, list[str]] = {}
        for event in dict.fromkeys(self.list_events(EventKind.COLLECTED)):
            node_ids_by_test.setdefault(event.detail, []).append(event.node_id)
        return node_ids_by_test


class PytestProcess:
    """One execution of `run`. Its files are in a new subdirectory of `scratch_directory`."""

    def __init__(
        self, plan: TestPlan, run: TestRun, pytest_arguments: Sequence[str], limits: RunLimits, scratch_directory: Path
    ) -> None:
        self.run = run
        self._directory = Path(tempfile.mkdtemp(dir=scratch_directory))
        self.log_path = self._directory / "log"
        self._start_time = time.monotonic()
        settings = limits._asdict() | {"tests": run.tests, "excluded_node_ids": list(limits.excluded_node_ids)}
        (self._directory / "settings").write_text(json.dumps(settings), encoding="utf-8")
        self._arguments = [*self._create_arguments(plan), *pytest_arguments]

    def run_attached(self, backend: Backend) -> RunResult:
        command = ["python", *self._arguments]
        return self.read_result(run_child(backend, command, backend.root, module_directory=_PLUGIN_DIRECTORY))

    def open_in_background(
        self, backend: Backend, environment: Mapping[str, str], log_path: Path
    ) -> AbstractContextManager[Popen[bytes]]:
        search_path = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(_PLUGIN_DIRECTORY)]))
        command = [str(get_child_python(environment, backend.configuration.python.path)), *self._arguments]
        environment = {**environment, "PYTHONPATH": search_path}
        return open_background_process(command, cwd=backend.root, env=environment, log=log_path)

    def read_result(self, status: int) -> RunResult:
        """Return the result of the process, which has ended with the shell status `status`."""
        events = []
        # A crash may leave an incomplete last line.
        for line in read_text_if_readable(self._directory / "report").split("\n")[:-1]:
            kind, *fields = json.loads(line)
            events.append(PluginEvent(EventKind(kind), *fields))
        result = RunResult(self.run, status, time.monotonic() - self._start_time, events)
        exit_events = result.list_events(EventKind.EXITING)
        if exit_events and status == _EXIT_TIMEOUT_STATUS:
            return result._replace(status=int(exit_events[0].detail), has_exit_timeout=True)
        return result

    def _create_arguments(self, plan: TestPlan) -> list[str]:
        run = self.run
        keyword = run.keyword
        if run.runner_name and run.tests:
            # The runner does not load the plugin.
            function_names = " or ".join(dict.fromkeys(test.name.rpartition("::")[2] for test in run.tests))
            keyword = f"({function_names}) and ({keyword})" if keyword else function_names
        keyword_options = ["-k", keyword] if keyword else []
        if run.runner_name:
            return ["test/run_test.py", "--include", run.runner_name, "--verbose", *keyword_options]
        options = ["-p", "forge_pytest", "--continue-on-collection-errors"]
        options += [f"--forge-{name}={self._directory / name}" for name in ("report", "settings")]
        options += [f"--forge-only={substring}" for substring in run.name_filters]
        # A missing package skips a file only if forge selected it, and the user neither named nor edited it.
        optional_paths = [path for path in run.paths if plan.files.get(path) and path not in plan.edited_files]
        options += [f"--forge-optional={path}" for path in optional_paths]
        return ["-m", "pytest", *options, *run.paths, *keyword_options]
