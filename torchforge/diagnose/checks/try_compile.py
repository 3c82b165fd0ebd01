"""Run compiler commands in a temporary directory, with the flags and the environment of the build."""

import json
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from torchforge.common.files import glob_sorted
from torchforge.diagnose.catalog import format_evidence
from torchforge.discovery.cache import run_cached_probe
from torchforge.resolve.plan import Plan
from torchforge.settings.variables import BUILD_ENVIRONMENT_VARIABLES
from torchforge.tools.process import Command, run_captured

PROBES_DIRECTORY = Path(__file__).with_name("probes")
CMAKE_FLAG_OPTIONS = {"CFLAGS": "CMAKE_C_FLAGS", "CXXFLAGS": "CMAKE_CXX_FLAGS", "CUDAFLAGS": "CMAKE_CUDA_FLAGS"}
"""CMake reads each of these environment variables only if the corresponding option is not set."""

_CACHE_KEY_VARIABLES = (
    *BUILD_ENVIRONMENT_VARIABLES,
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "COMPILER_PATH",
    "GCC_EXEC_PREFIX",
)
# Installing or upgrading a package with headers, such as the C library, modifies these directories.
_SYSTEM_INCLUDE_DIRECTORIES = (Path("/usr/include"), Path("/usr/include/c++"))
_COMMAND_TIMEOUT_SECONDS = 300
_MAX_ERROR_LINES = 4
_MAX_ERROR_LINE_LENGTH = 300


def get_compiler_flags(plan: Plan, variable: str) -> list[str]:
    """Return the flags for the environment `variable` (such as CXXFLAGS), including those set as CMake options."""
    options = plan.settings.options
    option_name = CMAKE_FLAG_OPTIONS.get(variable, "")
    text = plan.settings.environment.get(variable, "")
    if option_name in options:
        text = options[option_name].value
    build_type_option = options.get(f"{option_name}_{plan.build_type.upper()}")
    if build_type_option:
        text += f" {build_type_option.value}"
    if variable == "TORCH_NVCC_FLAGS":
        text = text.replace(";", " ")
    return split_flags(text)


def get_linker_flags(plan: Plan, target_type: str) -> list[str]:
    """Return the linker flags for `target_type`, which is `SHARED`, `MODULE` or `EXE`."""
    options = plan.settings.options
    option_name = f"CMAKE_{target_type}_LINKER_FLAGS"
    text = plan.settings.environment.get("LDFLAGS", "")
    if option_name in options:
        text = options[option_name].value
    for extra_option in (f"{option_name}_{plan.build_type.upper()}", "CMAKE_CXX_STANDARD_LIBRARIES"):
        if extra_option in options:
            text += f" {options[extra_option].value}"
    return split_flags(text)


def split_flags(text: str) -> list[str]:
    """Split `text` as a shell does, or at whitespace if it has an unclosed quote."""
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()


def try_compile(
    commands: Sequence[Command],
    plan: Plan,
    environ: Mapping[str, str],
    input_files: Iterable[Path] = (),
    sources: Mapping[str, str] | None = None,
) -> str:
    """Run `commands` in order, and return the output of the first that fails, or an empty string if all succeed.

    `sources` maps file names to text that is written into the working directory first.

    A success is cached until a program, one of `input_files`, a flag or a relevant variable changes. A failure is not
    cached, because its fix may change none of those.
    """
    environment = {name: value for name, value in environ.items() if name not in BUILD_ENVIRONMENT_VARIABLES}
    environment |= {**plan.settings.environment, "LC_ALL": "C"}
    program_names = [*(command[0] for command in commands), "as", "ld"]
    program_paths = [shutil.which(name, path=environ.get("PATH")) for name in program_names]
    cache_key = json.dumps([commands, sources, [environment.get(name) for name in _CACHE_KEY_VARIABLES]], default=str)
    cache_files = [
        *(Path(path) for path in program_paths if path),
        *input_files,
        *glob_sorted(PROBES_DIRECTORY, "*"),
        *_SYSTEM_INCLUDE_DIRECTORIES,
    ]
    error_output = ""

    def run_probe() -> bool:
        nonlocal error_output
        error_output = _run_commands(commands, environment, sources or {})
        return not error_output

    run_cached_probe(cache_key, cache_files, run_probe)
    return error_output


def extract_errors(output: str) -> str:
    """Return a few lines of a compiler's `output`. Long output starts at the first error, after any include chain."""
    lines = [line[:_MAX_ERROR_LINE_LENGTH] for line in output.splitlines() if line.strip()]
    if len(lines) > _MAX_ERROR_LINES:
        error_index = next((index for index, line in enumerate(lines) if re.search(r"\berror\b|undefined", line)), 0)
        lines = lines[error_index:]
    return format_evidence(lines, max_lines=_MAX_ERROR_LINES)


def _run_commands(commands: Sequence[Command], environment: Mapping[str, str], sources: Mapping[str, str]) -> str:
    with tempfile.TemporaryDirectory(prefix="forge-probe-") as directory:
        for name, text in sources.items():
            Path(directory, name).write_text(text, encoding="utf-8")
        for command in commands:
            result = run_captured(command, cwd=Path(directory), env=environment, timeout=_COMMAND_TIMEOUT_SECONDS)
            if not result.ok:
                return result.output or f"{command[0]} exited with status {result.status}"
    return ""
