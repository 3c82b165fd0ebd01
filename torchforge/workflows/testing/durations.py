"""Record how long test functions take on this machine, and estimate the duration of those that have not run."""

from pathlib import Path
lazy from statistics import median

from torchforge.workflows.testing.index_cache import load_index, save_index
from torchforge.workflows.testing.plan import SelectedTest
lazy from torchforge.workflows.testing.pytest_process import EventKind, RunResult

_DEFAULT_STARTUP_SECONDS = 10
_DEFAULT_FUNCTION_SECONDS = 0.3
_DEFAULT_SECONDS_BY_DIRECTORY = {"inductor": 4, "distributed": 8, "dynamo": 1, "export": 1}
# A test that is generated for a whole table has hundreds of variants.
_TABLE_ENTRY_COUNT = 300
_MIN_SAMPLE_COUNT = 5


class DurationTable:
    def __init__(self, root: Path) -> None:
        self._root = root
        index = load_index(root, "durations") or {}
        self._startup_seconds: dict[str, float] = index.get("startup", {})
        self._seconds_by_path: dict[str, dict[str, float]] = index.get("functions", {})
        self._typical_seconds: dict[str, float] = {}
        self._has_changes = False

    def get_startup_seconds(self, path: str) -> float:
        """Return how long a process takes to import and collect the file `path`, and to exit."""
        return self._startup_seconds.get(path, _DEFAULT_STARTUP_SECONDS)

    def estimate_seconds(self, test: SelectedTest, *, is_table_test: bool = False) -> float:
        """Return the duration of all selected variants of `test`: as measured, or else as is typical for its file."""
        measured_seconds = self._seconds_by_path.get(test.path, {}).get(_get_key(test))
        if measured_seconds is not None:
            return measured_seconds
        entry_count = len(test.variants) or (_TABLE_ENTRY_COUNT if is_table_test else 1)
        return entry_count * self._get_typical_seconds(test.path)

    def record_result(self, result: RunResult) -> None:
        """Record the functions of `result`. One that ran only in part is extrapolated to all its variants."""
        timed_events = [*result.list_events(EventKind.COMPLETED), *result.list_events(EventKind.INTERRUPTED)]
        if not timed_events:
            return
        seconds_by_node = {event.node_id: event.seconds for event in timed_events}
        node_ids_by_test = result.group_by_function()
        for test in result.run.tests:
            node_ids = node_ids_by_test.get(test.test_id, [])
            durations = [seconds_by_node[node_id] for node_id in node_ids if node_id in seconds_by_node]
            if durations and not result.run.keyword:
                seconds = sum(durations) * len(node_ids) / len(durations)
                self._seconds_by_path.setdefault(test.path, {})[_get_key(test)] = seconds
        if not result.has_exit_timeout and result.list_events(EventKind.EXITING):
            self._startup_seconds[result.run.paths[0]] = max(result.seconds - sum(seconds_by_node.values()), 0)
        self._has_changes = True

    def save(self) -> None:
        if self._has_changes:
            save_index(self._root, "durations", {"startup": self._startup_seconds, "functions": self._seconds_by_path})

    def _get_typical_seconds(self, path: str) -> float:
        if path not in self._typical_seconds:
            durations = self._seconds_by_path.get(path, {}).values()
            seconds = _DEFAULT_SECONDS_BY_DIRECTORY.get(path.split("/")[1], _DEFAULT_FUNCTION_SECONDS)
            if len(durations) >= _MIN_SAMPLE_COUNT:
                seconds = median(durations)
            self._typical_seconds[path] = seconds
        return self._typical_seconds[path]


def _get_key(test: SelectedTest) -> str:
    return " ".join([test.name, *test.variants])
