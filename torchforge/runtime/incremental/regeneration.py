"""The files that a finished CMake run read and wrote, from its File API reply and from `build.ninja`."""

from __future__ import annotations

import os
import subprocess
from typing import NamedTuple

from torchforge.runtime.file_api import FileApiReply, InvalidReplyError
from torchforge.runtime.files import get_mtime_ns, read_text_or_empty
from torchforge.runtime.incremental.configure_globs import ConfigureGlob, read_configure_globs
from torchforge.runtime.incremental.manifest import Edge, read_edges
from torchforge.runtime.incremental.programs import read_build_tools
from torchforge.runtime.incremental.scripts import ScriptFinder

# The files that forge's CMake modules write to the records directory.
_RECORD_NAMES = (
    "artifacts.txt",
    "configured.txt",
    "include-dirs.txt",
    "install-directories.txt",
    "ninja",
    "sources.txt",
    "tools.txt",
)


class ConfigureResult(NamedTuple):
    """The fields of the same names in `graph_state.GraphState` describe these."""

    inputs: set[str]
    regeneration_triggers: set[str]
    configured_files: set[str]
    graph_files: set[str]
    required_sources: set[str]
    generated_sources: set[str]
    globs: list[ConfigureGlob]


def read_configure_result(build_dir: str, cmake_cache: dict[str, str]) -> ConfigureResult | None:
    """Return the result of the last CMake run in `build_dir`, or None if that run left no complete graph."""
    root = cmake_cache.get("CMAKE_HOME_DIRECTORY", "")
    records_directory = f"{build_dir}/forge"
    # CMake writes the stamp first, then the manifest, then the reply.
    configure_start_ns = get_mtime_ns(f"{records_directory}/configure.stamp")
    if not root or not 0 < configure_start_ns <= get_mtime_ns(f"{build_dir}/build.ninja"):
        return None
    try:
        reply = FileApiReply(build_dir)
        listfiles = reply.read_configure_inputs()
    except InvalidReplyError:
        return None
    if get_mtime_ns(reply.index_path) < configure_start_ns or not _is_manifest_complete(build_dir, root):
        return None

    edges = list(read_edges(build_dir))
    # A phony edge without inputs only declares that its output may be missing.
    producers = {output: edge for edge in edges if edge.rule != "phony" or edge.inputs for output in edge.outputs}
    configured_lines = read_text_or_empty(f"{records_directory}/configured.txt").splitlines()
    configured_files = {os.path.normpath(path) for path in configured_lines}

    inputs = listfiles - producers.keys() - configured_files
    inputs |= _find_undeclared_inputs(inputs, build_dir, cmake_cache) - producers.keys() - configured_files
    inputs.update(tool.path for tool in read_build_tools(build_dir))
    inputs.add(cmake_cache.get("CMAKE_COMMAND", ""))

    triggers = listfiles - inputs
    for listfile in listfiles & producers.keys():
        triggers |= set(producers[listfile].inputs) - producers.keys() - {f"{records_directory}/always"}
    # The regeneration rule also depends on these files, which the reply does not list.
    triggers.add(f"{build_dir}/CMakeCache.txt")
    globs = read_configure_globs(build_dir)
    if globs:
        inputs.add(f"{build_dir}/CMakeFiles/VerifyGlobs.cmake")
        triggers.add(f"{build_dir}/CMakeFiles/cmake.verify_globs")

    return ConfigureResult(
        inputs=inputs,
        regeneration_triggers=triggers,
        configured_files=configured_files,
        graph_files=_get_graph_files(build_dir, reply),
        required_sources=_exclude_build_directory(_collect_step_inputs(edges) - producers.keys(), build_dir),
        generated_sources=_exclude_build_directory(set(producers), build_dir),
        globs=globs,
    )


def _is_manifest_complete(build_dir: str, root: str) -> bool:
    """Return whether `build.ninja` ends with CMake's last line, and ninja can load it with the files it includes."""
    if not read_text_or_empty(f"{build_dir}/build.ninja").endswith("default all\n"):
        return False
    load_command = [f"{root}/.forge/bin/ninja", "-t", "rules"]
    return subprocess.run(load_command, cwd=build_dir, capture_output=True).returncode == 0


def _find_undeclared_inputs(listfiles: set[str], build_dir: str, cmake_cache: dict[str, str]) -> set[str]:
    """Return the files that the checkout's own `listfiles` read or run."""
    root = cmake_cache["CMAKE_HOME_DIRECTORY"]
    script_finder = ScriptFinder(root, cmake_cache.get("FORGE_PACKAGE", ""))
    inputs = set()
    for listfile in listfiles:
        if listfile.startswith(f"{root}/") and not listfile.startswith((build_dir, f"{root}/.forge")):
            inputs.update(script_finder.find_listfile_inputs(listfile))
    return inputs


def _get_graph_files(build_dir: str, reply: FileApiReply) -> set[str]:
    return {
        f"{build_dir}/build.ninja",
        f"{build_dir}/CMakeFiles/rules.ninja",
        f"{build_dir}/compile_commands.json",
        *(f"{build_dir}/forge/{name}" for name in _RECORD_NAMES),
        *(directory.install_script for directory in reply.directories),
        *reply.get_file_paths(),
    }


def _collect_step_inputs(edges: list[Edge]) -> set[str]:
    return {path for edge in edges if edge.rule != "RERUN_CMAKE" for path in edge.inputs}


def _exclude_build_directory(paths: set[str], build_dir: str) -> set[str]:
    return {path for path in paths if not path.startswith(f"{build_dir}/")}
