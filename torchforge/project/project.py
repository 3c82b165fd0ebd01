"""A checkout and its stored state. Every build imports this module, so it imports the planner lazily."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torchforge.backends import factory
from torchforge.backends.cmake_backend import CMakeBackend, create_not_configured_error
from torchforge.backends.interface import (
    Backend,
    BuildOptions,
    BuildPreview,
    create_missing_graph_error,
    create_unsupported_arguments_error,
)
from torchforge.backends.staleness import update_request
from torchforge.backends.state import ConfigureRequest, load_state
from torchforge.common.errors import Finding, ForgeError, has_error
from torchforge.reporter import CommandOutput, Reporter
from torchforge.runtime.locks import lock_checkout
from torchforge.settings.layer import FLAGS_SOURCE, SettingsLayer
lazy from torchforge.backends.planning import create_request, read_plan_inputs
lazy from torchforge.project.cmake_configure import configure_plan
lazy from torchforge.resolve.plan import Plan

_NO_FLAGS = SettingsLayer(FLAGS_SOURCE)


class PlannedBuild(NamedTuple):
    """A plan, with the back end that created it and the request that it was created from."""

    backend_class: type[Backend]
    request: ConfigureRequest
    plan: "Plan"  # noqa: UP037 (NamedTuple evaluates annotations, which would import the planner)


class Project:
    def __init__(self, start_directory: Path, reporter: Reporter) -> None:
        self.root = factory.find_project_root(start_directory)
        self.reporter = reporter

    def acquire_lock(self) -> AbstractContextManager[None]:
        """Return a reentrant lock that excludes other forge processes from this checkout."""
        return lock_checkout(self.root, self.reporter.log_info)

    # Planning and configuring

    def create_request(self, flags: SettingsLayer = _NO_FLAGS) -> ConfigureRequest:
        """Return a request from `flags` and the environment. If neither selects a preset, it uses the active one."""
        state = load_state(self.root, ignore_corrupt=True)
        fallback_preset = state.configuration.preset if state else "auto"
        return create_request(self.root, flags, os.environ, fallback_preset)

    def plan_build(self, request: ConfigureRequest, *, for_setup: bool = False) -> PlannedBuild:
        """Resolve `request` to a plan. With `for_setup`, return the plan that `forge setup` installs for."""
        inputs = read_plan_inputs(self.root, request, os.environ)
        preset_name = inputs.settings.preset.name
        if for_setup:
            cmake_backend_class = factory.get_cmake_backend_class(self.root, preset_name)
            return PlannedBuild(cmake_backend_class, request, cmake_backend_class.create_toolchain_plan(inputs))
        backend_class = factory.get_backend_class(self.root, preset_name)
        return PlannedBuild(backend_class, request, backend_class.create_plan(inputs))

    def apply_plan(self, planned_build: PlannedBuild, *, fresh: bool = False) -> tuple[CMakeBackend, list[Finding]]:
        """Write the presets and run CMake. Return the back end and the findings that are not already in the plan."""
        plan = planned_build.plan
        if has_error(plan.findings):
            raise ForgeError.from_findings(plan.findings)
        backend_class = factory.get_cmake_backend_class(self.root, plan.name)
        with self.acquire_lock():
            cmake_inputs = backend_class.get_cmake_inputs(plan)
            state, findings = configure_plan(plan, cmake_inputs, planned_build.request, self.reporter, fresh=fresh)
        return backend_class(self.root, state, self.reporter), findings

    # Obtaining a back end

    def load_backend(self, *, ignore_corrupt: bool = False) -> Backend | None:
        """Return the build as it was last configured, even if that is outdated, or None if there is none."""
        return factory.load_backend(self.root, self.reporter, ignore_corrupt=ignore_corrupt)

    def require_configured_backend(self) -> Backend:
        """Return the configured build to a command that only reads it. Raise ForgeError if there is none."""
        backend = self.load_backend()
        if backend is None:
            raise create_not_configured_error(self.root)
        backend.check_configured()
        return backend

    def require_build_graph(self) -> CMakeBackend:
        """Return the configured build to a command that reads its ninja graph."""
        backend = self.require_configured_backend()
        return factory.require_cmake_backend(backend, create_missing_graph_error(backend.configuration.preset))

    @contextmanager
    def ensure_configured(
        self, *, adopt_settings: bool = False, defines: Mapping[str, str] | None = None
    ) -> Iterator[Backend]:
        """Lock the checkout, configure it if necessary, and yield the build.

        `defines` are added to the recorded `-D` flags. With `adopt_settings`, changed environment variables are
        applied too. `forge test` and `forge run` do not set it, because a variable may be meant for their child.
        """
        with self.acquire_lock():
            yield self._update_configuration(adopt_settings, defines or {})

    def ensure_built(self) -> Backend:
        """Build, and return the back end after releasing the lock, so that a long-running child does not hold it."""
        with self.ensure_configured() as backend:
            backend.build(BuildOptions(skip_import_check=True))
        return backend

    # Reports

    def preview_build(self, options: BuildOptions) -> BuildPreview:
        """Describe the steps of `forge build` with `options`, without running them."""
        backend = self.load_backend()
        reason = _get_reconfigure_reason(backend)
        preview = BuildPreview([])
        if backend:
            cmake_backend = factory.require_cmake_backend(backend, create_unsupported_arguments_error())
            if cmake_backend.has_build_graph():
                with self.acquire_lock():
                    preview = cmake_backend.preview_build(options, is_current=not reason)
        if reason:
            return preview._replace(steps=[f"Checking the configuration, because {reason}", *preview.steps])
        return preview

    def explain_rebuild(self, targets: Sequence[str], base_directory: Path) -> CommandOutput:
        """Return the output of `forge why` for `targets`, which are relative to `base_directory`."""
        backend = self.require_build_graph()
        with self.acquire_lock():
            reason = _get_reconfigure_reason(backend)
            if reason:
                self.reporter.log_info(f"The configuration is checked first, because {reason}.")
            return backend.explain_rebuild(targets, base_directory)

    def get_status(self, backend: Backend) -> CommandOutput:
        """Return whether `backend` is up to date, without waiting for a running build to release the lock."""
        reason = _get_reconfigure_reason(backend)
        is_busy = False
        try:
            with lock_checkout(self.root, _raise_instead_of_waiting):
                backend_status = backend.get_status(is_idle=True, is_current=not reason)
        except BlockingIOError:
            is_busy = True
            backend_status = backend.get_status(is_idle=False, is_current=not reason)
        output = CommandOutput(
            {
                "configured": backend.is_configured,
                "building": is_busy,
                "outdated_because": reason or None,
                "pending_steps": None,
                "overlay": None,
                "registered": False,
                **backend_status.document,
            }
        )
        if is_busy:
            output.text.append("Another forge is running in this checkout.")
        elif reason:
            output.text.append(f"The next build checks the configuration first, because {reason}.")
        output.text += backend_status.text
        return output

    def _update_configuration(self, adopt_settings: bool, defines: Mapping[str, str]) -> Backend:
        """Return the stored build if it is current and `defines` is empty, or else configure and return the result."""
        backend = self.load_backend()
        if backend is None:
            planned_build = self.plan_build(_add_defines(self.create_request(), defines))
            self._announce_plan(planned_build.plan, _get_reconfigure_reason(None))
            return self.apply_plan(planned_build)[0]

        changed_settings = backend.find_changed_settings()
        if changed_settings and not adopt_settings:
            self.reporter.report_findings([_create_ignored_settings_note(changed_settings)])
            changed_settings = {}
        reason = _describe_changes(backend, changed_settings)
        self.reporter.report_findings(backend.check_recorded_settings(changed_settings))
        if not reason and not defines:
            return backend
        request = update_request(self.root, backend.state, changed_settings)
        planned_build = self.plan_build(_add_defines(request, defines))
        plan = planned_build.plan
        if changed_settings or plan.configuration.to_json() != backend.configuration.to_json():
            self._announce_plan(plan, reason)
        return self.apply_plan(planned_build)[0]

    def _announce_plan(self, plan: Plan, reason: str) -> None:
        self.reporter.log_info(f"Configuring, because {reason}.")
        self.reporter.print_plan(plan)
        # If there is an error, `apply_plan` raises all the findings.
        if not has_error(plan.findings):
            self.reporter.report_findings(plan.findings)


def _get_reconfigure_reason(backend: Backend | None) -> str:
    """Return why `forge build` would plan again before building, or "" if it would not."""
    if backend is None:
        return "this checkout has not been configured"
    return _describe_changes(backend, backend.find_changed_settings())


def _describe_changes(backend: Backend, changed_settings: Mapping[str, str]) -> str:
    if changed_settings:
        return f"{', '.join(changed_settings)} changed"
    return backend.get_outdated_reason()


def _add_defines(request: ConfigureRequest, defines: Mapping[str, str]) -> ConfigureRequest:
    return replace(request, flags=replace(request.flags, variables={**request.flags.variables, **defines}))


def _create_ignored_settings_note(changed_settings: Mapping[str, str]) -> Finding:
    names = ", ".join(changed_settings)
    cause = f"This shell's {names} did not go into the build, which keeps its configured settings."
    return Finding("setting-not-used", "note", cause, fix="`forge build` applies changed settings.")


def _raise_instead_of_waiting(_message: str) -> None:
    raise BlockingIOError
