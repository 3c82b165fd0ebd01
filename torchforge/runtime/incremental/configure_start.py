"""usage: run.py incremental.configure_start ROOT PACKAGE BUILD_DIR LAUNCHER LINKER_FLAGS KIND=PROGRAM...

Record the sources and the build tools at the start of a configure, before the checkout's globs run. KIND is a language
(C, CXX or CUDA) for a compiler, and the role of a `BuildTool` for any other program.

If a compiler was replaced since forge wrote the preset, the compiler cache key in the preset is out of date. In that
case, print a suffix for that key.
"""

from __future__ import annotations

import os
from collections import namedtuple

from torchforge.runtime import disk_cache
from torchforge.runtime.digest import compute_digest
from torchforge.runtime.file_api import remove_corrupt_reply_files
from torchforge.runtime.files import write_atomically, write_if_changed
from torchforge.runtime.incremental.programs import BuildTool, find_driver_programs, resolve_programs, write_build_tools
from torchforge.runtime.incremental.source_scanner import SourceScanner
from torchforge.runtime.snapshot import compute_file_digest

_SUBPROGRAMS_BY_LANGUAGE = {"C": ("cc1", "as"), "CXX": ("cc1plus", "as"), "CUDA": ("cc1plus",)}
# These launchers do not affect the content of an object file.
_TRANSPARENT_LAUNCHERS = ("ccache", "sccache")
_COMPILERS_FORMAT_VERSION = "2"

_ProgramArgument = namedtuple("_ProgramArgument", ["kind", "path"])


def main(arguments: list[str]) -> None:
    root, package, build_dir, launcher, linker_flags, *program_arguments = arguments
    remove_corrupt_reply_files(build_dir)
    scanner = SourceScanner(root, package)
    write_atomically(f"{build_dir}/forge/sources.txt", "".join(f"{path}\n" for path in sorted(scanner.find_sources())))
    write_if_changed(f"{build_dir}/forge/revision.txt", scanner.read_revision(root) + "\n")

    programs = []
    for argument in program_arguments:
        kind, _, path = argument.partition("=")
        if path:
            programs.append(_ProgramArgument(kind, path))
    compile_tools = _find_compile_tools(programs, launcher)
    write_build_tools(build_dir, compile_tools + _find_link_tools(programs, linker_flags))
    print(_get_cache_key_suffix(root, repr((launcher, program_arguments)), compile_tools), end="")


def _find_compile_tools(programs: list[_ProgramArgument], launcher: str) -> list[BuildTool]:
    tools = []
    for program in programs:
        if program.kind in _SUBPROGRAMS_BY_LANGUAGE:
            paths = find_driver_programs(program.path, _SUBPROGRAMS_BY_LANGUAGE[program.kind])
            tools += [BuildTool(f"{program.kind}_COMPILER", path) for path in paths]
    # `launcher` is a CMake list: forge's launcher, "--", and then the launcher that it calls, if any.
    inner_launcher = launcher.partition(";--;")[2].partition(";")[0]
    for path in resolve_programs([inner_launcher]):
        if os.path.basename(path) not in _TRANSPARENT_LAUNCHERS:
            tools.append(BuildTool("CXX_COMPILER", path))
    return tools


def _find_link_tools(programs: list[_ProgramArgument], linker_flags: str) -> list[BuildTool]:
    """Return the linker that the C++ compiler selects for `linker_flags`, and the `programs` that are not compilers."""
    selection_flags = [flag for flag in linker_flags.replace(";", " ").split() if flag.startswith(("-fuse-ld=", "-B"))]
    linker_name = "ld"
    for flag in selection_flags:
        if flag.startswith("-fuse-ld="):
            linker_name = f"ld.{flag.removeprefix('-fuse-ld=')}"
    tools = []
    for program in programs:
        if program.kind == "CXX":
            paths = find_driver_programs(program.path, [linker_name], selection_flags)
            tools += [BuildTool("_LINKER", path) for path in paths]
        elif program.kind not in _SUBPROGRAMS_BY_LANGUAGE:
            tools += [BuildTool(program.kind, path) for path in resolve_programs([program.path])]
    return tools


def _get_cache_key_suffix(root: str, preset_key: str, compile_tools: list[BuildTool]) -> str:
    """Return a digest of `compile_tools` if they differ from those of the first configure with `preset_key`, or ""."""
    current_digests = " ".join(compute_file_digest(tool.path) for tool in compile_tools)
    # The record is outside the build directory, because the presets outlive that.
    record_path = f"{root}/.forge/compilers.record"
    first_digests = disk_cache.load_entry(record_path, _COMPILERS_FORMAT_VERSION) or {}
    if preset_key not in first_digests:
        disk_cache.save_entry(record_path, _COMPILERS_FORMAT_VERSION, {**first_digests, preset_key: current_digests})
        return ""
    if first_digests[preset_key] == current_digests:
        return ""
    return compute_digest(current_digests, 8)
