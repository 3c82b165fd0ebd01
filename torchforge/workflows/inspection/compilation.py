"""Compile single sources for one GPU architecture or CPU variant each, using the build's compile commands."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from torchforge.backends.cmake_backend import CMakeBackend
from torchforge.backends.jobs import allocate_jobs
from torchforge.backends.ninja_runner import run_ninja
from torchforge.runtime.digest import compute_digest
from torchforge.runtime.files import get_file_signature, read_bytes_or_empty, write_if_changed
from torchforge.runtime.launcher.invocation import read_dependencies
from torchforge.tools.compile_commands import CompileCommand

HOST_TARGET = "host"
"""The target of a C++ source that is not compiled once for each CPU variant."""

# The files in the output directory of a unit.
OBJECT_FILE = "code.o"
COMPILER_OUTPUT_FILE = "report.txt"
_DEPFILE = "code.d"

_REMOVED_OPTIONS_WITH_VALUE = ("-o", "-MT", "-MF", "-gencode", "--generate-code")
# The inspected code should be that of a release, so debug and sanitizer flags are removed too.
_REMOVED_FLAG = re.compile(r"-c|-MD|-G|-g\d?|-f(no-)?sanitize.*|-Werror(=.*)?|(-gencode|--generate-code)=.*")
_INCLUDE_OPTIONS = ("-I", "-isystem", "-iquote")
_ABSOLUTE_PATH_ARGUMENT = re.compile(r"(?P<option>-I|-isystem=?|-iquote|)(?P<path>/.*)")
_INPUT_DIGEST_LENGTH = 12


class InspectedUnit(NamedTuple):
    """One source, compiled for one target."""

    source: str
    target: str
    """A GPU architecture such as `sm_90`, a CPU variant such as `AVX2`, or `HOST_TARGET`."""
    command: CompileCommand
    baseline_root: Path | None = None
    """A checkout of the baseline commit that provides the source and its headers, or None for the working tree."""

    @property
    def is_cuda(self) -> bool:
        return is_cuda_source(self.source)

    def get_output_directory(self, work_directory: Path) -> Path:
        revision_name = "before" if self.baseline_root else "after"
        return work_directory / revision_name / self.source / self.target

    def list_inputs(self, work_directory: Path) -> list[Path]:
        """Return the files that the last compilation of this unit read."""
        depfile = self.get_output_directory(work_directory) / _DEPFILE
        return [Path(path) for path in read_dependencies(str(depfile))]


def is_cuda_source(path: str) -> bool:
    return path.endswith(".cu")


def get_commands_by_target(source: str, commands: Sequence[CompileCommand]) -> dict[str, CompileCommand]:
    """Index `commands`, which all compile `source`, by GPU architecture or CPU variant."""
    commands_by_target = {}
    for command in commands:
        targets = _get_gpu_architectures(command) if is_cuda_source(source) else [_get_cpu_variant(command)]
        for target in targets:
            commands_by_target[target] = command
    return commands_by_target


def compile_units(backend: CMakeBackend, work_directory: Path, units: Sequence[InspectedUnit]) -> None:
    """Compile those of `units` that are out of date, with ninja.

    Each output directory receives the object file and the compiler's output, and for CUDA also the PTX.
    """
    lines = [
        "rule compile",
        "  command = $shell_command",
        "  description = Compiling $label",
        "  depfile = $depfile_path",
    ]
    object_files = []
    for unit in units:
        output_directory = unit.get_output_directory(work_directory)
        object_file = str(output_directory / OBJECT_FILE)
        object_files.append(object_file)
        source_file = (unit.baseline_root or backend.root) / unit.source
        label = f"{unit.source} ({unit.target})"
        if unit.baseline_root:
            label = f"{unit.source} ({unit.target}, before)"
        shell_command = _create_shell_command(backend.root, unit, source_file, output_directory)
        lines += [
            f"build {_escape_for_ninja(object_file)}: compile {_escape_for_ninja(str(source_file))}",
            f"  label = {_escape_for_ninja(label)}",
            f"  shell_command = {_escape_for_ninja(shell_command)}",
            f"  depfile_path = {_escape_for_ninja(str(output_directory / _DEPFILE))}",
        ]
    write_if_changed(work_directory / "build.ninja", "\n".join(lines) + "\n")
    configuration, jobs = allocate_jobs(replace(backend.configuration, farm=None), None, backend.reporter)
    # A separate build directory keeps the logs and timings of these compilations apart from those of the build.
    configuration = replace(configuration, build_dir=work_directory)
    configuration.records_directory.mkdir(exist_ok=True)
    run_ninja(configuration, work_directory, object_files, jobs, backend.reporter)


def _get_gpu_architectures(command: CompileCommand) -> list[str]:
    """Return the architectures for which `command` generates machine code, as opposed to PTX only."""
    codes = [argument.rpartition("code=")[2] for argument in command.arguments if "arch=compute_" in argument]
    return re.findall(r"\bsm_[0-9]+[af]?\b", " ".join(codes))


def _get_cpu_variant(command: CompileCommand) -> str:
    match = re.search(r"-DCPU_CAPABILITY=(\w+)", " ".join(command.arguments))
    if not match:
        return HOST_TARGET
    return match[1]


def _create_shell_command(root: Path, unit: InspectedUnit, source_file: Path, output_directory: Path) -> str:
    compiler = unit.command.arguments[0]
    flags = _get_reusable_flags(unit.command)
    if unit.baseline_root:
        flags = _add_baseline_include_directories(flags, root, unit.baseline_root)
    if unit.is_cuda:
        virtual_architecture = unit.target.replace("sm", "compute")
        flags += [f"-gencode=arch={virtual_architecture},code={unit.target}", "-cubin", "-lineinfo"]
        flags += ["-Xptxas=-v", "--keep", f"--keep-dir={output_directory}"]
    else:
        flags.append("-c")
        if not _is_optimized(flags):
            flags.append("-O2" if unit.target == HOST_TARGET else "-O3")
    object_file = str(output_directory / OBJECT_FILE)
    flags += ["-MD", "-MT", object_file, "-MF", str(output_directory / _DEPFILE), "-o", object_file]
    compile_command = shlex.join([compiler, *flags, str(source_file)])

    # ninja compares only modification times, and would miss a source or compiler that an older file replaced.
    # It does rerun a command whose text has changed, so the text includes a digest of both.
    input_digest = compute_digest(
        read_bytes_or_empty(source_file) + get_file_signature(compiler).encode(), _INPUT_DIGEST_LENGTH
    )
    output_file = shlex.quote(str(output_directory / COMPILER_OUTPUT_FILE))
    quoted_directory = shlex.quote(str(output_directory))
    return " && ".join(
        [
            f": {input_digest}",
            f"cd {shlex.quote(str(unit.command.directory))}",
            f"{{ {compile_command} > {output_file} 2>&1 || {{ cat {output_file}; false; }}; }}",
            f"rm -f {quoted_directory}/*.ii {quoted_directory}/*.cudafe1.*",
        ]
    )


def _get_reusable_flags(command: CompileCommand) -> list[str]:
    """Return the arguments of `command` without its compiler, source, outputs, architectures and debug flags."""
    flags = []
    for previous_argument, argument in pairwise(command.arguments):
        if argument in _REMOVED_OPTIONS_WITH_VALUE or previous_argument in _REMOVED_OPTIONS_WITH_VALUE:
            continue
        if argument != str(command.file) and not _REMOVED_FLAG.fullmatch(argument):
            flags.append(argument)
    return flags


def _is_optimized(flags: Sequence[str]) -> bool:
    levels = [flag for flag in flags if re.fullmatch(r"-O\w?", flag)]
    return bool(levels) and levels[-1] != "-O0"


def _add_baseline_include_directories(flags: Sequence[str], root: Path, baseline_root: Path) -> list[str]:
    """Return `flags` with each include directory under `root` preceded by its counterpart under `baseline_root`.

    The original directory stays, because only it has the generated headers.
    """
    new_flags = []
    for previous_flag, flag in pairwise(["", *flags]):
        match = _ABSOLUTE_PATH_ARGUMENT.fullmatch(flag)
        if match and Path(match["path"]).is_relative_to(root):
            baseline_directory = baseline_root / Path(match["path"]).relative_to(root)
            if match["option"] and baseline_directory.is_dir():
                new_flags.append(f"{match['option']}{baseline_directory}")
            elif previous_flag in _INCLUDE_OPTIONS and baseline_directory.is_dir():
                # The option is a separate argument and was already added. Repeat it for the original directory.
                new_flags += [str(baseline_directory), previous_flag]
        new_flags.append(flag)
    return new_flags


def _escape_for_ninja(text: str) -> str:
    return re.sub(r"[$ :]", r"$\g<0>", text)
