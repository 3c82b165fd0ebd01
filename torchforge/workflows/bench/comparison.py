"""Runs one benchmark on a baseline commit and on the working tree, and reports the comparison."""

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torchforge.backends.cmake_backend import CMakeBackend
from torchforge.common.errors import Finding, ForgeError
from torchforge.common.units import format_count
from torchforge.presets.sanitizers import FLAGS_VARIABLE as SANITIZER_FLAGS
from torchforge.reporter import CommandOutput, Reporter
from torchforge.workflows.bench.builds import BuildPair, build_pair
from torchforge.workflows.bench.ratios import CONFIDENCE, PairedTimings, TimingComparison, compare_timings
from torchforge.workflows.bench.timing import BenchmarkRunner
from torchforge.workflows.worktrees.revisions import find_base_commit, get_commit_subject
from torchforge.workflows.worktrees.secondary_checkout import lock_work_directory

_MIN_ROUND_COUNT = 6
_MAX_ROUND_COUNT = 20
_MAX_LABEL_LENGTH = 60
_SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}


@dataclass(frozen=True)
class Benchmark:
    """The code to time. Exactly one of `script`, `statement` and `operator` is set."""

    script: Sequence[str]
    statement: str | None
    setup: str
    operator: str | None
    dtypes: Sequence[str]
    device: str | None
    round_count: int | None
    """None to run rounds until every confidence interval is narrow enough."""
    thread_count: int


class _Workload(NamedTuple):
    case_labels: list[str]
    run_round: Callable[[int], list[PairedTimings]]
    """Takes the index of the round, and returns the timings of each case."""
    agreement: dict[str, Any] | None = None
    """For an operator, the numbers of samples with identical, close and different results in the two builds."""


class _Measurement(NamedTuple):
    round_count: int
    comparisons: list[TimingComparison]
    """One for each case of the workload."""


def run_benchmark(backend: CMakeBackend, against: str | None, benchmark: Benchmark, cwd: Path) -> CommandOutput:
    """Compare the working tree of `backend` with the revision `against`, or by default with its fork point."""
    configuration = backend.configuration
    commit = find_base_commit(backend.root, against)
    if benchmark.operator and not (configuration.package_directory / "testing/_internal").is_dir():
        cause = f"{configuration.package} has no database of samples, which --op takes its inputs from."
        raise ForgeError("no-samples", cause, fix="Time a statement instead: -c STATEMENT --setup CODE.")
    backend.reporter.log_info(
        f"Building {commit[:10]} ({get_commit_subject(backend.root, commit)}) and the working tree, beside your build."
    )
    with lock_work_directory(backend, "bench") as work_directory:
        builds = build_pair(backend, work_directory, commit)
        runner = BenchmarkRunner(
            configuration, (builds.before, builds.after), cwd, work_directory, benchmark.thread_count
        )
        workload = _prepare_workload(runner, benchmark, builds)
        measurement = _measure_workload(workload, benchmark.round_count, backend.reporter)
    return _create_report(backend, commit, benchmark, builds, workload, measurement)


def _prepare_workload(runner: BenchmarkRunner, benchmark: Benchmark, builds: BuildPair) -> _Workload:
    if benchmark.statement is not None:

        def run_statement_round(round_index: int) -> list[PairedTimings]:
            return runner.run_interleaved_round(
                round_index, cases=1, kind="statement", statement=benchmark.statement, setup=benchmark.setup
            )

        return _Workload([benchmark.statement], run_statement_round)
    if benchmark.operator is not None:
        return _prepare_operator_workload(runner, benchmark, builds)

    def run_script_round(round_index: int) -> list[PairedTimings]:
        return runner.run_script_round(round_index, benchmark.script)

    # An untimed round compiles the Python files and fills the caches.
    run_script_round(0)
    return _Workload([shlex.join(benchmark.script)], run_script_round)


def _prepare_operator_workload(runner: BenchmarkRunner, benchmark: Benchmark, builds: BuildPair) -> _Workload:
    """Choose sample inputs in the baseline build, and compare their results with those of the working tree."""
    has_cuda_changes = any(path.endswith((".cu", ".cuh")) for path in builds.changed_paths)
    device = benchmark.device or ("cuda" if has_cuda_changes else "cpu")
    sample_directory = str(runner.work_directory)
    with runner.start_worker(builds.before) as worker:
        samples = worker.send_request(
            "samples",
            step="choose",
            directory=sample_directory,
            name=benchmark.operator,
            dtypes=list(benchmark.dtypes),
            device=device,
        )
    if "problem" in samples:
        fix = "Choose with --op, --dtypes and --device, or time a statement: -c STATEMENT --setup CODE."
        raise ForgeError("no-samples", samples["problem"], fix=fix)
    with runner.start_worker(builds.after) as worker:
        agreement = worker.send_request("samples", step="check", directory=sample_directory)
    case_labels = [f"{samples['name']} {device} {dtype} {shapes}" for dtype, shapes in samples["cases"]]

    def run_operator_round(round_index: int) -> list[PairedTimings]:
        return runner.run_interleaved_round(
            round_index, cases=len(case_labels), kind="operator", directory=sample_directory
        )

    return _Workload(case_labels, run_operator_round, agreement)


