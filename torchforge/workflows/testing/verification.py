"""Run the edited tests on the branch and on its base, to show that they fail without the change and pass with it."""

import tempfile
from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path

from torchforge.backends.cmake_backend import CMakeBackend
from torchforge.common.errors import Finding, ForgeError
from torchforge.common.units import format_count
from torchforge.project.child_process import to_shell_status
from torchforge.reporter import CommandOutput
from torchforge.workflows.testing.change_set import ChangeSet
from torchforge.workflows.testing.changes import find_merge_base
from torchforge.workflows.testing.plan import TestPlan, TestRun
from torchforge.workflows.testing.pytest_process import EventKind, PytestProcess, RunLimits, RunResult
from torchforge.workflows.testing.python_tests import describe_results, execute_plan
from torchforge.workflows.testing.suite import is_test_code
from torchforge.workflows.worktrees.secondary_checkout import (
    SecondaryCheckout,
    create_matching_request,
    lock_work_directory,
)

# A test that hangs on the base counts as failed after this multiple of the longest test on the branch.
_TIMEOUT_FACTOR = 10
_MIN_TEST_TIMEOUT_SECONDS = 60
_FAILED = "failed"
_PASSED = "passed"


class Verdict(StrEnum):
    FIXED = "fixed"
    ALREADY_PASSING = "already passing"
    STILL_FAILING = "still failing"
    BROKEN = "broken"
    """It fails only on the branch."""
    SKIPPED = "skipped"
    SKIPPED_ON_BASE = "skipped on the base"
    NOT_RUN = "not run"
    """The run on the branch ended before it."""


type VariantOutcomes = dict[str, str]
"""The outcome of each test that was generated from one function, by node ID. It is empty if the test did not run."""


def verify_tests(
    backend: CMakeBackend, plan: TestPlan, change_set: ChangeSet, pytest_arguments: Sequence[str], cwd: Path
) -> tuple[int, CommandOutput]:
    """Run `plan` with the built `backend`, then on the base of `change_set`. Return the exit status and a report."""
    plan.runs = [single_run for run in plan.runs for single_run in _split_runner_run(run)]
    branch_results = execute_plan(backend, plan, pytest_arguments)
    branch_status, output = describe_results(plan, branch_results, cwd)
    if any(result.is_aborted for result in branch_results):
        return branch_status, output
    branch_outcomes = _merge_outcomes(branch_results)
    for run in plan.runs[len(branch_results) :]:
        branch_outcomes |= {test.test_id: {test.test_id: ""} for test in run.tests}

    base_commit = find_merge_base(plan.root, change_set.base_revision or "HEAD")
    base_results: list[RunResult] = []
    # If nothing ran on the branch, the base cannot change a verdict.
    if any({_PASSED, _FAILED} & set(variants.values()) for variants in branch_outcomes.values()):
        longest_seconds = max((event.seconds for result in branch_results for event in result.events), default=0)
        timeout = max(_MIN_TEST_TIMEOUT_SECONDS, _TIMEOUT_FACTOR * longest_seconds)
        # The C++ tests are part of the build, and may not compile without the change.
        test_paths = [path for path in change_set.paths if is_test_code(path) and not path.startswith("test/cpp/")]
        base_results, log_path = _run_on_base(backend, plan, base_commit, test_paths, timeout)
        output.text.append(f"The output on the base is in {log_path}")
    base_outcomes = _merge_outcomes(base_results)
    for event in (event for result in base_results for event in result.list_events(EventKind.IMPORT_ERROR)):
        cause = f"{event.node_id} cannot be imported on the base, so all its tests count as failing there."
        output.text.append(Finding("test-file-not-imported", "warning", cause, event.detail))

    verdicts = {
        test_id: _get_verdict(base_outcomes.get(test_id, {}), branch_outcomes.get(test_id, {}))
        for test_id in plan.test_ids
    }
    output.document |= {"base": base_commit, "verdicts": {test: verdict.value for test, verdict in verdicts.items()}}
    output.text += [f"Compared with {base_commit[:10]}:", [(verdict.value, test) for test, verdict in verdicts.items()]]
    finding = _check_verdicts(list(verdicts.values()), branch_status)
    fixed_count = list(verdicts.values()).count(Verdict.FIXED)
    output.text.append(finding or f"Verified: the change fixes {format_count(fixed_count, 'test')}, and none fails.")
    return int(finding is not None), output


def _split_runner_run(run: TestRun) -> list[TestRun]:
    """Return one run for each function if `run` uses `test/run_test.py`, which reports only an exit status."""
    if run.runner_name and run.tests:
        return [run._replace(tests=[test]) for test in run.tests]
    return [run]


