"""Builds the selected sources with debug information, and creates the debugger's command line."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from torchforge.backends.build_python import get_child_python
from torchforge.backends.factory import require_cmake_backend
from torchforge.backends.interface import Backend, BuildOptions
from torchforge.common.errors import ForgeError, UsageError
from torchforge.common.files import glob_sorted
from torchforge.presets.tuning import TuningChange
from torchforge.project.child_process import locate_program
from torchforge.project.project import Project
from torchforge.project.source_selection import find_operator_sources, resolve_compiled_sources
from torchforge.resolve.configuration import Configuration
from torchforge.tools import git
from torchforge.tools.compile_commands import find_objects_by_source
from torchforge.workflows.debugging.breakpoints import resolve_breakpoint
from torchforge.workflows.programs import require_cuda_program
from torchforge.workflows.worktrees.revisions import find_base_commit, list_modified_paths

_MAX_EDITED_SOURCES = 40
_MAX_SHEBANG_LENGTH = 4096


@dataclass(frozen=True)
class DebugRequest:
    command: Sequence[str]
    files: Sequence[str]
    operators: Sequence[str]
    breakpoints: Sequence[str]
    gdb_commands: Sequence[str]
    use_cuda_gdb: bool
    is_batch: bool


class DebuggerLaunch(NamedTuple):
    debug_info_files: list[str]
    command: list[str]
    environment: dict[str, str]


def prepare_debugger_launch(project: Project, request: DebugRequest, cwd: Path) -> DebuggerLaunch:
    """Build for `request`, whose paths are relative to `cwd`, and return how to start the debugger."""
    with project.ensure_configured() as backend:
        debugger = _find_debugger(backend.configuration, request)
        if request.files or request.operators:
            cause = f"--file and --op set per-file flags in a preset, and {project.root} has no presets."
            require_cmake_backend(backend, UsageError("usage", cause, fix="Make its own build compile with -g."))
        debug_info_files = []
        # Breakpoints and edited files are mapped to sources through the compilation database.
        if backend.update_compile_database():
            request = _resolve_breakpoints(backend, request, cwd)
            debug_info_files = _select_debug_info_files(backend, request, cwd)
            backend = _enable_debug_info(project, backend, request, debug_info_files)
        backend.build(BuildOptions(skip_import_check=True))
    return _create_launch(backend, debugger, debug_info_files, request, cwd)


def _find_debugger(configuration: Configuration, request: DebugRequest) -> str:
    if request.use_cuda_gdb:
        if not configuration.dependencies["cuda"]:
            cause = f"--cuda needs a CUDA build, and {configuration.preset} has no toolkit."
            raise ForgeError("cuda-not-found", cause, fix="Configure a preset with an architecture, such as -sm90.")
        return require_cuda_program(configuration, "cuda-gdb")
    debugger = shutil.which("gdb")
    if debugger is None:
        raise ForgeError("tool-missing", "gdb is not on PATH.", fix="Install it.")
    return debugger


def _resolve_breakpoints(backend: Backend, request: DebugRequest, cwd: Path) -> DebugRequest:
    """Return `request` with its breakpoints in gdb's form, and with their sources added to its files."""
    locations = [resolve_breakpoint(backend, argument, cwd) for argument in request.breakpoints]
    breakpoint_sources = [str(location.source) for location in locations if location.source]
    return replace(
        request,
        files=[*request.files, *breakpoint_sources],
        breakpoints=[location.gdb_location for location in locations],
    )


def _select_debug_info_files(backend: Backend, request: DebugRequest, cwd: Path) -> list[str]:
    """Return the sources that `request` selects and those that the branch edits, relative to the checkout."""
    operator_sources = find_operator_sources(backend.configuration, request.operators, backend.reporter)
    if not request.use_cuda_gdb:
        # nvcc is slow, and gdb cannot stop in device code.
        operator_sources = [source for source in operator_sources if not source.endswith(".cu")]
    paths = [*request.files, *operator_sources, *_find_edited_sources(backend)]
    return sorted(set(resolve_compiled_sources(backend.configuration, cwd, paths)))


