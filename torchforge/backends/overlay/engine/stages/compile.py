"""Stage 3: compiles the units of a plan, and the startup code that patches the wheel."""

from __future__ import annotations

import os
import posixpath
import re
from dataclasses import dataclass, replace
from pathlib import Path

from torchforge.backends.overlay.engine.analysis.changes import NEW
from torchforge.backends.overlay.engine.codegen.bundling import NAME_CONFLICT_ERROR, assign_bundles, render_bundle
from torchforge.backends.overlay.engine.compile_database import write_compile_database
from torchforge.backends.overlay.engine.compile_plan import CompilePlan, CompileUnit
from torchforge.backends.overlay.engine.compiler_commands import (
    CommandFactory,
    get_base_copy_path,
    get_openmp_header_path,
    get_slice_path,
)
from torchforge.backends.overlay.engine.compiler_selection import CompilerSelector
from torchforge.backends.overlay.engine.config import COMPILER_VARIABLES, OverlayConfig
from torchforge.backends.overlay.engine.costs import PARTIAL_COMPILE_SECONDS, estimate_compile_seconds
from torchforge.backends.overlay.engine.incremental.state import IncrementalState
from torchforge.backends.overlay.engine.incremental.steps import (
    create_incremental_command,
    supports_incremental_compile,
)
from torchforge.backends.overlay.engine.ninja_file import COMPILE_RULE, SUPPORT_DIRECTORY, OverlayStep, RunSteps
from torchforge.common.errors import Finding, ForgeError
from torchforge.runtime.digest import compute_json_digest
from torchforge.runtime.files import get_file_signature, read_text_or_empty, write_if_changed

START_OBJECT = "start.o"
_MISSING_HEADER_ERROR = re.compile(r"fatal error: '?([^\s:']+)(?:: No such file|' file not found)")
_FAILED_STEP_PREFIX = re.compile(r"^FAILED: (?:\[[^\]]*\] )?", re.M)


@dataclass(frozen=True)
class CompiledObjects:
    plan: CompilePlan
    """The plan that was compiled, with its slices assigned to bundles."""
    steps: tuple[OverlayStep, ...]
    """All steps, including those that were up to date."""
    is_bundling_enabled: bool
    """False once a bundle has failed to compile because of conflicting names."""

    def has_same_objects(self, other: CompiledObjects) -> bool:
        return self.steps == other.steps and self.plan.units == other.plan.units


def compile_units(plan: CompilePlan, run_steps: RunSteps) -> CompiledObjects:
    """Update `compile_commands.json` and compile `plan`. Raise ForgeError if a step fails."""
    write_compile_database(plan)
    return _run_compile_steps(_prepare_objects(plan, is_bundling_enabled=True), run_steps)


def recompile_units(plan: CompilePlan, previous: CompiledObjects, run_steps: RunSteps) -> CompiledObjects:
    """Compile `plan`, which extends the plan of `previous`. ninja is not started if no step has changed."""
    objects = _prepare_objects(plan, is_bundling_enabled=previous.is_bundling_enabled)
    if objects.steps == previous.steps:
        return objects
    return _run_compile_steps(objects, run_steps)


def preview_compile_steps(plan: CompilePlan) -> list[OverlayStep]:
    """Return the steps that compile the units of `plan`, without writing their inputs or running them."""
    return _create_unit_steps(plan, CommandFactory(plan), [unit for unit in plan.units if not unit.is_secondary])


def bundle_slices(plan: CompilePlan) -> CompilePlan:
    """Return `plan` with `bundle_primary` set for the slices that can share a translation unit."""
    commands = CommandFactory(plan)
    sliced_units = {unit.path: unit for unit in plan.units if unit.path in plan.slices}

    def get_compatibility_key(path: str) -> tuple[str, ...]:
        *flags, _source = commands.create_command(sliced_units[path])
        return (sliced_units[path].library, *flags)

    primaries = assign_bundles({path: plan.slices[path].text for path in sliced_units}, get_compatibility_key)
    return replace(plan, units=tuple(replace(unit, bundle_primary=primaries.get(unit.path, "")) for unit in plan.units))


