"""Predicts which steps the next build will run, which changes cause them, and how long they will take."""

import os
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchforge.reports.step_graph import StepGraph
from torchforge.reports.timings import load_timings
from torchforge.resolve.configuration import Configuration
from torchforge.runtime.incremental.step_state import INPUT_CHANGED
from torchforge.runtime.incremental.steps import StepTracker
from torchforge.tools.ninja import ALL_TARGET

# The lines of `ninja -d explain`.
_EXPLANATION_PREFIX = "ninja explain: "
_DIRTY_SUFFIX = " is dirty"
_OUTPUT_OLDER_THAN_INPUT = re.compile(
    r"(?:output|recorded mtime of|restat of output) (?P<output>.+) older than most recent input (?P<input>.+) "
    r"\([-0-9]+ vs"
)
_CAUSES_BY_PATTERN = {
    re.compile(r"command line changed for (?P<output>.+)"): "its flags changed",
    re.compile(r"output (?P<output>.+) doesn't exist"): "it has not been built",
    re.compile(r"(?:deps for|stored deps info out of date for) '(?P<output>.+)'"): "its last build did not finish",
}
# CMake's description of a compile or link step.
_STEP_DESCRIPTION = re.compile(
    r"(?:Building \w+ object|Linking \w+ (?:\w+ library|shared module|executable)) (?P<output>.+)"
)


@dataclass(frozen=True)
class BuildForecast:
    """`forge why --json` prints these fields by name."""

    steps: list[str]
    """ninja's description of each step."""
    causes: dict[str, list[str]]
    """For each change, the outputs that it directly makes stale."""
    seconds: float | None
    """The estimated duration, or None if no build of this preset has been timed."""


def forecast_build(configuration: Configuration, targets: Sequence[str] = (ALL_TARGET,)) -> BuildForecast:
    """Return the forecast for building the ninja `targets` now."""
    steps, explain_output = configuration.ninja.list_pending_steps(targets)
    explanations = [
        line.removeprefix(_EXPLANATION_PREFIX)
        for line in explain_output.splitlines()
        if line.startswith(_EXPLANATION_PREFIX)
    ]
    causes = _group_outputs_by_cause(configuration, explanations)
    if not steps:
        return BuildForecast(steps, causes, seconds=0)
    stale_outputs = {match["output"] for match in map(_STEP_DESCRIPTION.match, steps) if match}
    stale_outputs.update(line.removesuffix(_DIRTY_SUFFIX) for line in explanations if line.endswith(_DIRTY_SUFFIX))
    stale_outputs.update(*causes.values())
    return BuildForecast(steps, causes, estimate_seconds(configuration, stale_outputs))


def forecast_edit(configuration: Configuration, files: Sequence[Path], objects: list[str]) -> BuildForecast:
    """Return the forecast for an edit of `files`, which are compiled into `objects`.

    The steps list only the compiles, but the duration includes linking the libraries that contain those objects.
    """
    libraries = set()
    for output in objects:
        match = re.search(r"CMakeFiles/(.+?)\.dir/", output)
        if match:
            libraries.add(f"lib/lib{match[1]}.so")
    steps = [f"Building {output}" for output in objects]
    cause = "an edit of " + ", ".join(os.path.relpath(file, configuration.root) for file in files)
    return BuildForecast(steps, {cause: objects}, estimate_seconds(configuration, [*objects, *sorted(libraries)]))


def estimate_seconds(configuration: Configuration, outputs: Iterable[str]) -> float | None:
    """Return the time to build `outputs` without cache hits, or None if no compile has been timed.

    That is the total time divided by the job count, or the time of the critical path if that is longer.
    """
    recorded_seconds = load_timings(configuration.build_dir).seconds_by_output
    compile_seconds = [seconds for output, seconds in recorded_seconds.items() if output.endswith(".o")]
    if not compile_seconds:
        return None
    median_compile_seconds = statistics.median(compile_seconds)
    seconds_by_output = {}
    for output in outputs:
        default_seconds = median_compile_seconds if output.endswith(".o") else 0
        seconds_by_output[output] = recorded_seconds.get(output, default_seconds)
    critical_path = StepGraph(configuration.build_dir).find_critical_path(seconds_by_output)
    critical_path_seconds = sum(seconds_by_output[output] for output in critical_path)
    return max(critical_path_seconds, sum(seconds_by_output.values()) / configuration.jobs)


def _group_outputs_by_cause(configuration: Configuration, explanations: Iterable[str]) -> dict[str, list[str]]:
    """Return the distinct outputs that ninja's `explanations` name, by the description of what made them stale."""
    # ninja sees a step that forge's incremental check has invalidated as one whose command changed.
    invalidation_causes = StepTracker(str(configuration.build_dir)).stale_causes
    outputs_by_cause: dict[str, list[str]] = {}
    for line in explanations:
        if "of phony edge" in line:
            continue
        match = _OUTPUT_OLDER_THAN_INPUT.match(line)
        if match:
            outputs_by_cause.setdefault(_describe_change(configuration, match["input"]), []).append(match["output"])
            continue
        for pattern, cause in _CAUSES_BY_PATTERN.items():
            match = pattern.match(line)
            if not match:
                continue
            output = match["output"]
            if output in invalidation_causes:
                template, path = invalidation_causes[output]
                cause = _describe_change(configuration, path, template)
            outputs_by_cause.setdefault(cause, []).append(output)
    return {cause: list(dict.fromkeys(outputs)) for cause, outputs in outputs_by_cause.items()}


def _describe_change(configuration: Configuration, path: str, template: str = INPUT_CHANGED) -> str:
    """Return `template` formatted with `path`, which is absolute or relative to the build directory."""
    file = Path(os.path.normpath(configuration.build_dir / path))
    if file.name == "configure.stamp":
        return "the configuration changed"
    if file.name == "revision.txt":
        return "the commit changed"
    if file.is_relative_to(configuration.root):
        file = file.relative_to(configuration.root)
    return template.format(file)
