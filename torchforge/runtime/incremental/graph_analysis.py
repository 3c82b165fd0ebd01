"""Compute the `GraphSummary` of a `build.ninja`. This is slow, so the result is stored in the `StepState`."""

from __future__ import annotations

import os
import re
import shlex

from torchforge.runtime.digest import compute_digest
from torchforge.runtime.files import read_text_or_empty
from torchforge.runtime.incremental.manifest import Edge, create_path_resolver, read_edges
from torchforge.runtime.incremental.programs import read_build_tools
from torchforge.runtime.incremental.scripts import ScriptFinder
from torchforge.runtime.incremental.step_state import GraphSummary
from torchforge.runtime.workspace import read_cmake_cache

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

_IGNORED_RULES = ("phony", "RERUN_CMAKE", "VERIFY_GLOBS", "CLEAN", "HELP")
_INCLUDE_FLAG = re.compile(r"-(?:I|isystem=?|iquote|idirafter)(.*)")


def read_command_edges(build_dir: str) -> list[Edge]:
    """Return the edges that run a build command, with each phony input replaced by the files that it stands for.

    The edges that regenerate the graph are omitted, because `GraphTracker` is responsible for them.
    """
    edges = list(read_edges(build_dir))
    phony_inputs: dict[str, list[str]] = {}
    for edge in edges:
        if edge.rule == "phony" and edge.inputs:
            phony_inputs.update(dict.fromkeys(edge.outputs, edge.inputs))

    def expand_phony_targets(paths: Iterable[str]) -> Iterator[str]:
        for path in paths:
            if path in phony_inputs:
                yield from expand_phony_targets(phony_inputs[path])
            else:
                yield path

    check_stamp = f"{build_dir}/forge/checked.stamp"
    command_edges = []
    for edge in edges:
        # CMake's built-in targets, such as `install` and `edit_cache`, have outputs that end in ".util".
        if edge.rule in _IGNORED_RULES or edge.outputs[0].endswith(".util") or edge.outputs[0] == check_stamp:
            continue
        edge.inputs = list(expand_phony_targets(edge.inputs))
        command_edges.append(edge)
    return command_edges


def summarize_graph(build_dir: str) -> GraphSummary:
    edges = read_command_edges(build_dir)
    cmake_cache = read_cmake_cache(build_dir)
    root = cmake_cache.get("CMAKE_HOME_DIRECTORY", build_dir)
    script_finder = ScriptFinder(root, cmake_cache.get("FORGE_PACKAGE", ""))
    tools = read_build_tools(build_dir)

    summary = GraphSummary()
    summary.outputs = {path for edge in edges for path in edge.outputs}
    summary.declared_inputs = {path for edge in edges for path in edge.inputs} - summary.outputs
    summary.include_dirs = _collect_include_dirs(edges, build_dir)
    missing_inputs = {path for path in summary.declared_inputs if not os.path.exists(path)}
    for edge in edges:
        step = edge.outputs[0]
        used_files = {tool.path for tool in tools if tool.role in edge.rule}
        link_arguments = _split_arguments(edge.get_variable("LINK_LIBRARIES"))
        used_files.update(argument for argument in link_arguments if argument.startswith("/"))
        # Only custom commands have this variable.
        command = edge.get_variable("COMMAND")
        if command:
            summary.input_list_digests[step] = compute_digest("\0".join(edge.inputs), 12)
            used_files.update(script_finder.find_command_inputs(command, build_dir))
            for trace_file in _find_trace_files(command):
                summary.traced_steps.add(step)
                used_files.update(read_text_or_empty(trace_file).splitlines())
        for path in used_files - summary.outputs - set(edge.inputs):
            summary.undeclared_inputs.setdefault(path, []).append(step)
        if not missing_inputs.isdisjoint(edge.inputs):
            summary.always_dirty_steps.add(step)
    return summary


def _find_trace_files(command: str) -> list[str]:
    """Return the files to which the `steps.traced` calls in `command` write the paths that they read."""
    arguments = _split_arguments(command)
    return [argument for previous, argument in zip(arguments, arguments[1:]) if previous == "steps.traced"]


def _collect_include_dirs(edges: list[Edge], build_dir: str) -> set[str]:
    """Return the include directories in the flags of `edges`, and the compiler's implicit ones."""
    directories = read_text_or_empty(f"{build_dir}/forge/include-dirs.txt").splitlines()
    distinct_flags = {edge.get_variable(name) for edge in edges for name in ("INCLUDES", "FLAGS", "flags")}
    for flags in distinct_flags:
        arguments = _split_arguments(flags)
        for argument, next_argument in zip(arguments, [*arguments[1:], ""]):
            match = _INCLUDE_FLAG.fullmatch(argument)
            if match:
                directories.append(match[1] or next_argument)
    absolute_directories = set(map(create_path_resolver(build_dir), directories))
    # GCC reports a system header by its real path if that is shorter.
    return absolute_directories | {os.path.realpath(directory) for directory in absolute_directories}


def _split_arguments(command: str) -> list[str]:
    # `shlex` is slow, and most commands have no quotes.
    if '"' not in command and "'" not in command:
        return command.split()
    try:
        return shlex.split(command)
    except ValueError:
        return command.split()