def _measure_workload(workload: _Workload, fixed_round_count: int | None, reporter: Reporter) -> _Measurement:
    min_round_count = fixed_round_count or _MIN_ROUND_COUNT
    max_round_count = fixed_round_count or _MAX_ROUND_COUNT
    rounds: list[list[PairedTimings]] = []
    comparisons: list[TimingComparison] = []
    with reporter.start_activity("Timing") as activity:
        for round_index in range(max_round_count):
            rounds.append(workload.run_round(round_index))
            activity.update_progress(len(rounds), max_round_count, "Timed a pair of processes")
            if len(rounds) < min_round_count:
                continue
            comparisons = [compare_timings(case_rounds) for case_rounds in zip(*rounds, strict=True)]
            # Stopping on the width of the intervals, and not on the verdict, preserves the confidence level.
            if comparisons and all(comparison.is_precise for comparison in comparisons):
                break
    return _Measurement(len(rounds), comparisons)


def _create_report(
    backend: CMakeBackend,
    commit: str,
    benchmark: Benchmark,
    builds: BuildPair,
    workload: _Workload,
    measurement: _Measurement,
) -> CommandOutput:
    configuration = backend.configuration
    findings = list(_check_validity(backend, commit, builds, measurement.comparisons))
    cases = []
    rows = [["Case", "Before", "After", "After / before", f"{CONFIDENCE:.0%} interval", "Verdict"]]
    for label, comparison in zip(workload.case_labels, measurement.comparisons, strict=True):
        cases.append({"case": label, **comparison._asdict(), "verdict": comparison.verdict})
        rows.append(_format_row(label, comparison))
    document = {
        "against": commit,
        "preset": configuration.preset,
        "changed": builds.changed_paths,
        "optimized": builds.optimized_sources,
        "rounds": measurement.round_count,
        "threads": benchmark.thread_count,
        "confidence": CONFIDENCE,
        "cases": cases,
        "agreement": workload.agreement,
        "findings": [finding.to_json() for finding in findings],
    }
    conditions = [f"Preset {configuration.preset}"]
    if configuration.compiler:
        conditions.append(f"{configuration.compiler.path.name} {configuration.compiler.version}")
    conditions.append(format_count(benchmark.thread_count, "thread"))
    conditions.append(f"{measurement.round_count} pairs of fresh processes")
    lines = ["", *_format_markdown_table(rows), ""]
    if workload.agreement:
        lines.append(_describe_agreement(workload.agreement))
    lines.append(f"Before is {commit[:10]}. {', '.join(conditions)}.")
    return CommandOutput(document, [*lines, *findings])


def _check_validity(
    backend: CMakeBackend, commit: str, builds: BuildPair, comparisons: Sequence[TimingComparison]
) -> Iterator[Finding]:
    """Report the conditions under which the timings can mislead."""
    if not builds.changed_paths:
        cause = f"git lists no difference between the working tree and {commit[:10]}."
        yield Finding("nothing-changed", "warning", cause, fix="Pass an earlier commit as --against.")
    if backend.configuration.variables.get(SANITIZER_FLAGS):
        cause = f"The timings include the sanitizer checks of the preset {backend.configuration.preset}."
        yield Finding("sanitized-timing", "warning", cause, fix="Configure a preset without -asan and -ubsan.")
    yield from backend.check_timing_accuracy()
    if any(comparison.verdict == "inconclusive" for comparison in comparisons):
        cause = "The timings vary so much that they may hide a real difference."
        yield Finding("noisy-timing", "note", cause, fix="Raise --rounds, or use a machine with less load.")


def _describe_agreement(agreement: Mapping[str, Any]) -> str:
    sample_count = agreement["identical"] + agreement["close"] + agreement["different"]
    if not sample_count:
        return "The results were not compared, because this operator's are not reproducible."
    if agreement["different"]:
        return (
            f"The results DIFFER for {agreement['different']} of {sample_count} samples. "
            f"The first is {agreement['example']}"
        )
    description = f"The results agree for all {sample_count} samples: {agreement['identical']} are equal"
    if agreement["close"]:
        description += f", and {agreement['close']} within PyTorch's default tolerances"
    return f"{description}."


def _format_row(label: str, comparison: TimingComparison) -> list[str]:
    return [
        _format_code_span(label),
        _format_seconds(comparison.before),
        _format_seconds(comparison.after),
        f"{comparison.ratio:.3f}",
        f"{comparison.low:.3f} to {comparison.high:.3f}",
        comparison.verdict,
    ]


def _format_seconds(seconds: float) -> str:
    """Format `seconds` in the largest unit in which the value is at least 1."""
    unit = next((unit for unit, unit_seconds in _SECONDS_PER_UNIT.items() if seconds >= unit_seconds), "ns")
    value = seconds / _SECONDS_PER_UNIT[unit]
    if value < 10:
        return f"{value:.2f} {unit}"
    return f"{value:.1f} {unit}"


def _format_code_span(label: str) -> str:
    """Return `label` as a one-line Markdown code span that is valid in a table cell."""
    text = " ".join(label.replace("`", "'").split())
    if len(text) > _MAX_LABEL_LENGTH:
        text = f"{text[: _MAX_LABEL_LENGTH - 3]}..."
    return "`" + text.replace("|", "\\|") + "`"


def _format_markdown_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a table that is aligned in a terminal and renders in a pull request. The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    separator_row = ["-" * width for width in widths]
    lines = []
    for row in (rows[0], separator_row, *rows[1:]):
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append(f"| {' | '.join(cells)} |")
    return lines
