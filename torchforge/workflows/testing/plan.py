"""The plan of a `forge test`: which files run in which process, which are excluded, and why."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from torchforge.common.errors import Finding
from torchforge.common.files import read_text_if_readable
from torchforge.common.units import format_count
from torchforge.reporter import CommandOutput

_MAX_SELECTED_ROWS = 10
_MAX_EXCLUDED_ROWS = 5
_MAX_LISTED_NAMES = 3


class SelectedTest(NamedTuple):
    """A test function as it is written in the source, from which the harness may generate many tests."""

    path: str
    name: str
    """`CLASS::function`, or `function` outside a class."""
    variants: tuple[str, ...] = ()
    """If not empty, only the generated tests whose suffix has one of these substrings are selected."""

    @property
    def test_id(self) -> str:
        return f"{self.path}::{self.name}"


class TestRun(NamedTuple):
    """One test process."""

    paths: Sequence[str]
    """Files, directories or node IDs, relative to the checkout."""
    keyword: str | None = None
    name_filters: Sequence[str] = ()
    """Every test that `keyword` selects has one of these substrings, so no other test needs to be generated."""
    runner_name: str | None = None
    """The name of the file for `test/run_test.py`, if only that runner can run it."""
    tests: Sequence[SelectedTest] = ()
    """If not empty, only these functions run, in this order."""
    estimated_seconds: float | None = None
    """The expected duration, if the time budget applies to this run."""

    def to_json(self) -> dict[str, object]:
        return {"paths": self.paths, "keyword": self.keyword, "own_runner": bool(self.runner_name)}


@dataclass
class TestPlan:
    root: Path
    files: dict[str, str] = field(default_factory=dict)
    """The selected files, likeliest first, each with the reason. The reason is empty for an explicit path."""
    runs: list[TestRun] = field(default_factory=list)
    excluded_files: dict[str, str] = field(default_factory=dict)
    """The files that do not run, each with the reason."""
    edited_files: set[str] = field(default_factory=set)
    """The selected files that are part of the user's change."""
    findings: list[Finding] = field(default_factory=list)
    budget_seconds: float | None = None
    omitted_counts: dict[str, int] = field(default_factory=dict)
    """For each file that runs only in part, the number of functions that do not fit into the budget."""
    job_count: int = 1
    """The maximum number of processes that run at the same time."""

    @property
    def test_ids(self) -> list[str]:
        return list(dict.fromkeys(test.test_id for run in self.runs for test in run.tests))

    def add_function_run(
        self, path: str, tests: Sequence[SelectedTest], keyword: str | None, estimated_seconds: float | None = None
    ) -> None:
        """Add a run of the functions `tests`, which pytest collects from the file `path`."""
        self.add_run([path], keyword)
        self.runs[-1] = self.runs[-1]._replace(tests=tests, estimated_seconds=estimated_seconds)

    def add_run(self, paths: Sequence[str], keyword: str | None, name_filters: Sequence[str] = ()) -> None:
        """Add a run of `paths`, or of all tests if `paths` is empty.

        A file gets a separate run if it needs `test/run_test.py`, or if it starts processes itself.
        """
        custom_handler_names = read_runner_table(self.root, "CUSTOM_HANDLERS")
        shared_paths = []
        separate_runs = []
        for path in paths:
            file, *node_names = path.split("::")
            name = file.removeprefix("test/").removesuffix(".py")
            runner_names = [candidate for candidate in (name, f"{name}_ninja") if candidate in custom_handler_names]
            if runner_names:
                # The runner does not accept node IDs.
                runner_keyword = _add_node_names_to_keyword(node_names, keyword)
                separate_runs.append(TestRun([path], runner_keyword, runner_name=runner_names[0]))
            elif name.startswith("distributed/"):
                separate_runs.append(TestRun([path], keyword, name_filters))
            else:
                shared_paths.append(path)
        if shared_paths or not paths:
            self.runs.append(TestRun(shared_paths, keyword, name_filters))
        self.runs += separate_runs

    def to_json(self) -> dict[str, object]:
        return {
            "test_files": list(self.files),
            "tests": self.test_ids,
            "reasons": {path: reason for path, reason in self.files.items() if reason},
            "left_out": self.excluded_files,
            "left_out_functions": self.omitted_counts,
            "runs": [run.to_json() for run in self.runs],
            "findings": [finding.to_json() for finding in self.findings],
        }

    def describe_selection(self, *, show_all: bool) -> CommandOutput:
        """Describe the plan. Unless `show_all` is true, truncate long lists and omit a list of explicit paths."""
        output = CommandOutput(self.to_json())
        paths = dict.fromkeys(path for run in self.runs for path in run.paths)
        selected_rows = [(path, self._describe_file(path)) for path in paths]
        excluded_rows = [
            (path, f"{format_count(count, 'function')} over the time budget; --budget runs more")
            for path, count in self.omitted_counts.items()
        ]
        excluded_rows += self.excluded_files.items()
        has_reasons = any(reason for _, reason in selected_rows)
        if selected_rows:
            heading = f"Testing {format_count(len(selected_rows), 'file')}:"
        elif self.runs:
            heading = "Testing everything."
        else:
            heading = "No file runs on this machine." if self.files else "No test is selected."
        if not show_all:
            selected_rows = _truncate_rows(selected_rows, _MAX_SELECTED_ROWS)
            excluded_rows = _truncate_rows(excluded_rows, _MAX_EXCLUDED_ROWS)
        if show_all or has_reasons:
            output.text += [heading, selected_rows]
        function_rows = [(test.test_id,) for run in self.runs if run.estimated_seconds is None for test in run.tests]
        if show_all and function_rows:
            output.text += ["Edited tests:", function_rows]
        if excluded_rows:
            output.text += ["Left out:", excluded_rows]
        output.text += self.findings
        return output

    def _describe_file(self, path: str) -> str:
        reason = self.files.get(path, "")
        function_count = sum(len(run.tests) for run in self.runs if path in run.paths)
        if function_count:
            return f"{format_count(function_count, 'function')}; {reason}"
        return reason


def format_name_list(names: Sequence[str]) -> str:
    """Join the first few of `names`, as in `a, b, c and 2 more`."""
    text = ", ".join(names[:_MAX_LISTED_NAMES])
    if len(names) > _MAX_LISTED_NAMES:
        text += f" and {len(names) - _MAX_LISTED_NAMES} more"
    return text


def read_runner_table(root: Path, variable_name: str) -> list[str]:
    """Return the names of the test files in the list or dictionary `variable_name` of `test/run_test.py`."""
    runner_source = "\n" + read_text_if_readable(root / "test/run_test.py")
    match = re.search(rf"\n{variable_name}\b.*?\n[]}}]", runner_source, re.DOTALL)
    if not match:
        return []
    return re.findall(r'^ +"([\w/]+)"[:,]', match[0], re.MULTILINE)


def _add_node_names_to_keyword(node_names: list[str], keyword: str | None) -> str | None:
    """Return a `-k` expression that requires `keyword` and each of `node_names`, or None if both are empty."""
    if not node_names:
        return keyword or None
    operands = list(node_names)
    if keyword:
        operands.append(f"({keyword})")
    return " and ".join(operands) or None


def _truncate_rows(rows: list[tuple[str, str]], max_rows: int) -> list[tuple[str, str]]:
    # The summary needs a row too, so replacing a single row would save nothing.
    if len(rows) <= max_rows + 1:
        return rows
    return [*rows[:max_rows], (f"and {len(rows) - max_rows} more", "--dry-run lists them")]
