"""The overlay build: runs the overlay engine with forge's progress display and logs."""

import os
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from torchforge.backends.cmake_backend import CMakeBackend, create_partial_build_error
from torchforge.backends.interface import (
    BuildOptions,
    BuildPreview,
    ImportSettings,
    PreparationMode,
    create_missing_graph_error,
)
from torchforge.backends.jobs import allocate_jobs
from torchforge.backends.ninja_runner import run_ninja
from torchforge.backends.overlay.engine import driver, torch_layout
from torchforge.backends.overlay.engine.attribution import (
    format_upstream_count,
    mark_upstream_changes,
)
from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.backends.overlay.engine.costs import confirm_build_cost
from torchforge.backends.overlay.engine.ninja_file import OverlayStep
from torchforge.common.errors import Finding, ForgeError
from torchforge.common.units import format_count, format_duration
from torchforge.reporter import CommandOutput
from torchforge.reports.timings import TimedStep, format_compile_summary
from torchforge.resolve.configuration import PrebuiltWheel
lazy from torchforge.backends.overlay.contents import read_overlay_contents
lazy from torchforge.backends.overlay.cost_history import CostHistory
lazy from torchforge.backends.overlay.planning import WheelPlan, create_wheel_plan
lazy from torchforge.backends.overlay.preparation.supervisor import start_preparation, stop_preparation
lazy from torchforge.backends.overlay.preset_inputs import get_overlay_inputs
lazy from torchforge.backends.overlay.toolchain import create_toolchain_plan
lazy from torchforge.backends.overlay.variant_commands import expand_cpu_variants
lazy from torchforge.backends.overlay.why import explain_overlay
lazy from torchforge.backends.planning import PlanInputs
lazy from torchforge.checkout.operator_overrides import check_operator_overrides
lazy from torchforge.common.lint_files import LINT_DATABASE_NAME, remove_lint_files
lazy from torchforge.distribution.wheel_verification import VerifiedWheel
lazy from torchforge.presets.cmake_inputs import CMakeInputs
lazy from torchforge.reports.profile import BuildProfile
lazy from torchforge.resolve.plan import Plan
lazy from torchforge.tools.compile_commands import CompileCommand


