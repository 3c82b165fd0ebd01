"""Check, after CMake has run, the libraries on the link lines, including those that PyTorch's own searches found."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from torchforge.common.errors import Finding, Severity, sort_by_severity
from torchforge.common.versions import format_version
from torchforge.diagnose.catalog import create_finding, format_evidence
from torchforge.diagnose.checks.libraries import append_library_path, check_library_file, get_linked_files
from torchforge.diagnose.checks.try_compile import extract_errors, get_compiler_flags, split_flags, try_compile
from torchforge.discovery.binaries import read_binary_info
from torchforge.discovery.cache import run_cached_probe
from torchforge.discovery.loader import DRIVER_LIBRARIES, trace_load
from torchforge.resolve.plan import Plan
from torchforge.runtime.elf import read_linkage
from torchforge.tools.ninja import ALL_TARGET
from torchforge.tools.ninja_order import sort_edges_topologically
from torchforge.tools.process import Command, run_captured

_LINK_VARIABLES = ("LINK_FLAGS", "LINK_PATH", "LINK_LIBRARIES")
_CROSS_COMPILER_KIND = "compiler-for-other-processor"
_LIBRARY_PATH = re.compile(r"/.*\.(?:a|so(?:\.[0-9]+)*)")
# Stubs, the C library of a compiler's sysroot, and sanitizer runtimes, which must be the first library loaded.
_UNLOADABLE_LIBRARY = re.compile(r"/stubs/|/sysroot/|san[-.][^/]*$")
_UNRESOLVED_SYMBOL = re.compile(r"undefined symbol: (?!cu[A-Z]|nvml[A-Z])|not found \(required by")


def check_link_lines(plan: Plan, environ: Mapping[str, str]) -> list[Finding]:
    """Return the findings for the external libraries in `build.ninja`, without those of skipped kinds."""
    ninja_file = plan.build_dir / "build.ninja"
    if not plan.selection.compiler or _is_cross_build(plan) or not ninja_file.exists():
        return []
    link_lines = run_cached_probe("link lines", [ninja_file], lambda: _read_link_lines(plan.build_dir))
    files, findings = _locate_libraries(link_lines, plan, environ)
    # `check_libraries` has already checked the libraries that the resolver selected.
    selected_files = {file.resolve() for file in get_linked_files(plan).values()}
    for file in files:
        if file.resolve() not in selected_files:
            findings += _check_discovered_library(file, plan)
    if not findings:
        findings += _check_combined_load(files, selected_files, plan, environ)
    return list(plan.settings.drop_skipped_findings(sort_by_severity(findings)))


def _is_cross_build(plan: Plan) -> bool:
    if _CROSS_COMPILER_KIND in plan.settings.skipped_checks:
        return True
    return any(finding.kind == _CROSS_COMPILER_KIND for finding in plan.findings)


def _read_link_lines(build_dir: Path) -> list[list[str]]:
    """Return the `-L`, `-l` and library path arguments of each distinct link line, without the build's own outputs."""
    edges = sort_edges_topologically(build_dir, ALL_TARGET)
    output_names = {os.path.basename(output) for edge in edges for output in edge.outputs}
    link_lines = set()
    for edge in edges:
        # nvcc's device link takes options such as -lineinfo, which look like libraries.
        if "_LINKER_" not in edge.rule or "DEVICE" in edge.rule:
            continue
        arguments = _split_link_arguments(" ".join(map(edge.get_variable, _LINK_VARIABLES)))
        external_arguments = [argument for argument in arguments if _is_external_argument(argument, output_names)]
        link_lines.add(tuple(dict.fromkeys(external_arguments)))
    return [list(line) for line in sorted(link_lines)]


def _split_link_arguments(text: str) -> list[str]:
    """Split `text`, joining `-l name` and `-L directory` into one argument each and expanding `-Wl,a,b`."""
    arguments = []
    for argument in split_flags(re.sub(r"(?<!\S)(-[lL]) +", r"\1", text)):
        if argument.startswith("-Wl,"):
            arguments += argument.split(",")[1:]
        else:
            arguments.append(argument)
    return arguments


def _is_external_argument(argument: str, output_names: set[str]) -> bool:
    if argument.startswith("-l"):
        return output_names.isdisjoint(_get_library_file_names(argument))
    if argument.startswith("-L"):
        return True
    return bool(_LIBRARY_PATH.fullmatch(argument)) and os.path.basename(argument) not in output_names


def _get_library_file_names(flag: str) -> list[str]:
    """Return the file names that the linker searches for `flag`, which is `-lNAME` or `-l:FILE`."""
    if flag.startswith("-l:"):
        return [flag.removeprefix("-l:")]
    name = flag.removeprefix("-l")
    return [f"lib{name}.so", f"lib{name}.a"]