def _prepare_objects(plan: CompilePlan, *, is_bundling_enabled: bool) -> CompiledObjects:
    """Write the inputs of the steps, and return the result that running the steps will produce."""
    if is_bundling_enabled:
        plan = bundle_slices(plan)
    if not plan.units:
        return CompiledObjects(plan, (), is_bundling_enabled)
    header_search = plan.analysis.header_search
    commands = CommandFactory(plan)
    header_search.update_generated_includes()
    _write_base_copies(plan)
    _write_slices(plan, commands)
    write_if_changed(get_openmp_header_path(plan.config), (SUPPORT_DIRECTORY / "omp.h").read_bytes())
    units = [unit for unit in plan.units if not unit.is_secondary]
    if len(units) > 2:
        # A unit with a missing header is certain to fail, so it goes first to report that early.
        units.sort(key=lambda unit: not header_search.get_missing_headers(unit.path))
    steps = (_prepare_start_step(plan.config), *_create_unit_steps(plan, commands, units))
    return CompiledObjects(plan, steps, is_bundling_enabled)


def _run_compile_steps(objects: CompiledObjects, run_steps: RunSteps) -> CompiledObjects:
    """Run the steps of `objects`. If the slices of a bundle conflict, compile all slices separately instead.

    An object of Clang's that cannot bind to the wheel is compiled again with GCC.
    """
    plan = objects.plan
    try:
        run_steps(objects.steps)
    except ForgeError as error:
        failures = _read_step_failures(error)
        refusals = _diagnose_failures(plan, failures)
        if refusals:
            raise ForgeError.from_findings([*plan.findings, *refusals], log=error.log) from error
        bundle_objects = tuple(unit.object_path for unit in plan.units if unit.bundle_primary)
        if not any(failure.startswith(bundle_objects) and NAME_CONFLICT_ERROR.search(failure) for failure in failures):
            raise
        unbundled_plan = replace(plan, units=tuple(replace(unit, bundle_primary="") for unit in plan.units))
        return _run_compile_steps(_prepare_objects(unbundled_plan, is_bundling_enabled=False), run_steps)
    if CompilerSelector(plan).reject_incompatible_objects():
        return _run_compile_steps(_prepare_objects(plan, is_bundling_enabled=objects.is_bundling_enabled), run_steps)
    return objects


def _write_base_copies(plan: CompilePlan) -> None:
    """Write the base commit's version of the files that the base-version units read, and delete other copies."""
    directory = get_base_copy_path(plan.config, "")
    paths = {unit.path for unit in plan.units if unit.is_base_version}
    if paths:
        paths.update(header for header, state in plan.analysis.changed_headers.items() if state != NEW)
    for parent, _, file_names in os.walk(directory):
        for file_name in file_names:
            copy = Path(parent, file_name)
            if str(copy.relative_to(directory)) not in paths:
                copy.unlink()
    for path in paths:
        write_if_changed(directory / path, plan.context.tree.read_base_text(path))


def _write_slices(plan: CompilePlan, commands: CommandFactory) -> None:
    """Write each slice and bundle. A deleted source is compiled as an empty file."""
    config = plan.config
    for unit in plan.units:
        source = commands.get_source_path(unit)
        if unit.is_base_version or source == plan.context.tree.get_location(unit.path):
            continue
        text = plan.slices[unit.path].text if unit.path in plan.slices else ""
        write_if_changed(get_slice_path(config, unit.path), text)
        if unit.bundle_primary == unit.path:
            # Relative file names keep the checkout's location out of the compiler cache's key.
            texts = {
                str(get_slice_path(config, path).relative_to(config.work_directory)): plan.slices[path].text
                for path in plan.get_object_sources(unit)
            }
            write_if_changed(source, render_bundle(texts))


def _prepare_start_step(config: OverlayConfig) -> OverlayStep:
    for file_name in ("start.cpp", "start.h"):
        write_if_changed(config.work_directory / file_name, (SUPPORT_DIRECTORY / file_name).read_bytes())
    source = config.work_directory / "start.cpp"
    command = [config.get_value("CMAKE_CXX_COMPILER"), "-fPIC", "-c", str(source)]
    prefix = _get_command_prefix(config, "CMAKE_CXX_COMPILER_LAUNCHER", [])
    return OverlayStep(COMPILE_RULE, START_OBJECT, source, prefix + command, "Compiling the overlay's loader", 0)