class OverlayBackend(CMakeBackend):
    @classmethod
    def create_plan(cls, inputs: PlanInputs) -> Plan:
        return create_wheel_plan(inputs)

    @classmethod
    def create_toolchain_plan(cls, inputs: PlanInputs) -> Plan:
        return create_toolchain_plan(inputs)

    @classmethod
    def get_cmake_inputs(cls, plan: Plan) -> CMakeInputs:
        assert isinstance(plan, WheelPlan)
        return get_overlay_inputs(plan)

    @classmethod
    def check_wheel_installable(cls, inputs: PlanInputs) -> None:
        """Allow the installation, because an overlay is built against the wheel in the target Python."""

    @classmethod
    def find_outputs_outside_graph(cls, build_dir: Path) -> list[Path]:
        if not (build_dir / "overlay/baseline").exists():
            return []
        return [build_dir / name for name in ("overlay", "python", "packages", LINT_DATABASE_NAME)]

    @classmethod
    def remove_installed_files(cls, root: Path) -> None:
        remove_lint_files(root)

    def clean(self) -> None:
        stop_preparation(self.configuration.build_dir)
        remove_lint_files(self.root)

    @property
    def _engine_config(self) -> OverlayConfig:
        return OverlayConfig.from_cmake_cache(self.root, self.configuration.build_dir, self.configuration.variables)

    def get_configured_wheel(self) -> PrebuiltWheel:
        assert self.configuration.wheel
        return self.configuration.wheel

    def finish_configure(self) -> list[Finding]:
        """Prepare the engine. An error that would stop the first build is only a warning for the configure."""
        return [
            replace(finding, severity="warning") if finding.severity == "error" else finding
            for finding in driver.prepare_overlay(self._engine_config)
        ]

    def prepare_builds(self, mode: PreparationMode) -> None:
        start_preparation(self._engine_config, mode, self.configuration.get_build_environment(), self.reporter)

    def refresh_build_graph(self) -> None:
        driver.prepare_overlay(self._engine_config)

    def build(self, options: BuildOptions) -> None:
        """Build the complete overlay. `options.targets` are validated but do not restrict the build."""
        start_time = time.monotonic()
        engine_config = self._engine_config
        reporter = self.reporter
        self._check_targets_are_files(options)
        steps: list[TimedStep] = []

        def compile_targets(targets: Sequence[str], pending_steps: Sequence[OverlayStep]) -> int:
            configuration, job_count = allocate_jobs(self.configuration, options.job_count, reporter)
            if pending_steps:
                confirm_build_cost(CostHistory(engine_config).correct_estimates(pending_steps), job_count, reporter)
            directory = engine_config.work_directory
            new_steps = run_ninja(configuration, directory, targets, job_count, reporter, keep_going=options.keep_going)
            if pending_steps:
                CostHistory(engine_config).record_steps(pending_steps, new_steps)
            steps.extend(new_steps)
            return len(new_steps)

        if options.compile_only:
            outcome = driver.compile_overlay(engine_config, compile_targets)
        else:
            outcome = driver.build_overlay(engine_config, compile_targets, self.configuration.get_build_environment())
        reporter.report_findings(outcome.findings)
        if steps:
            reporter.report_findings(check_operator_overrides(self.root, self.configuration.package, outcome.sources))
        self._log_uncompiled_targets(options, outcome)
        summary = self._summarize_outcome(outcome, steps)
        if outcome.step_count:
            action = "Compiled, but did not link," if options.compile_only else "Built"
            duration = format_duration(time.monotonic() - start_time)
            reporter.log_info(f"{action} {self.configuration.preset} in {duration}: {summary}.")
        else:
            reporter.log_info(f"{self.configuration.preset} is up to date: {summary}.")

    def build_wheel(self, output_directory: Path) -> VerifiedWheel:
        raise create_partial_build_error(self.configuration.preset)

    def preview_build(self, options: BuildOptions, *, is_current: bool = True) -> BuildPreview:
        try:
            contents = read_overlay_contents(self._engine_config)
        except ForgeError:
            if is_current:
                raise
            # The stored configuration may describe another wheel, and the build replaces it first.
            return BuildPreview([])
        if contents.is_current and is_current:
            return BuildPreview([], contents.findings)
        descriptions = [f"Generating {name} code, which may add sources" for name in contents.pending_generators]
        descriptions += [f"Compiling {path} into the overlay" for path in contents.sources]
        return BuildPreview(descriptions, contents.findings)

    def get_status(self, *, is_idle: bool, is_current: bool) -> CommandOutput:
        if not (is_idle and is_current and self.has_build_graph()):
            return CommandOutput()
        contents = read_overlay_contents(self._engine_config)
        rows = list(contents.sources.items())
        rows += [(path, "header") for path in contents.headers]
        rows += [(path, "live") for path in contents.python_files]
        rows = mark_upstream_changes(self.root, self._engine_config.base_commit, rows)
        output = CommandOutput({"overlay": contents.to_json()})
        if rows:
            output.text += ["The overlay that `forge run` and `forge test` load contains:", rows]
        else:
            output.text.append("The overlay is empty.")
        output.text += contents.findings
        if contents.is_current:
            output.text.append("The overlay is up to date.")
        else:
            output.text.append("The overlay has yet to be built.")
        return output

    def explain_rebuild(self, targets: Sequence[str], base_directory: Path) -> CommandOutput:
        return explain_overlay(self._engine_config, targets, base_directory)

    def get_profile(self) -> BuildProfile:
        raise create_missing_graph_error(self.configuration.preset)

    def get_import_settings(self) -> ImportSettings:
        config = self._engine_config
        return ImportSettings(
            torch_layout.PYTHON_PACKAGES, Path(config.get_value("FORGE_WHEEL_SITE")), config.hook_script
        )

    def _get_target_environment(self) -> dict[str, str]:
        """Also remove the hook of any overlay from PYTHONPATH, where it would take precedence over this build's."""
        environment = super()._get_target_environment()
        entries = environment.pop("PYTHONPATH", "").split(os.pathsep)
        kept_entries = [entry for entry in entries if entry and not Path(entry, "../overlay/baseline").exists()]
        if kept_entries:
            environment["PYTHONPATH"] = os.pathsep.join(kept_entries)
        return environment

    def get_sources_to_optimize(self, changed_paths: Collection[str]) -> list[str]:
        """Return every source of the overlay, because another compiler built the code in the wheel."""
        return sorted(read_overlay_contents(self._engine_config).sources)

    def get_compile_commands(self, source: str) -> list[CompileCommand]:
        return expand_cpu_variants(self._engine_config, super().get_compile_commands(source))

    def _get_overlay_defines(self) -> Mapping[str, str]:
        return self.state.request.flags.variables

    def _check_targets_are_files(self, options: BuildOptions) -> None:
        for target in options.targets:
            if not (options.base_directory / target).is_file():
                cause = f"'{target}' is not a file, and the preset {self.configuration.preset} has no CMake targets."
                raise ForgeError("unknown-target", cause, fix="Run plain `forge build`, which compiles your edits.")

    def _log_uncompiled_targets(self, options: BuildOptions, outcome: driver.OverlayOutcome) -> None:
        compiled_sources = {(self.root / path).resolve() for path in outcome.sources}
        for target in options.targets:
            if (options.base_directory / target).resolve() not in compiled_sources:
                self.reporter.log_info(f"{target} was not compiled by itself: only sources that your edits affect are.")

    def _summarize_outcome(self, outcome: driver.OverlayOutcome, steps: list[TimedStep]) -> str:
        summary = f"{format_count(len(outcome.sources), 'source')} over torch {self.get_configured_wheel().version}"
        if steps:
            summary += format_upstream_count(self.root, self._engine_config.base_commit, outcome.sources)
            if self.configuration.uses_remote_services:
                summary += f"; {format_compile_summary(steps, include_remote=True)}"
        return summary
