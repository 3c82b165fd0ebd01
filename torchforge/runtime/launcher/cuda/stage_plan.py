"""The commands that nvcc would run for one source, read from `nvcc --dryrun`."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from typing import NamedTuple

from torchforge.runtime.launcher.invocation import (
    get_option_value,
    is_host_specific,
    is_simple_compile,
    remove_options,
    replace_option_values,
)

_LINE_PREFIX = "#$ "
_ASSIGNMENT = re.compile(r"(\w+)=(.*)")
_DEPENDENCY_STEP_PREFIX = "-- Filter Dependencies -- > "
_THREAD_COUNT_OPTION = re.compile(r"(-t=?|--threads=)\d+")
# Relocatable code, link-time optimization, other forms of depfile, and reports on nvcc's own steps.
_UNSUPPORTED_OPTION = re.compile(
    r"-dc|--device-c|-rdc(=true)?|--relocatable-device-code(=true)?|-dlto|--dlink-time-opt|.*code=.*lto_.*|.*-flto.*"
    r"|-M|-MM|-MMD|-MP|--generate-(nonsystem-)?dependenc.*|--dependency-target-name.*|-odir.*|--output-directory.*"
    r"|-v|--verbose|--?dryrun|--?time(=.*)?|--?fdevice-time-trace.*"
)
# Paths with only these characters are the same in a shell command and in its parsed arguments.
_SHELL_SAFE_PATH = re.compile(r"[\w./+-]+", re.ASCII)


class UnknownStagesError(Exception):
    """nvcc's commands or intermediate files have a form that the launcher does not know."""


class StageCommand(NamedTuple):
    text: str
    """The shell command, as nvcc prints it."""
    arguments: list[str]

    @classmethod
    def parse(cls, text: str) -> StageCommand:
        return cls(text, shlex.split(text))

    @property
    def program_name(self) -> str:
        return os.path.basename(self.arguments[0])

    @property
    def output_name(self) -> str:
        """The file name after `-o`, or "" for a program that has no such option."""
        return os.path.basename(get_option_value(self.arguments, "-o"))

    def get_path(self, option: str) -> str:
        """Return the intermediate file that follows `option`."""
        return _check_path(get_option_value(self.arguments, option))

    def get_assigned_path(self, option: str) -> str:
        """Return the intermediate file in the argument `option=PATH`."""
        values = (argument.partition("=")[2] for argument in self.arguments if argument.startswith(f"{option}="))
        return _check_path(next(values, ""))

    def find_path(self, suffix: str) -> str:
        """Return the only intermediate file among the arguments whose name ends with `suffix`."""
        paths = [argument for argument in self.arguments if argument.endswith(suffix)]
        if len(paths) != 1:
            raise UnknownStagesError(f"{self.program_name} has {len(paths)} arguments that end with {suffix}")
        return _check_path(paths[0])

    def replace_text(self, replacements: dict[str, str]) -> StageCommand:
        pattern = "|".join(map(re.escape, replacements))
        return StageCommand.parse(re.sub(pattern, lambda match: replacements[match[0]], self.text))


class StagePlan(NamedTuple):
    environment: dict[str, str]
    driver_output: bytes
    """nvcc's own warnings."""
    depfile: str
    preprocessors: dict[str, StageCommand]
    """By output file."""
    host_frontend: StageCommand
    """cudafe++."""
    device_compilers: list[StageCommand]
    """cicc, for each virtual architecture."""
    assemblers: list[StageCommand]
    """ptxas, for each real architecture."""
    packer: StageCommand
    """fatbinary."""
    host_compiler: StageCommand

    @property
    def stub_path(self) -> str:
        """The launch stubs that the host code includes. One of `device_compilers` writes them."""
        directory = os.path.dirname(self.host_frontend.get_path("--gen_c_file_name"))
        return f"{directory}/{self.host_frontend.get_path('--stub_file_name')}"

    @property
    def stub_compiler_index(self) -> int:
        stub_paths = [compiler.get_path("--stub_file_name") for compiler in self.device_compilers]
        if self.stub_path not in stub_paths:
            raise UnknownStagesError(f"no cicc command writes {self.stub_path}")
        return stub_paths.index(self.stub_path)


