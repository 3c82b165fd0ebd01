"""Plan the tests that cover a set of changed files."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
lazy from concurrent.futures import ThreadPoolExecutor

from torchforge.common.errors import Finding, ForgeError
from torchforge.workflows.testing.budget import DEFAULT_BUDGET_SECONDS, BudgetPlanner
from torchforge.workflows.testing.change_set import ChangeSet
from torchforge.workflows.testing.changes import FileChange, is_code, read_changes
from torchforge.workflows.testing.edited import EditedTestFinder
from torchforge.workflows.testing.expression import parse_expression
from torchforge.workflows.testing.function_ranking import FunctionRanker, get_test_name_substring
from torchforge.workflows.testing.history import CommitHistory, read_history
from torchforge.workflows.testing.operators import OperatorTests
from torchforge.workflows.testing.plan import TestPlan, format_name_list
from torchforge.workflows.testing.platforms import get_unavailable_platform
from torchforge.workflows.testing.ranking import MAX_OPERATORS_PER_FILE, FileRanker, RankedFile
from torchforge.workflows.testing.selection import FileSelector, can_filter_generation
from torchforge.workflows.testing.suite import SuiteIndex, is_test_file

DEFAULT_TOP_COUNT = 5
# The plan lists this many files after the top ones, without running them.
_EXTRA_LISTED_COUNT = 5
_CPP_TEST_PATH = re.compile(r"(^|/)test/.*\.(cpp|cu)$|_test\.(cpp|cu)$")
_AUXILIARY_DIRECTORIES = ("benchmarks/", "docs/", ".ci/", ".github/")
_SELECT_EXPLICITLY_FIX = "Select tests by path or with -k."


class SelectionLimits(NamedTuple):
    top_count: int = DEFAULT_TOP_COUNT
    budget_seconds: float | None = DEFAULT_BUDGET_SECONDS
    """None runs the selected files entirely."""
    job_count: int = 1


def plan_tests_for_changes(root: Path, change_set: ChangeSet, keyword: str | None, limits: SelectionLimits) -> TestPlan:
    """Plan the edited tests, then the tests of the files that are most likely to cover the other changes.

    For a changed kernel, only the tests of its operators run. `keyword` is a `-k` expression that applies to all runs.
    """
    if keyword:
        # Report a malformed expression before the slow indexing.
        parse_expression(keyword)
    suite = SuiteIndex(root)
    operator_tests = OperatorTests(suite)
    history = CommitHistory.from_commits([])
    # On first use, git reads the history while this thread indexes the test files.
    with ThreadPoolExecutor(1) as executor:
        has_sources = any(is_code(path) and not is_test_file(path) for path in change_set.paths)
        history_future = executor.submit(read_history, root) if has_sources else None
        test_paths = [path for path in change_set.paths if path in suite.files]
        if history_future:
            history = history_future.result()
    code_paths = [path for path in change_set.paths if is_code(path) and path not in suite.files]
    cpp_test_paths = [path for path in code_paths if _CPP_TEST_PATH.search(path)]
    source_paths = [path for path in code_paths if not _CPP_TEST_PATH.search(path)]
    # A benchmark or a CI script that accompanies a change says little about which tests cover that change.
    source_paths = [path for path in source_paths if not path.startswith(_AUXILIARY_DIRECTORIES)] or source_paths
    changes = read_changes(root, source_paths, change_set.base_revision, operator_tests)

    plan = TestPlan(
        root, findings=list(change_set.findings), budget_seconds=limits.budget_seconds, job_count=limits.job_count
    )
    if change_set.base_revision:
        EditedTestFinder(operator_tests, _get_edited_range(change_set, limits.top_count)).add_runs(plan, keyword)
        # The other tests of an edited file are likely to cover the change too.
        first_paths = [path for path in test_paths if changes or not plan.runs]
        plan.files = dict.fromkeys(first_paths, "you edited it") | plan.files
    else:
        first_paths = []
        plan.files = dict.fromkeys(test_paths, "you named it")
        _add_file_runs(plan, test_paths, keyword)
    plan.edited_files.update(plan.files)
    _add_ranked_tests(plan, changes, first_paths, history, operator_tests, keyword, limits.top_count)

    if cpp_test_paths:
        cause = f"C++ tests do not run with the Python ones: {format_name_list(cpp_test_paths)}."
        fix = f"Run: forge test --cpp {cpp_test_paths[0]}"
        plan.findings.append(Finding("change-not-tested", "warning", cause, fix=fix))
    if not plan.files:
        cause = f"No test is known to cover {format_name_list(change_set.paths)}."
        error = Finding("no-test-matches", "error", cause, fix=_SELECT_EXPLICITLY_FIX)
        raise ForgeError.from_findings([error, *plan.findings])
    return plan


def _get_edited_range(change_set: ChangeSet, max_file_count: int) -> ChangeSet:
    """Return the changes whose edited tests run first, which include the earlier commits of the branch.

    More than `max_file_count` test files in those indicate a bulk edit that is unrelated to the current change.
    """
    branch = change_set.branch
    if branch and sum(is_test_file(path) and path not in change_set.paths for path in branch.paths) <= max_file_count:
        return branch
    return change_set


def _add_ranked_tests(
    plan: TestPlan,
    changes: list[FileChange],
    first_paths: list[str],
    history: CommitHistory,
    operator_tests: OperatorTests,
    keyword: str | None,
    top_count: int,
) -> None:
    """Add runs for `first_paths` and for the likeliest files for `changes` to `plan`."""
    suite = operator_tests.suite
    selector = FileSelector(suite, operator_tests)
    ranker = FileRanker(suite, history, operator_tests)
    kernel_changes = [change for change in changes if _has_operator_tests(change, selector)]
    other_changes = [change for change in changes if change not in kernel_changes]
    operators = sorted({operator for change in kernel_changes for operator in change.operators})
    operator_files = {path for operator in operators for path in selector.find_core_files(operator)}
    listed_count = top_count + _EXTRA_LISTED_COUNT
    kernel_ranking = ranker.rank_tests(kernel_changes, len(operator_files), allowed_paths=operator_files)
    other_ranking = ranker.rank_tests(other_changes, listed_count)

    # Any test of these files may run. In the other files of the operators, only the tests of those operators do.
    whole_file_paths = [run.paths[0] for run in plan.runs if not run.tests]
    known_paths = [*first_paths, *whole_file_paths]
    ranked_paths = [file.path for file in other_ranking if file.path not in known_paths]
    ranked_paths = [path for path in ranked_paths if not get_unavailable_platform(path)]
    complete_paths = [*first_paths, *ranked_paths[:top_count]]
    operator_paths = [file.path for file in kernel_ranking if file.path not in (*complete_paths, *whole_file_paths)]

    # The ranking for all changes together determines the order of the files, and therefore of the runs.
    for file in (*ranker.rank_tests(changes, listed_count), *other_ranking, *kernel_ranking):
        plan.files.setdefault(file.path, "; ".join(file.reasons))
    paths = [
        path
        for path in plan.files
        if path in (*complete_paths, *operator_paths)
        and path not in whole_file_paths
        and not get_unavailable_platform(path)
    ]
    if plan.budget_seconds is None:
        _add_file_runs(plan, [path for path in paths if path in complete_paths], keyword)
        _add_operator_run(plan, [path for path in paths if path in operator_paths], operators, keyword)
    else:
        function_ranker = FunctionRanker(ranker.sample_changes(changes), operator_tests)
        BudgetPlanner(plan, suite, function_ranker, keyword).add_runs(paths, related_only_paths=operator_paths)

    running_paths = {path for run in plan.runs for path in run.paths}
    default_reason = f"not among the core tests of {format_name_list(operators)}"
    if other_changes:
        default_reason = "less likely; --top runs more"
    plan.excluded_files = {
        path: plan.excluded_files.get(path) or _get_platform_exclusion(path) or default_reason
        for path in plan.files
        if path not in running_paths
    }
    running_files = [file for file in other_ranking if file.path in running_paths]
    plan.findings += _check_coverage(ranker.sample_changes(other_changes), running_files)


def _has_operator_tests(change: FileChange, selector: FileSelector) -> bool:
    if len(change.operators) > MAX_OPERATORS_PER_FILE:
        return False
    return any(selector.find_core_files(operator) for operator in change.operators)


def _check_coverage(changes: Sequence[FileChange], running_files: list[RankedFile]) -> list[Finding]:
    """Warn about those of `changes` that none of `running_files` is related to."""
    covered_paths = {path for file in running_files for path in file.related_paths}
    uncovered_paths = [change.path for change in changes if change.path not in covered_paths]
    if not uncovered_paths:
        return []
    cause = f"No test that runs is known to cover {format_name_list(uncovered_paths)}."
    return [Finding("change-not-tested", "warning", cause, fix=_SELECT_EXPLICITLY_FIX)]


def _add_file_runs(plan: TestPlan, paths: Sequence[str], keyword: str | None) -> None:
    """Add one run for each of `paths` that this machine can run."""
    for path in paths:
        reason = _get_platform_exclusion(path)
        if reason:
            plan.excluded_files[path] = reason
        else:
            plan.add_run([path], keyword)


def _add_operator_run(plan: TestPlan, paths: list[str], operators: list[str], keyword: str | None) -> None:
    """Add a run of the tests in `paths` that are named after one of `operators`."""
    if not paths:
        return
    substrings = list(dict.fromkeys(map(get_test_name_substring, operators)))
    expression = " or ".join(substrings)
    if keyword:
        expression = f"({expression}) and ({keyword})"
    name_filters = substrings if all(map(can_filter_generation, substrings)) else []
    plan.add_run(paths, expression, name_filters)


def _get_platform_exclusion(path: str) -> str | None:
    """Return the reason why this machine cannot run the test file `path`, or None if it can."""
    platform = get_unavailable_platform(path)
    if platform:
        return f"for {platform}"
    return None
