"""usage: run.py incremental.standalone BUILD_DIR [NINJA [NINJA_ARGUMENT...]]

The entry point of the incremental build checks for a build without forge.

`cmake --build` runs it with NINJA, through the wrapper script that replaces ninja. A ninja that was started directly
runs it without NINJA, as its first step.
"""

from __future__ import annotations

import os
import sys

from torchforge.runtime.files import get_file_signature, touch_file
from torchforge.runtime.incremental.build import CHECKED_BUILD_VARIABLE, run_build
from torchforge.runtime.incremental.child_process import run_child_process
from torchforge.runtime.incremental.dry_run import prepare_dry_run
from torchforge.runtime.incremental.graph import GraphTracker
from torchforge.runtime.incremental.steps import StepTracker
from torchforge.runtime.locks import acquire_lock


def main(arguments: list[str]) -> int:
    build_dir, *ninja_command = arguments
    if not os.path.exists(build_dir) or not os.path.samefile(build_dir, "."):
        sys.exit(
            f"forge: error: This build directory was moved or copied from {build_dir}. "
            "Run `cmake --preset NAME --fresh`."
        )
    # A preset cannot unset an environment variable, so it makes these empty.
    for name in os.environ.get("FORGE_UNSET", "").split():
        if os.environ.get(name) == "":
            del os.environ[name]

    graph = GraphTracker(build_dir)
    if not ninja_command:
        return _run_as_first_step(graph)
    with acquire_lock(f"{graph.root}/.forge/lock", _print_lock_holder):
        # The previous holder of the lock may have changed the state.
        graph = GraphTracker(build_dir)
        if not _is_dry_run(ninja_command):
            return run_build(graph, ninja_command)
        dry_run = prepare_dry_run(graph)
    if dry_run.reconfigure_step:
        print(dry_run.reconfigure_step, flush=True)
    ninja, *ninja_arguments = ninja_command
    return run_child_process([ninja, "-f", dry_run.manifest_path, *ninja_arguments])


def _print_lock_holder(holder_pid: str) -> None:
    print(f"Waiting for process {holder_pid}.", flush=True)


def _is_dry_run(ninja_command: list[str]) -> bool:
    """Return whether `ninja_command` has `-n`, alone or combined with `-v`."""
    return any(argument.startswith("-") and argument.strip("-v") == "n" for argument in ninja_command)


def _run_as_first_step(graph: GraphTracker) -> int:
    """Run the checks inside a running ninja. Nothing runs after that ninja, so the next build records its results."""
    build_dir = graph.build_dir
    os.environ[CHECKED_BUILD_VARIABLE] = build_dir
    loaded_files = [f"{build_dir}/build.ninja", f"{build_dir}/.ninja_log"]
    loaded_signatures = [get_file_signature(path) for path in loaded_files]
    exit_code = graph.reconfigure_if_needed()
    if exit_code:
        return exit_code
    graph.reset_future_mtimes()
    steps = StepTracker(build_dir)
    steps.invalidate_stale_outputs()
    steps.record_build_start()
    if [get_file_signature(path) for path in loaded_files] != loaded_signatures:
        # `build.ninja` depends on this stamp, so ninja regenerates the graph and loads both files again.
        touch_file(f"{build_dir}/forge/checked.stamp")
    return 0
