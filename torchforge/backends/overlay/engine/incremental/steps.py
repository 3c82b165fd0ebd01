"""Selects the units that are compiled incrementally, and prepares their next compile in the background."""

from __future__ import annotations

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from torchforge.backends.overlay.engine.analysis.changes import EDITED, NEW
from torchforge.backends.overlay.engine.compile_plan import CompilePlan, CompileUnit
from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.backends.overlay.engine.incremental.state import IncrementalState
from torchforge.backends.overlay.engine.ninja_file import OverlayStep
from torchforge.runtime.digest import compute_json_digest
from torchforge.runtime.files import get_file_signature, get_mtime_ns
from torchforge.runtime.launcher.invocation import has_auxiliary_outputs
from torchforge.runtime.workspace import get_package_copy_path

_SCRIPT = "backends/overlay/engine/support/run_incremental.py"
_UNSUPPORTED_FLAG_PREFIXES = ("-include", "-imacros", "@", "-fsanitize", "-flto", "-fno-function-", "-fno-data-")
_MAX_PREPARED_OBJECTS = 2
_MIN_PREPARED_HEADER_COUNT = 300
"""A source with fewer headers precompiles them in a moment when it needs them."""


def supports_incremental_compile(plan: CompilePlan, unit: CompileUnit, command: list[str]) -> bool:
    """Return whether `unit`, which FORGE_CLANG compiles with `command`, is an edited source without optimization."""
    if unit.is_base_version or plan.source_reasons[unit.path] not in (EDITED, NEW):
        return False
    launcher = plan.config.get_list("FORGE_CLANG_LAUNCHER")
    return (
        unit.path not in plan.context.tree.generated_files
        and any(setting.startswith("FORGE_PRECOMPILE=") for setting in launcher)
        and {flag for flag in command if flag.startswith("-O")} == {"-O0"}
        and not any(flag.startswith(_UNSUPPORTED_FLAG_PREFIXES) for flag in command)
        and not has_auxiliary_outputs(command)
    )


def create_incremental_command(
    config: OverlayConfig, prefix: list[str], command: list[str], edited_headers: Sequence[Path]
) -> list[str]:
    """Return the step's command for the compiler `command`. `prefix` is a variable assignment and the launcher."""
    assignment, *launcher = prefix
    # A new header can hide one that the reference was compiled with.
    context_key = compute_json_digest(
        [config.cache_key, get_file_signature(command[0]), list(map(str, edited_headers))]
    )
    return [assignment, *_get_script_command(config), "compile", context_key, str(len(launcher)), *launcher, *command]


def start_background_preparation(
    config: OverlayConfig, steps: Sequence[OverlayStep], environment: Mapping[str, str]
) -> None:
    """Start precompiling the preambles of the most recently edited sources, without waiting for the result."""
    script_command = _get_script_command(config)
    incremental_steps = [step for step in steps if script_command[-1] in step.command]
    incremental_steps.sort(key=lambda step: -get_mtime_ns(step.source))
    object_paths = [step.output for step in incremental_steps[:_MAX_PREPARED_OBJECTS]]
    object_paths = [path for path in object_paths if _needs_preparation(config, path)]
    if object_paths:
        subprocess.run(
            [*script_command, "prepare", *object_paths],
            cwd=config.work_directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            check=False,
        )


def _needs_preparation(config: OverlayConfig, object_path: str) -> bool:
    state = IncrementalState(config.work_directory, object_path)
    reference = state.load_reference() if state.read_method() == "ordinary" else None
    if reference is None or len(reference.header_signatures) < _MIN_PREPARED_HEADER_COUNT:
        return False
    return not state.get_preamble_path(reference).exists()


def _get_script_command(config: OverlayConfig) -> list[str]:
    """Return a command that is the same under forge and under `cmake --build`."""
    return [config.get_value("FORGE_PYTHON"), "-E", "-S", str(get_package_copy_path(config.root) / _SCRIPT)]
