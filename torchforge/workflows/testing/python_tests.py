"""Run a test plan in the target Python, and report how to reproduce each failure."""

import os
import re
import shlex
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path

from torchforge.backends.interface import Backend
from torchforge.common.errors import Finding
from torchforge.common.units import format_count
from torchforge.reporter import CommandOutput
from torchforge.workflows.testing.plan import TestPlan
from torchforge.workflows.testing.pytest_checks import NO_TESTS_COLLECTED_STATUS, check_conftest, check_runner_plugins
from torchforge.workflows.testing.pytest_process import EventKind, PluginEvent, RunResult
from torchforge.workflows.testing.scheduler import RunScheduler

_MAX_FAILURES_SHOWN = 5
_REPRODUCTION_COMMAND = re.compile(r"(?P<variables>(?:\w+=\S* +)*)(?P<command>python .*)")


def execute_plan(backend: Backend, plan: TestPlan, pytest_arguments: Sequence[str]) -> list[RunResult]:
    """Check that the target Python can run `plan`, and return the result of each run that was started."""
    check_conftest(backend)
    if any(run.runner_name for run in plan.runs):
        check_runner_plugins(backend)
    with tempfile.TemporaryDirectory(prefix="forge-tests-") as scratch_directory:
        return RunScheduler(backend, plan, pytest_arguments, Path(scratch_directory)).execute_runs()


def describe_results(
    plan: TestPlan, results: list[RunResult], cwd: Path, *, allows_no_tests: bool = False
) -> tuple[int, CommandOutput]:
    """Return the exit status of the first run that failed, and a report."""
    events = [event for result in results for event in (*result.events, *_get_crash_events(result))]
    output = _describe_events(events, plan.root, cwd)
    for result in results:
        if result.has_exit_timeout:
            cause = f"Python did not exit after the tests of {' '.join(result.run.paths)}, so it was terminated."
            fix = "A test probably left a thread or a child process running. The results are not affected."
            output.text.append(Finding("test-process-hung", "warning", cause, fix=fix))
    if plan.budget_seconds is not None:
        _describe_unfinished_tests(plan, results, output)
    failure_statuses = [result.status for result in results if result.is_failure]
    # Without a failure, the status is 0 unless no run collected a test.
    status = failure_statuses[0] if failure_statuses else min(result.status for result in results)
    if status == NO_TESTS_COLLECTED_STATUS and allows_no_tests:
        status = 0
    elif status == NO_TESTS_COLLECTED_STATUS:
        fix = "Check -k and the paths."
        if plan.test_ids:
            fix = "The selected functions may be generated only for hardware that this machine lacks."
        output.text.append(Finding("no-test-matches", "error", "No test ran.", fix=fix))
    if len(plan.runs) > 1:
        summary = "No run failed."
        if failure_statuses:
            summary = f"{len(failure_statuses)} of {len(results)} runs failed."
        output.text.append(summary)
    return status, output


def _get_crash_events(result: RunResult) -> list[PluginEvent]:
    """Return a failure for the test during which the process of `result` crashed, if there is one."""
    has_crashed = result.status > 128 and result.status != 128 + signal.SIGINT
    if has_crashed and result.events and result.events[-1].kind == EventKind.STARTED:
        return [result.events[-1]._replace(kind=EventKind.FAILED)]
    return []


def _describe_unfinished_tests(plan: TestPlan, results: list[RunResult], output: CommandOutput) -> None:
    """Add to `output` the planned functions that did not run completely."""
    unfinished_ids = []
    rows = []
    for run in plan.runs:
        result = next((result for result in results if result.run is run), None)
        test_ids = [test.test_id for test in run.tests]
        if result:
            completed_ids = {event.node_id for event in result.list_events(EventKind.COMPLETED)}
            node_ids_by_test = result.group_by_function()
            was_cut_short = not node_ids_by_test and result.is_past_deadline
            if not was_cut_short:
                test_ids = [test for test, node_ids in node_ids_by_test.items() if not completed_ids >= set(node_ids)]
        if test_ids:
            rows.append((run.paths[0], format_count(len(test_ids), "function")))
        elif not result or result.is_past_deadline:
            rows.append((run.paths[0], "some tests"))
        unfinished_ids += test_ids
    output.document["unfinished"] = unfinished_ids
    if rows:
        output.text += ["Not finished; `forge test FILE` runs a whole file, and --budget allows more time:", rows]


def _describe_events(events: list[PluginEvent], root: Path, cwd: Path) -> CommandOutput:
    forge_command = "forge"
    if os.path.realpath(cwd) != str(root):
        forge_command += f" -C {shlex.quote(str(root))}"
    output = CommandOutput()
    commands_by_test = {}
    for event in events:
        match event.kind:
            case EventKind.IMPORT_ERROR:
                cause = f"{event.node_id} could not be imported, so none of its tests ran."
                output.text.append(Finding("test-file-not-imported", "error", cause, event.detail))
            case EventKind.FILE_SKIPPED:
                cause = f"{event.node_id} did not run: {event.detail.rstrip('.')}."
                output.text.append(Finding("test-file-skipped", "warning", cause))
            case EventKind.FAILED:
                commands_by_test[event.node_id] = _create_reproduction_command(forge_command, event)
    output.document["failures"] = [{"test": test, "reproduce": command} for test, command in commands_by_test.items()]
    if commands_by_test:
        description = "a failed test"
        if len(commands_by_test) > _MAX_FAILURES_SHOWN:
            description = f"the first {_MAX_FAILURES_SHOWN} of {len(commands_by_test)} failures"
        rows = [(command,) for command in commands_by_test.values()]
        output.text += [f"To run {description} again with your edits:", rows[:_MAX_FAILURES_SHOWN]]
    return output


def _create_reproduction_command(forge_command: str, failure: PluginEvent) -> str:
    # PyTorch's own command works only at the root of the checkout, and without forge it may import another torch.
    match = _REPRODUCTION_COMMAND.fullmatch(failure.detail)
    if match:
        return f"{match['variables']}{forge_command} run {match['command']}"
    return f"{forge_command} test {shlex.quote(failure.node_id)}"
