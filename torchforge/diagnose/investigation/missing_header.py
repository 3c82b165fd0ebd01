"""Check whether a header that the compiler did not find exists in a directory that the build knows."""

import os
import re
import shlex
from dataclasses import replace
from pathlib import Path

from torchforge.diagnose.catalog import create_finding
from torchforge.diagnose.explain.refinement import Diagnosis
from torchforge.runtime.workspace import read_cmake_cache
from torchforge.tools import compile_commands

_INCLUDE_OPTION = re.compile(r' (?:-I ?|-isystem[ =]?|-iquote ?|-idirafter ?)((?:"(?:\\.|[^"\\])*"|\\.|[^\s"\'\\]+)+)')
_TARGET_NAME = re.compile(r"CMakeFiles/([^/]+)\.dir/")


def check_missing_header(build_dir: Path, diagnosis: Diagnosis) -> Diagnosis:
    """Return `diagnosis`, corrected or confirmed by the compile commands. A step of another build is left unchanged."""
    header = diagnosis.facts["header"]
    failed_object = diagnosis.step_title.rpartition(" ")[2]
    commands = [entry.get("command", "") for entry in compile_commands.iter_entries(build_dir)]
    failed_commands = [command for command in commands if failed_object and f" -o {failed_object} " in command]
    if not failed_commands:
        return diagnosis

    evidence = diagnosis.finding.evidence
    directory = _find_header_directory(build_dir, header, _parse_include_directories(failed_commands))
    if directory:
        finding = create_finding("header-not-found/exists", evidence, header=header, directory=directory)
        return diagnosis.with_verified_finding(finding)
    cache = read_cmake_cache(build_dir)
    cached_directories = [path for name in cache if "INCLUDE" in name.upper() for path in cache[name].split(";")]
    directory = _find_header_directory(build_dir, header, [*_parse_include_directories(commands), *cached_directories])
    if directory:
        target = _TARGET_NAME.search(failed_object)
        finding = create_finding(
            "target-lacks-include-dir",
            evidence,
            header=header,
            directory=directory,
            target=target[1] if target else failed_object,
            assignment=f"CPATH={shlex.quote(directory)}",
        )
        return diagnosis.with_verified_finding(finding)
    diagnosis = diagnosis.with_evidence(f"No include directory of any target contains {header}.")
    return replace(diagnosis, assumes_absent_header=False)


def _parse_include_directories(commands: list[str]) -> list[str]:
    # Splitting thousands of whole commands with shlex takes seconds.
    quoted_directories = dict.fromkeys(path for command in commands for path in _INCLUDE_OPTION.findall(command))
    return ["".join(shlex.split(path)) for path in quoted_directories]


def _find_header_directory(build_dir: Path, header: str, directories: list[str]) -> str:
    paths = (os.path.join(build_dir, directory) for directory in directories if directory)
    return next((os.path.normpath(path) for path in paths if os.path.isfile(os.path.join(path, header))), "")
