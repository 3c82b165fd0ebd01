"""`forge doctor`: plans without writing anything, and audits the existing build."""

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torchforge.backends.planning import create_request, serialize_gpu_probe
from torchforge.backends.state import ConfigureRequest, ProjectState, load_state
from torchforge.common.errors import Finding, ForgeError, UsageError, sort_by_severity
from torchforge.diagnose.catalog import create_finding
from torchforge.diagnose.checks import environment, link_lines
from torchforge.discovery.gpus import probe_gpus
from torchforge.discovery.python import find_default_python, inspect_python
from torchforge.project.project import Project
from torchforge.reporter import Reporter
from torchforge.resolve.plan import Plan
from torchforge.settings.layer import FLAGS_SOURCE, SettingsLayer


class Diagnosis(NamedTuple):
    plan: Plan | None
    """None outside a project, and if planning failed."""
    findings: list[Finding]


def diagnose_directory(directory: Path, flags: SettingsLayer, reporter: Reporter, *, should_audit: bool) -> Diagnosis:
    """Check the project that contains `directory`, or only the environment if there is none.

    Every failure except a usage error is returned as a finding. The findings are sorted by severity.
    """
    try:
        project = _open_project(directory, flags, reporter)
        if project is None:
            return Diagnosis(None, sort_by_severity(_check_environment(directory, flags)))
        return _diagnose_project(project, flags, should_audit=should_audit)
    except UsageError:
        raise
    except ForgeError as error:
        return Diagnosis(None, sort_by_severity(error.findings))


def _open_project(directory: Path, flags: SettingsLayer, reporter: Reporter) -> Project | None:
    """Return the project that contains `directory`, or None if there is none and `flags` do not require one."""
    try:
        return Project(directory, reporter)
    except ForgeError:
        if not directory.is_dir() or flags.preset or flags.roots or flags.variables:
            raise
        return None


def _check_environment(directory: Path, flags: SettingsLayer) -> list[Finding]:
    if flags.python:
        python = inspect_python(flags.python, "--python", os.environ)
    else:
        python = inspect_python(*find_default_python(os.environ), os.environ)
    findings = environment.check_without_checkout(directory, python, os.environ)
    return [finding for finding in findings if finding.kind not in flags.skipped_checks]


def _diagnose_project(project: Project, flags: SettingsLayer, *, should_audit: bool) -> Diagnosis:
    findings: list[Finding] = []
    try:
        state = load_state(project.root)
    except ForgeError as error:
        state = None
        findings += error.findings
    fallback_preset = state.configuration.preset if state else "auto"
    request = create_request(project.root, flags, os.environ, fallback_preset)
    has_plan_flags = replace(flags, skipped_checks=()) != SettingsLayer(FLAGS_SOURCE)
    if state and not has_plan_flags:
        findings += _check_changed_variables(state.request, request)
        request = _merge_requests(state, request)
    planned_build = project.plan_build(request)
    plan = planned_build.plan
    findings += planned_build.backend_class.run_checks(plan)
    findings += environment.check_extension_environment(plan, os.environ)
    if state and _is_configured_plan(state, request, plan):
        findings += link_lines.check_link_lines(plan, os.environ)
    if should_audit and state and _is_same_build(state, plan):
        backend = project.load_backend()
        if backend:
            findings += backend.audit_build(plan)
    return Diagnosis(plan, sort_by_severity([*plan.findings, *plan.settings.drop_skipped_findings(findings)]))


def _is_configured_plan(state: ProjectState, request: ConfigureRequest, plan: Plan) -> bool:
    """Return whether CMake last ran with `request` and `plan`, so that its link commands describe `plan`."""
    return (
        state.request.variables == request.variables
        and state.request.flags.variables == request.flags.variables
        and state.configuration.to_json() == plan.configuration.to_json()
    )


def _is_same_build(state: ProjectState, plan: Plan) -> bool:
    """Return whether `state` has the checkout path, the preset and the target Python of `plan`."""
    recorded_configuration = state.configuration
    planned_configuration = plan.configuration
    return (
        recorded_configuration.root == planned_configuration.root
        and recorded_configuration.preset == planned_configuration.preset
        and recorded_configuration.python.path == planned_configuration.python.path
    )


def _check_changed_variables(recorded_request: ConfigureRequest, current_request: ConfigureRequest) -> list[Finding]:
    changed_names = [
        name for name, value in current_request.variables.items() if recorded_request.variables.get(name) != value
    ]
    if not changed_names:
        return []
    return [create_finding("shell-differs", variables=", ".join(changed_names))]


def _merge_requests(state: ProjectState, current_request: ConfigureRequest) -> ConfigureRequest:
    """Return the request in `state`, updated with the current variables, library path and GPUs."""
    recorded_request = state.request
    # The loader uses the current LD_LIBRARY_PATH. The recorded one follows only if a dependency was found through it.
    library_paths = [current_request.search_environment.get("LD_LIBRARY_PATH")]
    dependencies = state.configuration.dependencies.values()
    if any(dependency and dependency.origin == "LD_LIBRARY_PATH" for dependency in dependencies):
        library_paths.append(recorded_request.search_environment.get("LD_LIBRARY_PATH"))
    library_path = os.pathsep.join(filter(None, library_paths))

    # The driver may have changed, but a node without a GPU says nothing about the node that will run the build.
    gpu_probe = recorded_request.gpu_probe
    if gpu_probe:
        current_probe = probe_gpus(os.environ)
        if current_probe.gpus:
            gpu_probe = serialize_gpu_probe(current_probe)

    skipped_checks = recorded_request.flags.skipped_checks + current_request.flags.skipped_checks
    return replace(
        recorded_request,
        flags=replace(recorded_request.flags, skipped_checks=skipped_checks),
        variables={**recorded_request.variables, **current_request.variables},
        search_environment={**recorded_request.search_environment, "LD_LIBRARY_PATH": library_path},
        gpu_probe=gpu_probe,
    )
