"""Fit the likeliest test functions of the ranked files into a time budget."""

from collections.abc import Collection, Sequence
from pathlib import Path

from torchforge.workflows.testing.durations import DurationTable
from torchforge.workflows.testing.function_ranking import FunctionRanker, RankedFunction
from torchforge.workflows.testing.outline import Outline
from torchforge.workflows.testing.plan import SelectedTest, TestPlan, TestRun, read_runner_table
from torchforge.workflows.testing.suite import SuiteIndex

DEFAULT_BUDGET_SECONDS = 120
MAX_DEFAULT_JOB_COUNT = 4
_OVER_BUDGET_REASON = "over the time budget; --budget runs more"
_SERIAL_TABLES = ("RUN_PARALLEL_BLOCKLIST", "CI_SERIAL_LIST")
# A process is started only if it can spend this long on tests.
_MIN_TEST_SECONDS = 3


def can_run_in_parallel(root: Path, run: TestRun) -> bool:
    """Return whether `run` may run beside other processes, by the rules of PyTorch's own runner."""
    name = run.paths[0].removeprefix("test/").removesuffix(".py")
    if run.runner_name or name.startswith("distributed/"):
        return False
    return not any(name in read_runner_table(root, table) for table in _SERIAL_TABLES)


class BudgetPlanner:
    """Adds runs to `plan` that are expected to end within its budget, together with the runs that it already has."""

    def __init__(self, plan: TestPlan, suite: SuiteIndex, ranker: FunctionRanker, keyword: str | None) -> None:
        self._plan = plan
        self._suite = suite
        self._ranker = ranker
        self._keyword = keyword
        self._durations = DurationTable(plan.root)
        self._planned_ids = {test.test_id for run in plan.runs for test in run.tests if not test.variants}

    def add_runs(self, paths: Sequence[str], related_only_paths: Collection[str]) -> None:
        """Add a run for each of `paths`, likeliest first, or record why there is none.

        Each file's share of the time is inversely proportional to its rank, and unused time goes to the later files.
        In `related_only_paths`, functions without any relation to the change do not fill up the time.
        """
        plan = self._plan
        budget_seconds = plan.budget_seconds or 0
        remaining_seconds = budget_seconds - sum(map(self._estimate_required_run, plan.runs))
        for rank, path in enumerate(paths, start=1):
            job_count = plan.job_count if can_run_in_parallel(plan.root, TestRun([path])) else 1
            startup_seconds = self._durations.get_startup_seconds(path)
            available_seconds = min(remaining_seconds * job_count, budget_seconds)
            if available_seconds < startup_seconds + _MIN_TEST_SECONDS and plan.runs:
                self._exclude_file(path, _OVER_BUDGET_REASON)
                continue
            share = (1 / rank) / sum(1 / later_rank for later_rank in range(rank, len(paths) + 1))
            run_seconds = min(remaining_seconds * job_count * share, available_seconds)
            test_seconds = max(run_seconds - startup_seconds, _MIN_TEST_SECONDS)
            functions = self._rank_functions(path, is_related_only=path in related_only_paths)
            tests, used_seconds = self._select_functions(functions, test_seconds)
            if functions and not tests:
                self._exclude_file(path, _OVER_BUDGET_REASON)
                continue
            if not functions and (path in related_only_paths or any(path in run.paths for run in plan.runs)):
                self._exclude_file(path, "has no other related test function")
                continue
            # A file whose tests are all generated has no function to select, and runs until its time is over.
            estimated_seconds = startup_seconds + (used_seconds if tests else test_seconds)
            plan.add_function_run(path, tests, self._keyword, estimated_seconds)
            if len(tests) < len(functions):
                plan.omitted_counts[path] = len(functions) - len(tests)
            remaining_seconds -= estimated_seconds / job_count

    def _exclude_file(self, path: str, reason: str) -> None:
        if not any(path in run.paths for run in self._plan.runs):
            self._plan.excluded_files[path] = reason

    def _rank_functions(self, path: str, *, is_related_only: bool) -> list[RankedFunction]:
        source_paths = [path, *self._suite.list_imported_files(path)]
        functions = self._ranker.rank_functions(Outline.from_file(self._plan.root, source) for source in source_paths)
        return [
            function
            for function in functions
            if function.test.test_id not in self._planned_ids and (function.score or not is_related_only)
        ]

    def _select_functions(
        self, functions: list[RankedFunction], test_seconds: float
    ) -> tuple[list[SelectedTest], float]:
        """Return the likeliest of `functions` that fit into `test_seconds`, and their duration."""
        if self._keyword:
            # Only pytest knows which functions match, so the deadline alone limits the run.
            return [function.test for function in functions], test_seconds
        tests: list[SelectedTest] = []
        used_seconds = 0.0
        for function in functions:
            seconds = self._durations.estimate_seconds(function.test, is_table_test=function.is_table_test)
            if used_seconds + seconds <= test_seconds:
                tests.append(function.test)
                used_seconds += seconds
        return tests, used_seconds

    def _estimate_required_run(self, run: TestRun) -> float:
        return self._durations.get_startup_seconds(run.paths[0]) + sum(map(self._durations.estimate_seconds, run.tests))