def _create_unit_steps(plan: CompilePlan, commands: CommandFactory, units: list[CompileUnit]) -> list[OverlayStep]:
    selector = CompilerSelector(plan)
    return [_create_unit_step(plan, commands, unit, uses_clang=selector.uses_clang(unit)) for unit in units]


def _create_unit_step(
    plan: CompilePlan, commands: CommandFactory, unit: CompileUnit, *, uses_clang: bool
) -> OverlayStep:
    source = commands.get_source_path(unit)
    object_sources = plan.get_object_sources(unit)
    inputs = [source]
    for header in plan.analysis.changed_headers:
        if plan.analysis.scope.include_graph.get_transitive_includers(header).isdisjoint(object_sources):
            continue
        if unit.is_base_version:
            inputs.append(get_base_copy_path(plan.config, header))
        else:
            inputs.append(plan.context.tree.get_location(header))
    launcher_variable = "CMAKE_CXX_COMPILER_LAUNCHER"
    if uses_clang:
        launcher_variable = "FORGE_CLANG_LAUNCHER"
    elif unit.path.endswith(".cu"):
        launcher_variable = "CMAKE_CUDA_COMPILER_LAUNCHER"
    prefix = _get_command_prefix(plan.config, launcher_variable, inputs)
    command = commands.create_command(unit, allow_clang=uses_clang)
    seconds = estimate_compile_seconds(plan, unit)
    if uses_clang and supports_incremental_compile(plan, unit, command):
        command = create_incremental_command(plan.config, prefix, command, inputs[1:])
        if IncrementalState(plan.config.work_directory, unit.object_path).read_method():
            seconds = PARTIAL_COMPILE_SECONDS
    else:
        command = prefix + command
    return OverlayStep(COMPILE_RULE, unit.object_path, source, command, _describe_step(plan, unit), seconds)


def _describe_step(plan: CompilePlan, unit: CompileUnit) -> str:
    if unit.bundle_primary:
        file_names = [posixpath.basename(path) for path in plan.get_object_sources(unit)]
        return f"Compiling {', '.join(file_names)} (changed parts)"
    notes = []
    if unit.variant:
        notes.append(unit.variant)
    if unit.is_base_version:
        notes.append("as in the wheel")
    if unit.path in plan.slices:
        notes.append("changed part")
    if notes:
        return f"Compiling {unit.path} ({', '.join(notes)})"
    return f"Compiling {unit.path}"


def _get_command_prefix(config: OverlayConfig, launcher_variable: str, inputs: list[Path]) -> list[str]:
    """Return the compiler launcher, preceded by a digest of the signatures of `inputs` and of the compilers.

    ninja compares only modification times, so it would miss a file that was replaced by an older one. It does rerun a
    step whose command has changed.
    """
    signatures = [get_file_signature(path) for path in inputs]
    signatures += [get_file_signature(config.get_value(name)) for name in COMPILER_VARIABLES]
    launcher = config.get_list(launcher_variable)
    return [f"FORGE_INPUTS={compute_json_digest(signatures)}", *launcher]


def _read_step_failures(error: ForgeError) -> list[str]:
    """Return ninja's output for each failed step. Each text starts with the path of the step's output."""
    if error.log is None:
        return []
    log = read_text_or_empty(error.log)
    return _FAILED_STEP_PREFIX.split(log)[1:]


def _diagnose_failures(plan: CompilePlan, failures: list[str]) -> list[Finding]:
    """Return a refusal for each failure that comes from a missing header or from a base-version unit."""
    header_search = plan.analysis.header_search
    refusals = []
    for failure in failures:
        unit = next((unit for unit in plan.units if failure.startswith(unit.object_path)), None)
        if unit is None:
            continue
        missing_headers = _MISSING_HEADER_ERROR.findall(failure)
        for header in header_search.stubbed_headers:
            # A declaration that the stub lacks causes an error that names the library's namespace.
            if re.search(f"error: .*{header.partition('/')[0]}", failure):
                missing_headers.append(header)
        if missing_headers:
            refusals.append(plan.create_missing_header_refusal(unit.path, missing_headers[0]))
        elif unit.is_base_version:
            reason = "the wheel's version of it does not compile here, so the two cannot be compared"
            refusals.append(plan.create_refusal(unit.path, reason))
    return refusals
