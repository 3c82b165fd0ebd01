"""The source build: compiles PyTorch, installs it into the checkout and registers it in the target Python."""

import os
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from torchforge.backends.cmake_backend import CMakeBackend, create_partial_build_error
from torchforge.backends.interface import BuildOptions, BuildPreview, ImportSettings
from torchforge.backends.jobs import allocate_jobs
from torchforge.backends.ninja_runner import run_ninja
from torchforge.backends.source.installation import InstallationRecord, finish_installation, prepare_installation
from torchforge.common.errors import Finding, ForgeError
from torchforge.common.files import glob_sorted
from torchforge.common.units import format_count, format_duration
from torchforge.reporter import CommandOutput
from torchforge.reports.timings import TimedStep, format_compile_summary
from torchforge.runtime.torch_cache_script import get_installed_script_path
from torchforge.tools.ninja import ALL_TARGET, COMPILE_TARGET
lazy from torchforge.backends.build_python import activate_build_python
lazy from torchforge.backends.planning import PlanInputs, create_source_plan
lazy from torchforge.backends.source.compile_database import find_sources_to_optimize, generate_compile_inputs
lazy from torchforge.backends.source.native_aot import check_native_aot
lazy from torchforge.backends.source.priority_targets import get_priority_targets
lazy from torchforge.backends.source.rebuild_report import create_rebuild_report
lazy from torchforge.backends.source.targets import resolve_targets
lazy from torchforge.backends.source.uninstall import uninstall_package
lazy from torchforge.checkout.operator_overrides import check_operator_overrides
lazy from torchforge.diagnose.audit.cached import audit_build_if_changed
lazy from torchforge.diagnose.foreign_torch import remove_foreign_torch_paths
lazy from torchforge.distribution.registration import check_registration
lazy from torchforge.distribution.wheel_packing import create_wheel
lazy from torchforge.distribution.wheel_verification import VerifiedWheel
lazy from torchforge.presets.cmake_inputs import CMakeInputs, create_source_inputs
lazy from torchforge.presets.tuning import get_narrowed_kernels
lazy from torchforge.reports.cache_size import check_cache_size
lazy from torchforge.reports.profile import BuildProfile, load_last_profile
lazy from torchforge.resolve.plan import Plan
lazy from torchforge.runtime.sanitizers import create_sanitizer_environment
lazy from torchforge.settings.preset_names import parse_preset
lazy from torchforge.tools.compile_commands import CompileCommand

# A build with fewer cache misses is not worth the time that checking the size of the cache takes.
_MIN_MISSES_FOR_CACHE_CHECK = 5


