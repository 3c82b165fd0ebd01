"""Detect other copies of the selected headers and libraries that the compiler or the loader would find first."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from torchforge.common.errors import Finding, Severity
from torchforge.common.versions import Version, format_version
from torchforge.diagnose.catalog import create_finding, format_evidence
from torchforge.diagnose.checks.libraries import decode_cuda_version, get_linked_files
from torchforge.diagnose.checks.try_compile import CMAKE_FLAG_OPTIONS, get_compiler_flags
from torchforge.discovery.layout import read_header_version
from torchforge.discovery.symbols import get_stub_evidence, is_same_build
from torchforge.resolve.plan import Plan
from torchforge.runtime.elf import read_linkage

_FLAG_VARIABLES = ("CFLAGS", "CXXFLAGS", "CUDAFLAGS", "TORCH_NVCC_FLAGS", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_SYSTEM_INCLUDE_DIRECTORY = Path("/usr/include")
# Matches GCC's and nvcc's include options in arguments joined with NUL. The directory may be a separate argument.
_INCLUDE_OPTION = re.compile(r"(?:^|\0|-Xcompiler=)(?:-I|--include-(?:path|directory))[=\0]?([^\0]+)")


class _HeaderCopy(NamedTuple):
    """A dependency's main header in an include directory."""

    dependency: str
    title: str
    path: Path
    version: Version
    """Empty if the directory has no such header."""
    selected_version: Version


def check_shadowing(plan: Plan, environ: Mapping[str, str]) -> Iterator[Finding]:
    yield from _check_shadowed_headers(plan)
    yield from _check_shadowed_libraries(plan, environ)


def _check_shadowed_headers(plan: Plan) -> Iterator[Finding]:
    """Report other versions of the dependencies' headers on the include path.

    PyTorch adds the dependencies' include directories with -isystem, which is searched after all -I directories and
    CPATH. A copy in one of those is therefore an error. A copy in another dependency's directory is only a warning,
    because PyTorch determines the order of the -isystem directories.
    """
    dependency_directories = _get_dependency_include_directories(plan) - {_SYSTEM_INCLUDE_DIRECTORY}
    for directory in sorted(dependency_directories):
        yield from _check_include_directory(plan, directory, "the installation that contains it", "warning")
    for directory, origin in _get_user_include_directories(plan).items():
        # The compiler ignores -I for a directory that is also a system include directory.
        if directory.resolve() not in {*dependency_directories, _SYSTEM_INCLUDE_DIRECTORY}:
            yield from _check_include_directory(plan, directory, origin, "error")


def _get_dependency_include_directories(plan: Plan) -> set[Path]:
    directories = [library.include_dir for library in plan.selection.libraries.values() if library.include_dir]
    if plan.selection.toolkit:
        directories += plan.selection.toolkit.include_dirs[:1]
    return {directory.resolve() for directory in directories}


def _get_user_include_directories(plan: Plan) -> dict[Path, str]:
    """Map each directory in an -I flag or in CPATH to the name of the variable that contains it."""
    origins = {}
    for variable in _FLAG_VARIABLES:
        option_name = CMAKE_FLAG_OPTIONS.get(variable, "")
        origin = option_name if option_name in plan.settings.options else variable
        for directory in _INCLUDE_OPTION.findall("\0".join(get_compiler_flags(plan, variable))):
            origins[Path(directory)] = origin
    for directory in plan.settings.environment.get("CPATH", "").split(os.pathsep):
        if directory:
            origins[Path(directory)] = "CPATH"
    return origins


def _check_include_directory(plan: Plan, directory: Path, origin: str, severity: Severity) -> Iterator[Finding]:
    for header in _read_header_copies(plan, directory):
        if header.version and header.version != header.selected_version:
            yield create_finding(
                "headers-shadowed",
                severity=severity,
                header=header.path,
                origin=origin,
                name=header.dependency,
                title=header.title,
                version=format_version(header.version),
                selected_version=format_version(header.selected_version),
            )


def _read_header_copies(plan: Plan, directory: Path) -> Iterator[_HeaderCopy]:
    toolkit = plan.selection.toolkit
    if toolkit:
        header = directory / "cuda.h"
        for macro_value in read_header_version([header], ["CUDA_VERSION"]):
            yield _HeaderCopy("cuda", "CUDA", header, decode_cuda_version(macro_value), toolkit.header_version)
    for name, library in plan.selection.libraries.items():
        kind = library.spec
        version = read_header_version([directory / header for header in kind.version_headers], kind.version_macros)
        yield _HeaderCopy(name, kind.title, directory / kind.header, version, library.version)


def _check_shadowed_libraries(plan: Plan, environ: Mapping[str, str]) -> Iterator[Finding]:
    """Report stubs and other builds in LD_LIBRARY_PATH, which is searched before the built libraries' RUNPATH."""
    directories = [Path(entry) for entry in re.findall("[^:;]+", environ.get("LD_LIBRARY_PATH", ""))]
    selected_files = {read_linkage(file).soname: file for file in get_linked_files(plan).values()}
    sonames = [soname for soname in selected_files if soname]
    if plan.selection.toolkit:
        sonames.append("libcuda.so.1")
    evidence_by_directory: dict[Path, list[str]] = {}
    for soname in sonames:
        loaded_file = next(filter(os.path.isfile, (directory / soname for directory in directories)), None)
        if loaded_file is None:
            continue
        stub_description = get_stub_evidence(loaded_file)
        if stub_description:
            directory = loaded_file.parent
            yield create_finding("cuda-stub-loaded/search", stub_description, file=loaded_file, directory=directory)
        elif soname in selected_files and not is_same_build(loaded_file, selected_files[soname]):
            line = f"{loaded_file.resolve()} shadows {selected_files[soname].resolve()}"
            evidence_by_directory.setdefault(loaded_file.parent, []).append(line)
    for directory, lines in evidence_by_directory.items():
        yield create_finding("cuda-libraries-shadowed", format_evidence(lines), directory=directory)
