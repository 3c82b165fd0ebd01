"""usage: run.py incremental.build BUILD_DIR NINJA [NINJA_ARGUMENT...]

Run a whole build: CMake if the graph is out of date, then ninja unless nothing has changed.
forge uses this entry point while it holds the checkout's lock. All other callers use `standalone`.
"""

from __future__ import annotations

import os

from torchforge.runtime.files import get_file_signature
from torchforge.runtime.incremental.child_process import run_child_process
from torchforge.runtime.incremental.cmake_cache import finish_configure, is_cache_from_preset
from torchforge.runtime.incremental.graph import GraphTracker
from torchforge.runtime.incremental.manifest import write_manifest_alias
from torchforge.runtime.incremental.steps import StepTracker

CHECKED_BUILD_VARIABLE = "FORGE_GUARDED"
"""The environment variable that names the build directory being checked, so that child processes skip the checks."""
_NINJA_OPTIONS_WITH_VALUE = ("-j", "-k", "-l", "-d", "-w")


def main(arguments: list[str]) -> int:
    build_dir, *ninja_command = arguments
    return run_build(GraphTracker(build_dir), ninja_command)


def get_stale_reason(build_dir: str) -> str:
    """Return why `build_dir` is out of date, or "" if a build would change nothing. Write no file."""
    reason = GraphTracker(build_dir).get_reconfigure_reason()
    if reason:
        return reason.description
    return StepTracker(build_dir).get_stale_reason()


def run_build(graph: GraphTracker, ninja_command: list[str]) -> int:
    """Bring the graph up to date, run `ninja_command` if it has work to do, and return the exit code."""
    os.chdir(graph.build_dir)
    os.environ[CHECKED_BUILD_VARIABLE] = graph.build_dir
    exit_code = graph.reconfigure_if_needed()
    if exit_code:
        return exit_code
    steps = StepTracker(graph.build_dir)
    steps.invalidate_stale_outputs()
    if graph.can_ninja_regenerate():
        exit_code = _regenerate_graph(graph, steps, ninja_command)
        if exit_code:
            return exit_code

    targets = _parse_targets(ninja_command)
    if targets == {"build.ninja"}:
        return 0
    if targets == {"all"} and steps.can_skip_ninja:
        print("ninja: no work to do.")
        return 0

    ninja, *ninja_arguments = ninja_command
    build_command = [ninja, "-f", write_manifest_alias(graph.build_dir), *ninja_arguments]
    exit_code = _run_ninja(steps, build_command, builds_all="all" in targets)
    # A generator may have rewritten a source list during the build.
    if graph.can_ninja_regenerate():
        exit_code = _regenerate_graph(graph, steps, ninja_command)
        if exit_code == 0:
            exit_code = _run_ninja(steps, build_command, builds_all="all" in targets)
    return exit_code


def _parse_targets(ninja_command: list[str]) -> set[str]:
    targets = {
        argument
        for previous, argument in zip(ninja_command, ninja_command[1:])
        if not argument.startswith("-") and previous not in _NINJA_OPTIONS_WITH_VALUE
    }
    return targets or {"all"}


def _regenerate_graph(graph: GraphTracker, steps: StepTracker, ninja_command: list[str]) -> int:
    """Let ninja update only `build.ninja`, so that the steps are checked against the graph that they will run from."""
    regenerate_command = [ninja_command[0]]
    for option, value in zip(ninja_command, ninja_command[1:]):
        if option in _NINJA_OPTIONS_WITH_VALUE:
            regenerate_command += [option, value]
    regenerate_command.append("build.ninja")

    configure_stamp = f"{graph.build_dir}/forge/configure.stamp"
    previous_stamp_signature = get_file_signature(configure_stamp)
    is_preset_cache = is_cache_from_preset(graph.build_dir)
    graph.reset_future_mtimes()
    exit_code = _run_ninja(steps, regenerate_command, builds_all=False)
    if exit_code:
        return exit_code
    if get_file_signature(configure_stamp) != previous_stamp_signature:
        finish_configure(graph.build_dir, is_preset_cache=is_preset_cache)
    exit_code = graph.reconfigure_if_needed()
    if exit_code:
        return exit_code
    graph.record_ninja_regeneration()
    steps.invalidate_stale_outputs()
    return 0


def _run_ninja(steps: StepTracker, command: list[str], *, builds_all: bool) -> int:
    steps.record_build_start()
    exit_code = run_child_process(command)
    steps.record_build_results(has_built_all=builds_all and exit_code == 0)
    return exit_code