def _run_on_base(
    primary_backend: CMakeBackend, plan: TestPlan, commit: str, test_paths: Sequence[str], test_timeout: float
) -> tuple[list[RunResult], Path]:
    """Build `commit` with the working tree's `test_paths`, and run `plan` there. Return the results and the log."""
    reporter = primary_backend.reporter
    with lock_work_directory(primary_backend, "test") as work_directory:
        reporter.log_info(f"Preparing the base, {commit[:10]}, with your tests.")
        checkout = SecondaryCheckout(primary_backend, work_directory / "base")
        checkout.check_out_with_files(commit, test_paths)
        try:
            backend = checkout.configure_build(create_matching_request(primary_backend, {}))
            environment = backend.build_without_installing()
        except ForgeError as error:
            cause = f"Commit {commit[:10]} cannot be built, so there is nothing to compare."
            finding = Finding("side-not-built", "error", cause, fix="Pass another commit to --since.")
            raise ForgeError.from_findings([*error.findings, finding], log=error.log) from error
        log_path = work_directory / "base.log"
        log_path.write_bytes(b"")
        results = []
        with tempfile.TemporaryDirectory(prefix="forge-tests-") as scratch_directory:
            for run in plan.runs:
                reporter.log_info(f"Running on the base: {' '.join(run.paths)}")
                started_ids: set[str] = set()
                # A crash or a timeout ends the process, and another one then runs the remaining tests.
                while True:
                    limits = RunLimits(test_timeout=test_timeout, excluded_node_ids=started_ids)
                    process = PytestProcess(plan, run, (), limits, Path(scratch_directory))
                    with process.open_in_background(backend, environment, log_path) as child:
                        result = process.read_result(to_shell_status(child.wait()))
                    results.append(result)
                    new_ids = {event.node_id for event in result.list_events(EventKind.STARTED)}
                    started_ids |= new_ids
                    has_remaining_tests = any(
                        event.node_id not in started_ids for event in result.list_events(EventKind.COLLECTED)
                    )
                    if not new_ids or not has_remaining_tests:
                        break
    return results, log_path


def _merge_outcomes(results: Sequence[RunResult]) -> dict[str, VariantOutcomes]:
    """Return the outcomes of `results` by the ID of the source function."""
    outcomes_by_test: dict[str, VariantOutcomes] = {}
    for result in results:
        if result.run.runner_name or result.list_events(EventKind.IMPORT_ERROR):
            outcome = _FAILED if result.is_failure else _PASSED
            outcomes_by_test |= {test.test_id: {test.test_id: outcome} for test in result.run.tests}
            continue
        # A test that started and did not complete has crashed the process.
        outcomes = {event.node_id: _FAILED for event in result.list_events(EventKind.STARTED)}
        outcomes |= {event.node_id: event.detail for event in result.list_events(EventKind.COMPLETED)}
        for test_id, node_ids in result.group_by_function().items():
            variants = outcomes_by_test.setdefault(test_id, {})
            variants |= {node_id: outcomes.get(node_id) or variants.get(node_id, "") for node_id in node_ids}
    return outcomes_by_test


def _get_verdict(base: Mapping[str, str], branch: Mapping[str, str]) -> Verdict:
    """Return the verdict on one function from the outcomes of its variants."""
    if _FAILED in branch.values():
        failed_ids = [node_id for node_id, outcome in branch.items() if outcome == _FAILED]
        is_regression = _FAILED not in base.values() and _PASSED in base.values()
        if is_regression or any(base.get(node_id) == _PASSED for node_id in failed_ids):
            return Verdict.BROKEN
        return Verdict.STILL_FAILING
    if "" in branch.values():
        return Verdict.NOT_RUN
    if _PASSED not in branch.values():
        return Verdict.SKIPPED
    # A variant that the branch skips is not fixed by it.
    if any(outcome == _FAILED and branch.get(node_id, _PASSED) == _PASSED for node_id, outcome in base.items()):
        return Verdict.FIXED
    return Verdict.ALREADY_PASSING if _PASSED in base.values() else Verdict.SKIPPED_ON_BASE


def _check_verdicts(verdicts: list[Verdict], branch_status: int) -> Finding | None:
    """Return the reason why `verdicts` do not verify the change, or None if they do."""
    failed_count = sum(verdict in (Verdict.STILL_FAILING, Verdict.BROKEN, Verdict.NOT_RUN) for verdict in verdicts)
    if failed_count:
        cause = f"With your change, {failed_count} of {format_count(len(verdicts), 'edited test')} did not pass."
        return Finding("change-not-verified", "error", cause, fix="Run `forge test --edited` until they pass.")
    if all(verdict == Verdict.SKIPPED for verdict in verdicts) and verdicts:
        cause = "None of the edited tests ran on this machine."
        return Finding("change-not-verified", "error", cause, fix="See why with: forge test --edited -- -rs")
    if branch_status:
        cause = f"With your change, pytest exited with status {branch_status}."
        return Finding("change-not-verified", "error", cause, fix="Run `forge test --edited` until it succeeds.")
    if Verdict.FIXED not in verdicts:
        cause = "No edited test fails on the base, so none shows that the change is needed."
        return Finding("change-not-verified", "error", cause, fix="Add a test that fails without your change.")
    return None
