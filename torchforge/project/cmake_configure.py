"""Writes the presets of a plan, runs CMake on them, and stores the resulting state."""

import json
import os
import shlex
from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path

from torchforge.backends.logged_step import run_logged_step
from torchforge.backends.planning import pin_request
from torchforge.backends.state import ConfigureRequest, ProjectState, save_state
from torchforge.checkout.build_outputs import get_generated_patterns
from torchforge.common.errors import Finding, ForgeError, has_error
from torchforge.common.files import glob_sorted
from torchforge.diagnose.checks import link_lines
from torchforge.discovery.pip_toolkit import list_pip_toolkit_directories
from torchforge.presets import editors, presets_file
from torchforge.presets.cmake_inputs import CMakeInputs
from torchforge.presets.support_files import copy_ninja, copy_support_files
from torchforge.presets.upstream import is_pip_build_directory
from torchforge.reporter import Reporter
from torchforge.resolve.plan import Plan
from torchforge.runtime.files import get_file_signature, read_text_or_empty, remove_files, touch_file, write_if_changed
from torchforge.runtime.incremental.cmake_cache import finish_configure, has_incremental_checks, is_cache_from_preset
from torchforge.runtime.incremental.graph import GraphTracker
from torchforge.runtime.workspace import get_records_directory, is_forge_build_directory
from torchforge.settings.config_file import get_user_config_path
from torchforge.settings.secrets import store_secret
from torchforge.tools import git


class _CMakeAction(Enum):
    SKIP = auto()
    RECONFIGURE = auto()
    CONFIGURE_FRESH = auto()
    """Discard CMake's cache first."""


def prepare_presets_edit(plan: Plan, inputs: CMakeInputs) -> presets_file.PresetsEdit:
    """Return the pending edit of the presets file. Raise ForgeError for every problem that shows without writing."""
    build_dir = plan.build_dir
    if build_dir.exists() and any(build_dir.iterdir()) and not is_forge_build_directory(build_dir):
        raise ForgeError(
            "build-folder-not-ours",
            f"{build_dir} contains files that forge did not create.",
            fix="Move that directory, or use another preset.",
        )
    root = plan.checkout.root
    return presets_file.plan_edit(
        root, presets_file.create_preset_entries(plan.settings.preset, inputs, root, plan.jobs)
    )


def configure_plan(
    plan: Plan, inputs: CMakeInputs, request: ConfigureRequest, reporter: Reporter, *, fresh: bool = False
) -> tuple[ProjectState, list[Finding]]:
    """Configure the build of `plan`, and return the new state and the findings that are not already in `plan`.

    CMake runs only if its inputs changed. `fresh` makes it run with an empty cache regardless.
    """
    root = plan.checkout.root
    presets_edit = prepare_presets_edit(plan, inputs)
    _exclude_generated_files(plan, presets_edit)
    get_records_directory(plan.build_dir).mkdir(parents=True, exist_ok=True)
    support_files = [*copy_support_files(root, inputs.copied_modules), copy_ninja(root, plan.machine.tools.ninja.path)]
    for address, secret in plan.settings.remote_build.secrets.items():
        store_secret(address, secret)
    presets_edit.write_file()
    findings = [
        *editors.write_editor_files(plan),
        *plan.settings.drop_skipped_findings(_check_pip_build_directories(root)),
    ]

    configuration = replace(plan.configuration, variables=inputs.variables, environment=inputs.environment)
    state = ProjectState(pin_request(request, plan, inputs.pinned_defines), configuration, input_signatures={})
    stamp_lines = _create_stamp_lines(plan, inputs)
    action = _CMakeAction.CONFIGURE_FRESH if fresh else _select_cmake_action(plan, stamp_lines)
    if action is not _CMakeAction.SKIP:
        _run_cmake(plan, state, action, reporter)
        write_if_changed(_get_stamp_path(plan), "\n".join(stamp_lines))

    input_files = [*_list_plan_input_files(plan), *inputs.extra_input_files, _get_stamp_path(plan), *support_files]
    input_files += _read_cmake_tool_paths(configuration.records_directory)
    state = replace(state, input_signatures={str(path): get_file_signature(path) for path in input_files})
    save_state(root, state)
    return state, findings


def _exclude_generated_files(plan: Plan, presets_edit: presets_file.PresetsEdit) -> None:
    """Make git ignore the files that forge and the build generate."""
    root = plan.checkout.root
    generated_paths = [".forge/", "build", "dist/", "forge.lock", *editors.list_managed_files(root)]
    # git overwrites an ignored file without a warning, so a presets file with entries of the user's is not ignored.
    if presets_edit.has_only_generated_entries:
        generated_paths.append(presets_edit.path.name)
    patterns = [f"/{path}" for path in generated_paths]
    git.update_exclude_file(root, [*patterns, *get_generated_patterns(plan.checkout.package)])


