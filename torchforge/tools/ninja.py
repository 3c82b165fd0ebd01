"""Queries ninja about one build directory."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torchforge.common.errors import ForgeError
from torchforge.runtime.incremental.dry_run import prepare_dry_run
from torchforge.runtime.incremental.graph import GraphTracker
from torchforge.tools.process import ProcessResult, run_captured, run_streamed

ALL_TARGET = "all"
COMPILE_TARGET = "forge_compile"
STATUS_LINE = re.compile(r"\[([0-9]+)/([0-9]+)\] (.*)")
SCAN_DESCRIPTION = "Looking for changes"
_TIMEOUT_SECONDS = 300


class Ninja(NamedTuple):
    program: str
    build_dir: Path
    environment: Mapping[str, str]

    def list_targets(self) -> dict[str, str]:
        """Return the name of the rule that builds each target."""
        return dict(line.rpartition(": ")[::2] for line in self._run_query("-t", "targets", "all").stdout.splitlines())

    def list_pending_steps(self, targets: Sequence[str]) -> tuple[list[str], str]:
        """Return the steps that building `targets` would run, and ninja's explanation of them.

        The real build can run fewer steps, because a step that leaves its output unchanged prunes its dependents.
        """
        manifest, reason = prepare_dry_run(GraphTracker(str(self.build_dir)))
        result = self._run_query("-f", manifest, "-n", "-d", "explain", "--", *targets)
        steps = [status[3] for line in result.stdout.splitlines() if (status := STATUS_LINE.match(line))]
        if reason:
            steps.insert(0, reason)
        return steps, result.stderr

    def find_objects_including(self, header: Path) -> list[str]:
        """Return the objects whose last compile included `header`."""
        objects = []
        current_output = ""

        def parse_line(line: str) -> None:
            nonlocal current_output
            if not line.startswith(" "):
                current_output = line.partition(": #deps")[0]
            elif line.endswith(header.name) and (self.build_dir / line.strip()).resolve() == header:
                objects.append(current_output)

        run_streamed([self.program, "-t", "deps"], parse_line, cwd=self.build_dir, env=self.environment)
        return [output for output in dict.fromkeys(objects) if output.endswith(".o")]

    def _run_query(self, *arguments: str) -> ProcessResult:
        result = run_captured(
            [self.program, *arguments], cwd=self.build_dir, env=self.environment, timeout=_TIMEOUT_SECONDS
        )
        if not result.ok:
            raise ForgeError(
                "build-graph-unreadable",
                f"ninja cannot read the build graph in {self.build_dir}.",
                evidence=result.stderr.strip().rpartition("\n")[2],
                fix="Run `forge build`, which configures again; failing that, `forge configure --fresh`.",
            )
        return result
