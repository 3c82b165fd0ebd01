"""`forge configure`: plans from the command's own flags, checks the plan, and applies it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torchforge.backends.factory import get_cmake_backend_class
from torchforge.backends.state import ConfigureRequest, ProjectState, load_state
from torchforge.common.errors import Finding, ForgeError, has_error, sort_by_severity
from torchforge.presets.cmake_inputs import CMakeInputs
from torchforge.project.cmake_configure import prepare_presets_edit
from torchforge.project.project import PlannedBuild, Project
from torchforge.resolve.plan import Plan
from torchforge.settings.layer import SettingsLayer
from torchforge.settings.unused import check_overridden_options
from torchforge.settings.variables import JOB_COUNT_VARIABLES


class ConfigurePreview(NamedTuple):
    """What `forge configure` would write. It is available even if the plan has errors."""

    planned_build: PlannedBuild
    cmake_inputs: CMakeInputs | None
    """None if the plan has no compiler."""
    findings: list[Finding]


def preview_configure(project: Project, flags: SettingsLayer) -> ConfigurePreview:
    """Plan from `flags` and the environment, and run the checks. Write nothing."""
    previous_state = load_state(project.root, ignore_corrupt=True)
    planned_build = project.plan_build(project.create_request(flags))
    plan = planned_build.plan
    backend_class = get_cmake_backend_class(project.root, plan.name)
    # These problems stop `forge build`, but the presets and single-file compiles work without registering the package.
    build_warnings = [replace(finding, severity="warning") for finding in backend_class.run_checks(plan)]
    findings = [*plan.findings, *plan.settings.drop_skipped_findings(build_warnings)]
    if previous_state:
        findings += _check_dropped_settings(previous_state, planned_build.request, plan)
    findings = sort_by_severity(findings)
    # An error does not suppress the inputs, because a dry run is the way to inspect a tree that cannot be built yet.
    cmake_inputs = None
    cache_variables = {}
    if plan.selection.compiler:
        cmake_inputs = backend_class.get_cmake_inputs(plan)
        cache_variables = cmake_inputs.variables
    findings += plan.settings.drop_skipped_findings(check_overridden_options(plan.settings.options, cache_variables))
    return ConfigurePreview(planned_build, cmake_inputs, findings)


def validate_preview(preview: ConfigurePreview) -> Path:
    """Return the presets file that applying `preview` writes. Raise ForgeError if it cannot be applied."""
    plan = preview.planned_build.plan
    if preview.cmake_inputs is None or has_error(plan.findings):
        raise ForgeError.from_findings(plan.findings)
    return prepare_presets_edit(plan, preview.cmake_inputs).path


def apply_preview(project: Project, preview: ConfigurePreview, *, fresh: bool) -> list[Finding]:
    """Configure the build, and return the findings that are not in `preview`. `fresh` discards CMake's cache."""
    with project.acquire_lock():
        backend, findings = project.apply_plan(preview.planned_build, fresh=fresh)
        return findings + backend.finish_configure()


def _check_dropped_settings(previous_state: ProjectState, request: ConfigureRequest, plan: Plan) -> Iterator[Finding]:
    """Report the settings of `previous_state` that `request` lacks, as happens when configuring from a new shell."""
    previous_flags = previous_state.request.flags
    previous_variables = {**previous_state.request.variables, **previous_flags.variables}
    retained_names = {*request.variables, *request.flags.variables, *JOB_COUNT_VARIABLES}
    dropped_settings = [name for name, value in previous_variables.items() if value and name not in retained_names]
    dropped_settings += [f"--{name}" for name in previous_flags.roots if name not in request.flags.roots]
    dropped_settings += [
        previous_flags.get_key_origin(key) for key in previous_flags.team if key not in request.flags.team
    ]
    previous_python = previous_state.configuration.python.path
    if previous_python != plan.machine.python.executable and not request.flags.python:
        dropped_settings.append(f"the target Python {previous_python}")
    if dropped_settings:
        cause = f"The last configure had settings that this one does not: {', '.join(dropped_settings)}."
        yield Finding("settings-dropped", "note", cause, fix="To keep them, pass them again or put them in forge.toml.")
