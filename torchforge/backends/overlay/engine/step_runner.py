"""Runs the steps of the generate and compile stages through ninja."""

from __future__ import annotations

from collections.abc import Sequence

from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.backends.overlay.engine.ninja_file import (
    COMPILE_RULE,
    OverlayStep,
    RunNinja,
    select_outdated_steps,
    track_compile_inputs,
    write_ninja_file,
)


class StepRunner:
    def __init__(self, config: OverlayConfig, run_ninja: RunNinja) -> None:
        self._config = config
        self._run_ninja = run_ninja
        self.step_count = 0
        """The number of steps that ninja has run."""

    def run_steps(self, steps: Sequence[OverlayStep]) -> None:
        """Run those of `steps` that are outdated. All of `steps` have the same rule."""
        if not steps:
            return
        write_ninja_file(self._config, steps)
        if steps[0].rule == COMPILE_RULE:
            with track_compile_inputs(self._config):
                self._build_outputs(steps)
        else:
            self._build_outputs(steps)

    def _build_outputs(self, steps: Sequence[OverlayStep]) -> None:
        outdated_steps = select_outdated_steps(self._config, steps)
        self.step_count += self._run_ninja([step.output for step in steps], outdated_steps)
