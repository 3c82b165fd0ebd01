"""Check how the dynamic loader resolves the dependencies and symbols of the built libraries."""

import os
import platform
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torchforge.common.errors import Finding, Severity
from torchforge.common.libraries import LIBRARY_SPECS
from torchforge.diagnose.catalog import create_finding, diagnose_output, format_evidence
from torchforge.discovery.layout import find_library, list_library_directories
from torchforge.discovery.loader import DRIVER_LIBRARIES, trace_load
from torchforge.discovery.symbols import is_same_build
from torchforge.discovery.toolkits import COMPONENT_HEADERS
from torchforge.resolve.configuration import Configuration
from torchforge.runtime.elf import read_linkage

_UNDEFINED_DRIVER_SYMBOL = re.compile(r"undefined symbol: (?:cu|nvml)[A-Z]")
_LOADER_ERROR = re.compile(r"undefined symbol|not found \(required by|error while loading|cannot be preloaded")
# Runtimes that a process must load at most once, by finding kind. Wheels append `-HASH` to the names of their copies.
_SINGLETON_RUNTIMES = {"two-cuda-runtimes": r"libcudart[-.]", "duplicate-openmp": r"lib(?:gomp|iomp5|omp)[-.]"}


class PackageTrace(NamedTuple):
    findings: list[Finding]
    """Missing libraries or undefined symbols."""
    loaded_files: list[Path]


def trace_built_libraries(
    libraries: list[Path], configuration: Configuration, environ: Mapping[str, str]
) -> PackageTrace:
    """Resolve all symbols of `libraries`: first those that the import loads, then those opened on first use."""
    python = configuration.python.path
    package_directory = configuration.package_directory
    paths = get_loadable_paths(libraries, configuration)
    import_paths = [path for path in paths if "_global_deps" in path]
    import_paths += [path for path in paths if path.startswith("./_C.")]
    trace = trace_load(python, import_paths, package_directory, environ, bind_symbols=True)
    findings = list(_check_unresolved(trace.missing, trace.diagnostics))

    deferred_paths = [path for path in paths if path not in import_paths and os.path.basename(path) not in trace.loaded]
    if deferred_paths and not findings:
        trace = trace_load(python, import_paths + deferred_paths, package_directory, environ, bind_symbols=True)
        # The deferred libraries may need the NVIDIA driver, which the build machine does not have to provide.
        missing_libraries = [name for name in trace.missing if name not in DRIVER_LIBRARIES]
        messages = [line for line in trace.diagnostics if not _UNDEFINED_DRIVER_SYMBOL.search(line)]
        findings += _check_unresolved(missing_libraries, messages)
    return PackageTrace(findings, list(trace.loaded.values()))


def get_loadable_paths(libraries: list[Path], configuration: Configuration) -> list[str]:
    """Return `libraries` as `./` paths from the package directory, without modules built for another Python version."""
    python_tag = "".join(str(configuration.python.version).split(".")[:2])
    paths = (f"./{library.relative_to(configuration.package_directory)}" for library in libraries)
    return [path for path in paths if not re.search(rf"\.cpython-(?!{python_tag}\D)", path)]


def check_loaded_files(loaded_files: Iterable[Path], configuration: Configuration) -> Iterator[Finding]:
    """Report libraries of another torch, duplicate runtimes, and dependencies from outside their configured roots."""
    libraries = list(dict.fromkeys(file.resolve() for file in loaded_files if ".so" in file.name and file.exists()))
    package_directory = configuration.package_directory
    foreign_libraries = [str(file) for file in libraries if _is_foreign_torch_library(file, package_directory)]
    if foreign_libraries:
        evidence = format_evidence(foreign_libraries)
        yield create_finding("foreign-libtorch-on-path/loaded", evidence, package=package_directory.name)
    for kind, name_pattern in _SINGLETON_RUNTIMES.items():
        runtimes = [str(file) for file in libraries if re.match(name_pattern, file.name)]
        if len(runtimes) > 1:
            yield create_finding(kind, format_evidence(runtimes))
    # The file name can differ from the SONAME, as in libopenblasp-r0.3.21.so.
    sonames = {file: read_linkage(file).soname or file.name for file in libraries}
    for name, component in configuration.dependencies.items():
        if component:
            yield from _check_dependency_location(name, component.path, sonames)


def _is_foreign_torch_library(file: Path, package_directory: Path) -> bool:
    if not re.match(rf"lib({package_directory.name}|c10)", file.name):
        return False
    built_library = package_directory / "lib" / file.name
    return built_library.exists() and not built_library.samefile(file)


def _check_unresolved(missing_libraries: Iterable[str], loader_messages: Iterable[str]) -> Iterator[Finding]:
    missing_names = ", ".join(missing_libraries)
    errors = [line.replace("\t", " ") for line in loader_messages if _LOADER_ERROR.search(line)]
    # A missing library always causes undefined symbols, so those are reported only if none is missing.
    if missing_names:
        yield create_finding("shared-library-not-found", missing=missing_names)
    elif errors:
        yield diagnose_output("\n".join(errors), create_finding("undefined-symbol", format_evidence(errors)))


def _check_dependency_location(name: str, root: Path, sonames: Mapping[Path, str]) -> Iterator[Finding]:
    """Report the loaded libraries in `sonames` that belong to the dependency `name` but are not those under `root`."""
    if name == "cuda":
        title = "CUDA"
        components = tuple(COMPONENT_HEADERS)
    else:
        title = LIBRARY_SPECS[name].title
        components = LIBRARY_SPECS[name].components
    directories = list_library_directories(root, platform.machine())
    unexpected_files: list[Path] = []
    severity: Severity = "warning"
    for component in components:
        for file, soname in sonames.items():
            if not soname.startswith(f"lib{component}.so"):
                continue
            expected_file = _find_configured_library(directories, component, soname)
            if expected_file is None or is_same_build(expected_file, file):
                continue
            unexpected_files.append(file)
            # Another release with the same SONAME usually works. Another SONAME is another ABI.
            if read_linkage(expected_file).soname != soname:
                severity = "error"
    if unexpected_files:
        yield create_finding(
            "library-loaded-from-elsewhere",
            format_evidence([str(file) for file in unexpected_files]),
            severity=severity,
            title=title,
            root=root,
            directory=unexpected_files[0].parent,
        )


def _find_configured_library(directories: Sequence[Path], component: str, soname: str) -> Path | None:
    """Return the shared library for `component` in `directories`, preferring a file named `soname`."""
    candidates = (directory / soname for directory in directories)
    library = next((file for file in candidates if file.exists()), None) or find_library(directories, component)
    if library and library.exists() and library.suffix != ".a":
        return library
    return None