def _find_edited_sources(backend: Backend) -> list[str]:
    """Return the compiled sources that differ from upstream, or none if there are too many to recompile."""
    root = backend.root
    if not git.resolve_commit(root, "HEAD"):
        return []
    edited_paths = {root / path for path in list_modified_paths(root, find_base_commit(root, None))}
    sources = [str(source) for source in find_objects_by_source(backend.configuration.build_dir, edited_paths)]
    if len(sources) > _MAX_EDITED_SOURCES:
        backend.reporter.log_info(
            f"Your branch changes {len(sources)} sources, so only those that you specify get debug information."
        )
        return []
    return sources


def _enable_debug_info(project: Project, backend: Backend, request: DebugRequest, sources: list[str]) -> Backend:
    """Add `sources` to the preset's debug lists, and return the reconfigured back end. The caller holds the lock."""
    device_sources = [source for source in sources if request.use_cuda_gdb and source.endswith(".cu")]
    variables = backend.configuration.variables
    file_lists = TuningChange(debug_info=sources, device_debug=device_sources).apply_to(variables)
    defines = {name: value for name, value in file_lists.items() if variables.get(name, "") != value}
    if defines:
        project.reporter.log_info(f"With debug information until `forge build --reset-files`: {', '.join(sources)}")
    with project.ensure_configured(defines=defines) as reconfigured_backend:
        return reconfigured_backend


def _create_launch(
    backend: Backend, debugger: str, debug_info_files: list[str], request: DebugRequest, cwd: Path
) -> DebuggerLaunch:
    environment = backend.get_child_environment()
    program = locate_program(request.command[0], backend.configuration.python.path, cwd, environment)
    python = get_child_python(environment, backend.configuration.python.path)
    debuggee_command = [*_read_interpreter(program, python), program, *request.command[1:]]
    # The sanitizer runtime is for the debuggee, and gdb itself must not load it.
    preloaded_libraries = environment.pop("LD_PRELOAD", "")
    for name in ("ASAN_OPTIONS", "UBSAN_OPTIONS"):
        if name in environment:
            environment[name] = f"abort_on_error=1 {environment[name]}"

    command = [debugger, "-q"]
    # `_get_gdb_commands` replaces the checkout's .gdbinit.
    command += ["-iex", "set auto-load local-gdbinit off"]
    # CPython's gdb script provides `py-bt`.
    command += ["-iex", f"add-auto-load-safe-path {os.path.realpath(debuggee_command[0])}-gdb.py"]
    if request.is_batch:
        command.append("-batch")
    for gdb_command in _get_gdb_commands(backend.root, request, preloaded_libraries):
        command += ["-ex", gdb_command]
    return DebuggerLaunch(debug_info_files, [*command, "--args", *debuggee_command], environment)


def _read_interpreter(program: str, python: Path) -> list[str]:
    """Return the interpreter command of a script such as `pytest`, because gdb starts only binary executables."""
    with open(program, "rb") as file:
        first_line = file.readline(_MAX_SHEBANG_LENGTH)
        second_line = file.readline(_MAX_SHEBANG_LENGTH)
    if not first_line.startswith(b"#!"):
        return []
    # The console scripts of a Python environment may start with a line for sh.
    if b"python" in first_line or (Path(program).parent == python.parent and b"python" in second_line):
        return [str(python)]
    return [argument.decode(errors="surrogateescape") for argument in first_line[2:].strip().split(maxsplit=1)]


def _get_gdb_commands(root: Path, request: DebugRequest, preloaded_libraries: str) -> list[str]:
    # Breakpoints must be pending, because `import torch` loads the libraries long after they are set.
    commands = ["set breakpoint pending on", "set print thread-events off"]
    commands += [f"source {script}" for script in glob_sorted(root, "tools/gdb/*.py")]
    if preloaded_libraries:
        commands.append(f"set environment LD_PRELOAD {preloaded_libraries}")
    commands += [f"break {location}" for location in request.breakpoints]
    if request.breakpoints or request.is_batch:
        commands.append("run")
    if request.gdb_commands:
        commands += request.gdb_commands
    elif request.is_batch:
        commands.append("backtrace")
    return commands
