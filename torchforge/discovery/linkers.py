"""Finds the fastest linker that works with a compiler, by linking and running a small C++ program."""

import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from torchforge.discovery.cache import run_cached_probe
from torchforge.discovery.toolchains import get_tool_search_path
from torchforge.tools.process import run_captured

PREFERRED_LINKERS = ("mold", "lld")
"""Fastest first."""
_LIBRARY_SOURCE = "void fail() { throw 42; }\n"
_PROGRAM_SOURCE = "void fail(); int main() { try { fail(); } catch (int code) { return code != 42; } return 1; }\n"


def find_linker_flags(cxx: Path, linker_names: Iterable[str], environ: Mapping[str, str]) -> tuple[str, ...]:
    """Return the compiler flags that select the first of `linker_names` that works with `cxx`, or () if none does."""
    for name in linker_names:
        linker = shutil.which(f"ld.{name}", path=get_tool_search_path(environ))
        if linker is None:
            continue
        flags: tuple[str, ...] = (f"-fuse-ld={name}",)
        directory = Path(linker).absolute().parent
        if directory.resolve() != Path("/usr/bin"):
            # A build from another shell may not have this directory on its PATH.
            flags += (f"-B{directory}",)
        if _is_linker_usable(cxx, Path(linker), flags):
            return flags
    return ()


def _is_linker_usable(cxx: Path, linker: Path, flags: tuple[str, ...]) -> bool:
    # The result is wrapped in a list so that a failure is cached too.
    (is_usable,) = run_cached_probe(f"links with {flags}", [cxx, linker], lambda: [_try_link(cxx, flags)])
    return is_usable


def _try_link(cxx: Path, flags: tuple[str, ...]) -> bool:
    """Return whether a program that is linked with `flags` catches an exception from a shared library."""
    with tempfile.TemporaryDirectory(prefix="forge-") as directory_name:
        directory = Path(directory_name)
        (directory / "library.cpp").write_text(_LIBRARY_SOURCE)
        (directory / "program.cpp").write_text(_PROGRAM_SOURCE)
        commands: list[list[str | Path]] = [
            [cxx, *flags, "-shared", "-fPIC", "library.cpp", "-o", "libprobe.so"],
            [cxx, *flags, "program.cpp", "-L.", "-lprobe", "-Wl,-rpath,$ORIGIN", "-o", "program"],
            [directory / "program"],
        ]
        return all(run_captured(command, cwd=directory).ok for command in commands)