class SourceBackend(CMakeBackend):
    @classmethod
    def create_plan(cls, inputs: PlanInputs) -> Plan:
        base_option = inputs.settings.options.get("FORGE_BASE")
        if base_option:
            preset_name = inputs.settings.preset.name
            cause = f"--base {base_option.value} is for the wheel presets, and {preset_name} builds from source."
            raise ForgeError("conflicting-settings", cause, fix="Add `--preset wheel`, or remove --base.")
        return create_source_plan(inputs)

    @classmethod
    def run_checks(cls, plan: Plan) -> Iterable[Finding]:
        return check_registration(plan.checkout, plan.machine.python)

    @classmethod
    def get_cmake_inputs(cls, plan: Plan) -> CMakeInputs:
        return create_source_inputs(plan)

    @classmethod
    def remove_installed_files(cls, root: Path) -> None:
        uninstall_package(root, None)

    def finish_configure(self) -> list[Finding]:
        return check_native_aot(self.configuration)

    def refresh_build_graph(self) -> None:
        run_ninja(self.configuration, self.configuration.build_dir, ["build.ninja"], 1, self.reporter)

    def build(self, options: BuildOptions) -> None:
        start_time = time.monotonic()
        reporter = self.reporter
        configuration, job_count = allocate_jobs(self.configuration, options.job_count, reporter)
        should_install = not options.compile_only and configuration.variables.get("BUILD_PYTHON") != "OFF"
        if should_install:
            prepare_installation(configuration, reporter)
        priority_targets = []
        if options.targets:
            # A target may be a source file that was added after the graph was generated.
            self.refresh_build_graph()
        elif not self._has_completed_build():
            priority_targets = get_priority_targets(configuration.build_dir, self.refresh_build_graph)
        targets = self._get_ninja_targets(options)
        steps = run_ninja(
            configuration,
            configuration.build_dir,
            targets,
            job_count,
            reporter,
            priority_targets,
            keep_going=options.keep_going,
        )
        if should_install:
            finish_installation(
                configuration,
                self._get_target_environment,
                reporter,
                has_run_steps=bool(steps),
                skip_import_check=options.skip_import_check,
            )
        if not steps:
            reporter.log_info(f"{configuration.preset} is up to date.")
            return
        if configuration.dependencies["cuda"]:
            reporter.report_findings(check_native_aot(configuration))
            outputs = [step.output for step in steps]
            reporter.report_findings(check_operator_overrides(self.root, configuration.package, outputs))
        if sum(step.cache_result == "miss" for step in steps) >= _MIN_MISSES_FOR_CACHE_CHECK:
            reporter.report_findings(check_cache_size(configuration))
        self._log_summary(steps, time.monotonic() - start_time, compile_only=options.compile_only)

    def build_without_installing(self) -> dict[str, str]:
        configuration, job_count = allocate_jobs(self.configuration, None, self.reporter)
        run_ninja(configuration, configuration.build_dir, [ALL_TARGET], job_count, self.reporter)
        # Both search paths take precedence over the checkout that is registered in the target Python.
        environment = self._get_target_environment()
        environment["PYTHONPATH"] = f"{self.root}:{environment.get('PYTHONPATH', '')}".rstrip(":")
        settings = self.get_import_settings()._replace(search_path=(self.root,))
        return activate_build_python(environment, configuration, settings)

    def get_import_settings(self) -> ImportSettings:
        return super().get_import_settings()._replace(hook=get_installed_script_path(self.root))

    def build_wheel(self, output_directory: Path) -> VerifiedWheel:
        if get_narrowed_kernels(self.configuration.variables):
            raise create_partial_build_error(self.configuration.preset)
        self.build(BuildOptions(skip_import_check=True))
        return create_wheel(self.configuration, output_directory, self.reporter)

    def preview_build(self, options: BuildOptions, *, is_current: bool = True) -> BuildPreview:
        return BuildPreview(self.configuration.ninja.list_pending_steps(self._get_ninja_targets(options))[0])

    def get_status(self, *, is_idle: bool, is_current: bool) -> CommandOutput:
        registered_files = InstallationRecord.from_checkout(self.configuration.root).registered_files
        is_registered = bool(registered_files) and all(map(os.path.exists, registered_files))
        output = CommandOutput({"registered": is_registered})
        if is_idle and self.has_build_graph():
            pending_step_count = len(self.preview_build(BuildOptions()).steps)
            output.document["pending_steps"] = pending_step_count
            if pending_step_count:
                output.text.append(f"The build is behind by up to {pending_step_count} step(s).")
            else:
                output.text.append("The build is up to date.")
        registration_state = "registered" if is_registered else "not registered"
        output.text.append(f"{self.configuration.package} is {registration_state} in the target Python.")
        return output

    def explain_rebuild(self, targets: Sequence[str], base_directory: Path) -> CommandOutput:
        return create_rebuild_report(self.configuration, targets, base_directory, is_verbose=self.reporter.is_verbose)

    def get_profile(self) -> BuildProfile:
        return load_last_profile(self.configuration)

    def audit_build(self, plan: Plan) -> Iterable[Finding]:
        configuration = self.configuration
        if not self._has_completed_build() or not glob_sorted(configuration.package_directory, "_C*.so"):
            return ()
        # Use the environment of `forge run`. The checks of `plan` have already reported the entries that it omits.
        environment, _ = remove_foreign_torch_paths(os.environ, configuration.root, configuration.package)
        environment = create_sanitizer_environment(environment, configuration.variables)
        return audit_build_if_changed(configuration, plan.machine.python, environment, self.log_directory)

    def get_sources_to_optimize(self, changed_paths: Collection[str]) -> list[str]:
        return find_sources_to_optimize(self.configuration, changed_paths)

    def check_timing_accuracy(self) -> list[Finding]:
        preset_variables = parse_preset(self.configuration.preset).variables
        if "FORGE_DEV" not in preset_variables and preset_variables.get("CMAKE_BUILD_TYPE") != "Debug":
            return []
        cause = f"Only the changed sources are optimised; {self.configuration.preset} leaves all other code slow."
        fix = "Time large inputs, or take the figures for a pull request from an optimised preset."
        return [Finding("unoptimized-timing", "note", cause, fix=fix)]

    def get_compile_commands(self, source: str) -> list[CompileCommand]:
        commands = super().get_compile_commands(source)
        generate_compile_inputs(self.configuration, commands, self.reporter)
        return commands

    def clean(self) -> None:
        uninstall_package(self.root, self.configuration)

    def _get_overlay_defines(self) -> Mapping[str, str]:
        """Return no flags, because the build options of a wheel are fixed."""
        return {}

    def _has_completed_build(self) -> bool:
        return (self.configuration.records_directory / "publish.stamp").exists()

    def _get_ninja_targets(self, options: BuildOptions) -> list[str]:
        explicit_targets = []
        if options.targets:
            explicit_targets = resolve_targets(self.configuration, options.targets, options.base_directory)
        if options.compile_only:
            return explicit_targets or [COMPILE_TARGET]
        return [*explicit_targets, ALL_TARGET]

    def _log_summary(self, steps: list[TimedStep], elapsed_seconds: float, *, compile_only: bool) -> None:
        action = "Compiled, but did not install," if compile_only else "Built"
        compile_summary = format_compile_summary(steps, include_remote=self.configuration.uses_remote_services)
        link_count = sum(step.kind == "link" for step in steps)
        self.reporter.log_info(
            f"{action} {self.configuration.preset} in {format_duration(elapsed_seconds)}: "
            f"{compile_summary}, {format_count(link_count, 'link')}."
        )