def is_supported_command(command: list[str]) -> bool:
    """Return whether the nvcc `command` is of a kind that the launcher compiles in stages."""
    sources = [argument for argument in command if argument.endswith(".cu")]
    if get_option_value(command, "-x") == "cu" and not sources:
        sources = [get_option_value(command, "-c")]
    return (
        is_simple_compile(command)
        and not is_host_specific(command)
        and len(sources) == 1
        and bool(_SHELL_SAFE_PATH.fullmatch(os.path.basename(sources[0])))
        and not any(map(_UNSUPPORTED_OPTION.fullmatch, command))
    )


def query_stage_plan(command: list[str], work_directory: str) -> StagePlan | None:
    """Return the stages of `command`, with all their outputs in `work_directory`, or None if nvcc rejects `command`."""
    # With several threads, nvcc redirects the output of each stage.
    command = remove_options(command, "-t", "--threads")
    command = [argument for argument in command if not _THREAD_COUNT_OPTION.fullmatch(argument)]
    command = replace_option_values(command, {"-o": f"{work_directory}/host.o"})
    command += ["--dryrun", "--keep", "--keep-dir", work_directory]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if result.returncode != 0:
        return None
    return parse_stage_plan(os.fsdecode(result.stdout))


def parse_stage_plan(dryrun_output: str) -> StagePlan:
    """Raise UnknownStagesError unless `dryrun_output` lists exactly the stages of an ordinary compile."""
    environment = dict(os.environ)
    driver_output = ""
    depfile = ""
    commands: dict[str, list[StageCommand]] = {
        name: [] for name in ("-E", "cudafe++", "cicc", "ptxas", "fatbinary", "-c")
    }
    for line in dryrun_output.splitlines():
        text = line.removeprefix(_LINE_PREFIX)
        assignment = _ASSIGNMENT.fullmatch(text)
        if text == line:
            driver_output += f"{line}\n"
        elif assignment:
            environment[assignment[1]] = assignment[2]
        elif text.startswith(_DEPENDENCY_STEP_PREFIX):
            depfile = text.removeprefix(_DEPENDENCY_STEP_PREFIX)
        else:
            command = _parse_command(text)
            commands[_get_stage_name(command)].append(command)

    for name in ("cudafe++", "fatbinary", "-c"):
        if len(commands[name]) != 1:
            raise UnknownStagesError(f"it lists {len(commands[name])} commands with {name}")
    plan = StagePlan(
        environment,
        os.fsencode(driver_output),
        depfile,
        {command.get_path("-o"): command for command in commands["-E"]},
        commands["cudafe++"][0],
        commands["cicc"],
        commands["ptxas"],
        commands["fatbinary"][0],
        commands["-c"][0],
    )
    _check_data_flow(plan)
    return plan


def _parse_command(text: str) -> StageCommand:
    try:
        command = StageCommand.parse(text)
    except ValueError as error:
        raise UnknownStagesError(f"a command has invalid quoting: {error}") from error
    if not command.arguments or ">" in command.arguments:
        raise UnknownStagesError("a command is empty or redirects its output")
    return command


def _get_stage_name(command: StageCommand) -> str:
    if command.program_name in ("cudafe++", "cicc", "ptxas", "fatbinary"):
        return command.program_name
    for option in ("-E", "-c"):
        if option in command.arguments:
            return option
    raise UnknownStagesError(f"it runs {command.program_name}")


def _check_data_flow(plan: StagePlan) -> None:
    """Raise UnknownStagesError unless each stage reads the output of the stage that the launcher runs before it."""
    frontends = [plan.host_frontend, *plan.device_compilers]
    ptx_paths = {compiler.get_path("-o") for compiler in plan.device_compilers}
    is_expected = (
        sorted(frontend.find_path(".ii") for frontend in frontends) == sorted(plan.preprocessors)
        and len({frontend.get_path("--module_id_file_name") for frontend in frontends}) == 1
        and all(assembler.find_path(".ptx") in ptx_paths for assembler in plan.assemblers)
        and all(assembler.get_path("-o") in plan.packer.text for assembler in plan.assemblers)
        and plan.host_frontend.get_path("--gen_c_file_name") in plan.host_compiler.arguments
        and plan.stub_compiler_index >= 0
        and not any("--device-c" in frontend.arguments for frontend in frontends)
    )
    if not is_expected:
        raise UnknownStagesError("its stages exchange other files than expected")


def _check_path(path: str) -> str:
    if not _SHELL_SAFE_PATH.fullmatch(path):
        raise UnknownStagesError(f"a command lacks an intermediate file, or has the unexpected path {path!r}")
    return path