def _locate_libraries(
    link_lines: list[list[str]], plan: Plan, environ: Mapping[str, str]
) -> tuple[list[Path], list[Finding]]:
    """Return the library files that `link_lines` refer to, and a finding for each `-l` flag that matches none."""
    default_directories = _get_default_library_directories(plan)
    files: list[Path] = []
    findings_by_flag: dict[str, Finding] = {}
    for arguments in link_lines:
        explicit_directories = [
            plan.build_dir / argument.removeprefix("-L") for argument in arguments if argument.startswith("-L")
        ]
        files += [Path(argument) for argument in arguments if argument.startswith("/")]
        for flag in arguments:
            if not flag.startswith("-l") or flag in findings_by_flag:
                continue
            file = _find_library_file(flag, [*explicit_directories, *default_directories], plan)
            if file:
                files.append(file)
                continue
            finding = _check_linker_search(flag, explicit_directories, plan, environ)
            if finding:
                findings_by_flag[flag] = finding
    located_files = [file for file in dict.fromkeys(files) if not _is_pending_output(file, plan)]
    return located_files, list(findings_by_flag.values())


def _get_default_library_directories(plan: Plan) -> list[Path]:
    """Return LIBRARY_PATH and the compiler's built-in library directories."""
    assert plan.selection.compiler
    cxx = plan.selection.compiler.cxx
    output = run_cached_probe("search directories", [cxx], lambda: run_captured([cxx, "-print-search-dirs"]).stdout)
    search_paths = [plan.settings.environment.get("LIBRARY_PATH", "")]
    search_paths += re.findall(r"^libraries: =?(.*)", output, re.MULTILINE)
    return [Path(directory) for directory in ":".join(search_paths).split(":") if directory]


def _find_library_file(flag: str, directories: list[Path], plan: Plan) -> Path | None:
    """Return the first file in `directories` that the linker would use for `flag`."""
    for directory in directories:
        for name in _get_library_file_names(flag):
            file = directory / name
            if not os.path.exists(file):
                continue
            binary = read_binary_info(file)
            # The linker skips a library for another processor.
            if binary is None or binary.processor == plan.machine.host.processor:
                return file
    return None


def _check_linker_search(
    flag: str, explicit_directories: list[Path], plan: Plan, environ: Mapping[str, str]
) -> Finding | None:
    """Run a real link with `flag`, because the linker also searches directories that the compiler does not list."""
    assert plan.selection.compiler
    if any(_is_pending_output(directory, plan) for directory in explicit_directories):
        return None
    search_flags = [f"-L{directory}" for directory in explicit_directories]
    command: Command = [
        plan.selection.compiler.cxx,
        *get_compiler_flags(plan, "CXXFLAGS"),
        "-shared",
        *search_flags,
        flag,
    ]
    error_output = try_compile([command], plan, environ)
    if not error_output:
        return None
    return create_finding("link-library-missing", extract_errors(error_output), flag=flag)


def _is_pending_output(path: Path, plan: Plan) -> bool:
    """Return whether `path` is a missing path inside the checkout, which a nested build may still create."""
    return path.is_relative_to(plan.checkout.root) and not path.exists()


def _check_discovered_library(file: Path, plan: Plan) -> Iterator[Finding]:
    """Check a library that PyTorch's CMake found itself."""
    binary = read_binary_info(file)
    # Linker scripts, empty archives and stubs are all valid on a link line.
    if file.exists() and (binary is None or file.resolve().parent.name == "stubs"):
        return
    component = file.name.removeprefix("lib").partition(".")[0]
    finding = check_library_file(component, file, plan.machine.host.processor)
    if finding:
        yield finding
        return
    toolkit = plan.selection.toolkit
    if not toolkit or not binary or not binary.cuda_version or binary.cuda_version[0] == toolkit.version[0]:
        return
    evidence = binary.cuda_evidence
    # The toolkit's own libraries may contain device code from an earlier CUDA release.
    if file.resolve().is_relative_to(toolkit.root.resolve()) and not evidence.startswith("it links"):
        return
    # A library that loads the runtime with dlopen() may try several versions.
    severity: Severity = "warning" if evidence.startswith("it loads") else "error"
    yield create_finding(
        "library-for-other-cuda/linked",
        f"{evidence[0].upper()}{evidence[1:]}.",
        severity=severity,
        file=file,
        cuda=format_version(binary.cuda_version),
        toolkit=toolkit,
    )


def _check_combined_load(
    files: list[Path], selected_files: set[Path], plan: Plan, environ: Mapping[str, str]
) -> Iterator[Finding]:
    """Load the shared libraries among `files` into one process, as PyTorch will.

    The finding is only a warning, because PyTorch's own code may define a missing symbol.
    """
    real_paths = dict.fromkeys(file.resolve() for file in files)
    libraries = [file for file in real_paths if read_linkage(file).needed and not _UNLOADABLE_LIBRARY.search(str(file))]
    if selected_files.issuperset(libraries):
        return
    # System directories stay out of LD_LIBRARY_PATH, where they would precede each library's RUNPATH.
    search_directories = []
    preload_names = []
    for library in libraries:
        if str(library).startswith(("/usr/lib", "/lib")):
            preload_names.append(str(library))
        else:
            search_directories.append(library.parent)
            preload_names.append(library.name)
    loader_environ = append_library_path(environ, search_directories)
    trace = trace_load(plan.machine.python.executable, preload_names, plan.build_dir, loader_environ, bind_symbols=True)
    errors = [f"{name} is not found" for name in trace.missing if name not in DRIVER_LIBRARIES]
    if not errors:
        errors = [line.replace("\t", " ") for line in trace.diagnostics if _UNRESOLVED_SYMBOL.search(line)]
    if errors:
        yield create_finding("link-library-unresolved", format_evidence(errors))
