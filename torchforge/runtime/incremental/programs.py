"""The programs that build steps run without declaring them: compilers, linkers, and the programs that those start."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections import namedtuple

from torchforge.runtime.files import read_bytes_if_readable, read_text_or_empty, write_atomically

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

_NVCC_SUBPROGRAMS = ("cudafe++", "fatbinary", "ptxas", "../nvvm/bin/cicc")
_MAX_WRAPPER_SCRIPT_BYTES = 2**16

BuildTool = namedtuple("BuildTool", ["role", "path"])
"""A program. Its `role`, such as "CXX_COMPILER", is a substring of the names of the ninja rules that use it."""


def write_build_tools(build_dir: str, tools: Iterable[BuildTool]) -> None:
    write_atomically(f"{build_dir}/forge/tools.txt", "".join(f"{tool.role} {tool.path}\n" for tool in tools))


def read_build_tools(build_dir: str) -> list[BuildTool]:
    tools = []
    for line in read_text_or_empty(f"{build_dir}/forge/tools.txt").splitlines():
        role, _, path = line.partition(" ")
        tools.append(BuildTool(role, path))
    return tools


def find_driver_programs(driver: str, subprogram_names: Iterable[str], flags: Sequence[str] = ()) -> list[str]:
    """Return the paths of the compiler `driver` and of those of `subprogram_names`, such as `cc1plus`, that it has."""
    programs = [driver]
    if os.path.basename(driver) == "nvcc":
        bin_directory = os.path.dirname(os.path.realpath(driver))
        programs += [os.path.join(bin_directory, name) for name in _NVCC_SUBPROGRAMS]
    elif shutil.which(driver):
        for name in subprogram_names:
            process = subprocess.run([driver, *flags, f"-print-prog-name={name}"], capture_output=True)
            programs.append(os.fsdecode(process.stdout).strip())
    return resolve_programs(programs)


def resolve_programs(names: Iterable[str]) -> list[str]:
    """Return the paths of the programs `names` that exist, and of those that wrapper scripts call by absolute path."""
    programs = []
    for name in filter(None, names):
        path = shutil.which(name)
        if path:
            programs.append(os.path.abspath(path))
    # The list grows during the loop, so that nested wrappers are followed.
    for program in programs:
        if os.path.getsize(program) >= _MAX_WRAPPER_SCRIPT_BYTES:
            continue
        first_line, _, body = os.fsdecode(read_bytes_if_readable(program)).partition("\n")
        if not first_line.startswith("#!"):
            continue
        for path in re.findall(r"/[\w/.+-]+", body):
            if path not in programs and shutil.which(path):
                programs.append(path)
    return programs
