"""The overlay's build steps, and the `build.ninja` that runs them."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.runtime.files import write_if_changed
from torchforge.tools.process import run_captured

SUPPORT_DIRECTORY = Path(__file__).with_name("support")
COMPILE_RULE = "compile"
GENERATE_RULE = "generate"
PREPROCESS_RULE = "preprocess"
_RULE_DEFINITIONS = f"""rule {COMPILE_RULE}
  command = $step_command -MD -MT $out -MF $out.d -o $out
  description = $step_description
  depfile = $out.d
  deps = gcc
rule {GENERATE_RULE}
  command = $step_command
  description = $step_description
rule {PREPROCESS_RULE}
  command = $step_command
  description = $step_description
"""


class OverlayStep(NamedTuple):
    rule: str
    output: str
    """A path relative to the work directory."""
    source: Path
    command: Sequence[str]
    description: str
    estimated_seconds: float
    """The time on one core, without a cache hit."""


RunSteps = Callable[[Sequence[OverlayStep]], None]
"""Brings the outputs of the steps up to date, or raises ForgeError."""

RunNinja = Callable[[Sequence[str], Sequence[OverlayStep]], int]
"""Builds targets of the work directory's `build.ninja` and returns the number of steps run, or raises ForgeError.

The second argument holds the outdated steps, so that their cost can be reported first.
"""


def write_ninja_file(config: OverlayConfig, steps: Iterable[OverlayStep], file_name: str = "build.ninja") -> None:
    """Write a ninja file with only `steps`. ninja's log retains the outputs of earlier versions of the file."""
    lines = [_RULE_DEFINITIONS]
    for step in steps:
        lines.append(f"build {_escape_path(step.output)}: {step.rule} {_escape_path(step.source)}")
        lines.append(f"  step_command = {_escape_value(shlex.join(step.command))}")
        lines.append(f"  step_description = {_escape_value(step.description)}")
    write_if_changed(config.work_directory / file_name, "\n".join(lines) + "\n")


def select_outdated_steps(
    config: OverlayConfig, steps: Sequence[OverlayStep], file_name: str = "build.ninja"
) -> list[OverlayStep]:
    """Return those of `steps`, which are in the file `file_name`, that ninja would run. That is all if it fails."""
    command = [config.get_value("CMAKE_MAKE_PROGRAM"), "-f", file_name, "-n"]
    dry_run = run_captured(command, cwd=config.work_directory, env={})
    descriptions = {line.partition("] ")[2] for line in dry_run.stdout.splitlines()}
    return [step for step in steps if step.description in descriptions or not dry_run.ok]


@contextmanager
def track_compile_inputs(config: OverlayConfig) -> Iterator[None]:
    """Invalidate the objects whose inputs changed before a ninja run, and record the inputs after it.

    ninja compares only modification times, so it would miss `cp -p` of a header outside the checkout.
    """
    # A build that has no objects does not pay for this import.
    from torchforge.runtime.incremental.steps import StepTracker

    tracker = StepTracker(str(config.work_directory))
    tracker.invalidate_stale_outputs()
    tracker.record_build_start()
    try:
        yield
    finally:
        tracker.record_build_results()


def _escape_path(path: Path | str) -> str:
    return re.sub(r"[$ :]", r"$\g<0>", str(path))


def _escape_value(value: str) -> str:
    return value.replace("$", "$$")