def _check_pip_build_directories(root: Path) -> Iterator[Finding]:
    """Warn of each build directory of forge's that a pip build of the current branch would also use."""
    for directory in glob_sorted(root, "build/*"):
        if is_pip_build_directory(root, directory.name) and is_forge_build_directory(directory):
            cause = (
                f"{directory} contains a build that forge created on another branch. "
                f"On this branch, `PYTORCH_VARIANT={directory.name} pip install` would use it as its build directory."
            )
            fix = f"Before you use pip that way, run: rm -r {shlex.quote(str(directory))}"
            yield Finding("build-directory-shared-with-pip", "warning", cause, fix=fix)


def _get_stamp_path(plan: Plan) -> Path:
    """Return the file that holds the inputs of the last successful configure."""
    return get_records_directory(plan.build_dir) / "configured"


def _create_stamp_lines(plan: Plan, inputs: CMakeInputs) -> list[str]:
    """Return two lines: the inputs that CMake's cached search results depend on, and all cache variables."""
    cmake = plan.machine.tools.cmake
    return [f"{inputs.digest} {cmake.version} {cmake.path} {plan.checkout.root}", json.dumps(inputs.variables)]


def _select_cmake_action(plan: Plan, stamp_lines: list[str]) -> _CMakeAction:
    """Compare `stamp_lines` and the build directory with the last successful configure."""
    build_dir = str(plan.build_dir)
    recorded_lines = read_text_or_empty(_get_stamp_path(plan)).split("\n")
    # CMake's cache retains old search results and removed options, so a change that affects them needs an empty one.
    if recorded_lines[0] != stamp_lines[0] or not is_cache_from_preset(build_dir):
        return _CMakeAction.CONFIGURE_FRESH
    if not os.path.exists(plan.build_dir / "build.ninja"):
        return _CMakeAction.CONFIGURE_FRESH
    if has_incremental_checks(build_dir):
        regeneration_reason = GraphTracker(build_dir).get_reconfigure_reason()
        if regeneration_reason and regeneration_reason.needs_fresh_cache:
            return _CMakeAction.CONFIGURE_FRESH
        if regeneration_reason:
            return _CMakeAction.RECONFIGURE
    if recorded_lines != stamp_lines:
        return _CMakeAction.RECONFIGURE
    return _CMakeAction.SKIP


def _run_cmake(plan: Plan, incomplete_state: ProjectState, action: _CMakeAction, reporter: Reporter) -> None:
    """Run CMake and verify its link commands. The build stays marked as unconfigured if either raises."""
    root = plan.checkout.root
    records_directory = get_records_directory(plan.build_dir)
    remove_files(_get_stamp_path(plan), records_directory / "differences.txt")
    save_state(root, incomplete_state)
    touch_file(f"{records_directory}/configuring")
    command = [str(plan.machine.tools.cmake.path), "--preset", plan.settings.preset.cmake_name]
    if action is _CMakeAction.CONFIGURE_FRESH:
        command.append("--fresh")
    environment = incomplete_state.configuration.get_build_environment()
    with reporter.start_activity("Running CMake") as activity:
        run_logged_step(
            "configure", command, activity.log_verbose, cwd=root, env=environment, log_directory=records_directory
        )
    link_findings = link_lines.check_link_lines(plan, environment)
    if has_error(link_findings):
        raise ForgeError.from_findings(link_findings)
    reporter.report_findings(link_findings)
    _record_new_graph(str(plan.build_dir))


def _record_new_graph(build_dir: str) -> None:
    """Mark the graph that CMake just generated as current, so that the next build does not run CMake again."""
    finish_configure(build_dir, is_preset_cache=True)
    if has_incremental_checks(build_dir):
        graph = GraphTracker(build_dir)
        graph.record_configure_results()
        if not graph.get_reconfigure_reason():
            graph.save_state()


def _read_cmake_tool_paths(records_directory: Path) -> list[Path]:
    """Return the programs that CMake recorded in `tools.txt`, where the path follows the first space of each line."""
    lines = read_text_or_empty(records_directory / "tools.txt").splitlines()
    return [Path(line.partition(" ")[2]) for line in lines]


def _list_plan_input_files(plan: Plan) -> list[Path]:
    """Return the files whose modification requires a new plan."""
    root = plan.checkout.root
    selection = plan.selection
    tools = plan.machine.tools
    files = [root / "forge.toml", root / "forge.lock", get_user_config_path()]
    files += [root / name for name in presets_file.FILE_NAMES]
    files += plan.checkout.input_files
    files += [tool.path for tool in (tools.cmake, tools.ninja, tools.ccache, tools.sccache) if tool]
    files += [plan.machine.python.executable, *list_pip_toolkit_directories(plan.machine.python)]
    files += [compiler.cxx for compiler in (selection.compiler, selection.cuda_host_compiler) if compiler]
    if selection.toolkit:
        files.append(selection.toolkit.nvcc)
    files += [library.main_file for library in selection.libraries.values()]
    return files
