"""Compile some of PyTorch's headers, and the parts of the standard library and CUB that it uses, as the build will."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from torchforge.common.errors import Finding, has_error
from torchforge.diagnose.catalog import create_finding, diagnose_output
from torchforge.diagnose.checks import compilers
from torchforge.diagnose.checks.cxx_dialect import find_standard_headers, get_cxx_standard
from torchforge.diagnose.checks.try_compile import (
    PROBES_DIRECTORY,
    extract_errors,
    get_compiler_flags,
    get_linker_flags,
    try_compile,
)
from torchforge.resolve.plan import Plan
from torchforge.tools import git
from torchforge.tools.process import Command

# These headers include no generated file and no third-party code.
_HOST_HEADERS = ("c10/core/TensorImpl.h", "c10/util/FileSystem.h")
_DEVICE_HEADERS = ("c10/util/Half.h", "c10/util/BFloat16.h", "c10/util/complex.h")
_CUB_WRAPPER_HEADER = "aten/src/ATen/cuda/cub.cuh"
# Stops c10 from including the cmake_macros.h that CMake generates.
_SKIP_CMAKE_MACROS_FLAG = "-DC10_USING_CUSTOM_GENERATED_MACROS"


def check_host_headers(plan: Plan, environ: Mapping[str, str]) -> Iterator[Finding]:
    root = plan.checkout.root
    compiler = plan.selection.compiler
    pytorch_headers = _filter_existing(root, _HOST_HEADERS)
    if not compiler or not pytorch_headers:
        return
    standard = get_cxx_standard(plan)
    standard_headers = find_standard_headers(root, with_cuda=plan.selection.toolkit is not None)
    base_command: Command = [compiler.cxx, *get_compiler_flags(plan, "CXXFLAGS"), f"-std=gnu++{standard}", "-w"]
    parse_command: Command = [*base_command, _SKIP_CMAKE_MACROS_FLAG, "-I", root, "-fsyntax-only", "headers.cpp"]
    link_command: list[str | Path] = [*base_command, *(f"-DUSES_{name}" for name in standard_headers)]
    link_command += [PROBES_DIRECTORY / "library.cpp", *get_linker_flags(plan, "EXE"), "-pthread"]

    def compile_headers(headers: Sequence[str]) -> str:
        sources = {"headers.cpp": _format_includes([*standard_headers, *headers])}
        return try_compile([parse_command, link_command], plan, environ, [root / name for name in headers], sources)

    error_output = _find_toolchain_errors(compile_headers, pytorch_headers, root)
    if error_output and not has_error(compilers.check_host_compiler(plan, environ)):
        fallback = create_finding(
            "compiler-rejects-pytorch",
            extract_errors(error_output),
            compiler=f"{compiler.cxx} ({compiler})",
            standard=standard,
        )
        yield diagnose_output(error_output, fallback)


def check_cuda_headers(plan: Plan, environ: Mapping[str, str]) -> Iterator[Finding]:
    root = plan.checkout.root
    if (root / _CUB_WRAPPER_HEADER).exists():
        standard = get_cxx_standard(plan)
        yield from check_device_headers(plan, environ, root=root, standard=standard, probe_headers=["reduce.cuh"])


def check_device_headers(
    plan: Plan, environ: Mapping[str, str], *, root: Path, standard: str, probe_headers: Sequence[str] = ()
) -> Iterator[Finding]:
    """Compile PyTorch's number types under the include directory `root` with nvcc.

    `probe_headers` are additional files from `PROBES_DIRECTORY`.
    """
    toolkit = plan.selection.toolkit
    host_compiler = plan.selection.cuda_host_compiler
    pytorch_headers = _filter_existing(root, _DEVICE_HEADERS)
    if not toolkit or not host_compiler or not pytorch_headers:
        return
    if toolkit.version < (11,) or compilers.is_host_compiler_too_new(plan):
        return
    command = compilers.create_nvcc_command(plan, standard)
    command += [_SKIP_CMAKE_MACROS_FLAG, "-I", root, "-I", PROBES_DIRECTORY, "-c", "headers.cu"]

    def compile_headers(headers: Sequence[str]) -> str:
        input_files = [*compilers.get_nvcc_input_files(plan), *(root / name for name in headers)]
        sources = {"headers.cu": _format_includes([*headers, "thrust/complex.h", *probe_headers])}
        return try_compile([command], plan, environ, input_files, sources)

    error_output = _find_toolchain_errors(compile_headers, pytorch_headers, root)
    if error_output and not has_error(compilers.check_cuda_compiler(plan, environ)):
        evidence = extract_errors(error_output)
        fallback = create_finding(
            "nvcc-rejects-pytorch", evidence, toolkit=toolkit, compiler=host_compiler, standard=standard
        )
        yield diagnose_output(error_output, fallback)


def _find_toolchain_errors(
    compile_headers: Callable[[Sequence[str]], str], pytorch_headers: Sequence[str], root: Path
) -> str:
    """Return the error output of `compile_headers` if the toolchain caused it, or else an empty string.

    `pytorch_headers` can also fail because the user is editing them, or because they need a file that only the real
    build finds. In those cases the probe runs again without them.
    """
    error_output = compile_headers(pytorch_headers)
    if not error_output:
        return ""
    is_header_missing = "No such file" in error_output or "file not found" in error_output
    if is_header_missing or _has_modified_core_headers(root):
        return compile_headers(())
    return error_output


def _has_modified_core_headers(root: Path) -> bool:
    # git fails for a source archive or an installed torch, which have no edits to detect.
    result = git.run_command(root, "diff", "--name-only", "HEAD", "--", "c10", "torch/headeronly")
    return result.ok and bool(result.stdout.strip())


def _filter_existing(root: Path, headers: Iterable[str]) -> list[str]:
    return [name for name in headers if (root / name).exists()]


def _format_includes(headers: Iterable[str]) -> str:
    return "".join(f"#include <{name}>\n" for name in headers)
