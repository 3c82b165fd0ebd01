"""Run `forge inspect`: select the sources and kernels, and report their metrics or the code of one kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from torchforge.backends.cmake_backend import CMakeBackend
from torchforge.common.errors import ForgeError, UsageError
from torchforge.project.project import Project
from torchforge.project.source_selection import find_operator_sources, resolve_compiled_sources
from torchforge.reporter import CommandOutput
from torchforge.workflows.inspection.comparison import KernelComparison, compare_units, create_units
from torchforge.workflows.inspection.compilation import InspectedUnit, is_cuda_source
from torchforge.workflows.inspection.demangling import MANGLED_SYMBOL, demangle_symbols
from torchforge.workflows.inspection.object_code import disassemble_host_function, disassemble_kernel, extract_ptx
from torchforge.workflows.inspection.tables import MAX_NAME_LENGTH, format_tables, serialize_kernel
from torchforge.workflows.programs import require_binutils_program, require_cuda_program
from torchforge.workflows.worktrees.revisions import find_base_commit
from torchforge.workflows.worktrees.secondary_checkout import lock_work_directory, require_primary_backend

_MAX_KERNELS_SHOWN = 10


class CodeFormat(StrEnum):
    """Each value is also the name of the flag that selects it."""

    PTX = "ptx"
    SASS = "sass"
    ASSEMBLY = "asm"

    def supports_source(self, source: str) -> bool:
        if self is CodeFormat.ASSEMBLY:
            return not is_cuda_source(source)
        return is_cuda_source(source)


@dataclass(frozen=True)
class InspectRequest:
    files: Sequence[str]
    operators: Sequence[str]
    baseline_revision: str | None
    architectures: Sequence[str]
    cpu_variant: str | None
    kernel_filter: str | None
    """A row number, a kernel's name, or space-separated substrings of the name."""
    code_format: CodeFormat | None
    """None to report the tables."""


def inspect_kernels(project: Project, request: InspectRequest, cwd: Path) -> CommandOutput:
    require_primary_backend(project, "inspect")
    commit = find_base_commit(project.root, request.baseline_revision)
    with project.ensure_configured():
        backend = require_primary_backend(project, "inspect")
        backend.refresh_build_graph()
        sources = _select_sources(backend, request, cwd)
        if request.code_format is CodeFormat.SASS:
            # Report a missing disassembler before the slow compilation.
            require_cuda_program(backend.configuration, "nvdisasm")
        units: list[InspectedUnit] = []
        for source in sources:
            units += create_units(backend, source, request.architectures, request.cpu_variant)
    with lock_work_directory(backend, "inspect") as work_directory:
        result = compare_units(backend, work_directory, units, commit)
        kernels = _filter_kernels(result.kernels, request.kernel_filter)
        output = CommandOutput(
            {
                "against": commit,
                "kernels": [serialize_kernel(kernel) for kernel in kernels],
                "findings": [finding.to_json() for finding in result.findings],
            }
        )
        if request.code_format:
            kernel = _require_single_kernel(kernels, request.code_format)
            output.document["code"] = _format_code(backend, work_directory, kernel, request.code_format)
        else:
            output.text += format_tables(kernels, commit, full_names=project.reporter.is_verbose)
    output.text += result.findings
    return output


def _select_sources(backend: CMakeBackend, request: InspectRequest, cwd: Path) -> list[str]:
    configuration = backend.configuration
    cuda_files = [file for file in request.files if is_cuda_source(file)]
    if cuda_files and not configuration.dependencies["cuda"]:
        cause = f"{cuda_files[0]} is a CUDA source, and preset {configuration.preset} has no CUDA toolkit."
        fix = "Configure a preset with an architecture, such as wheel-sm90 or cu121-sm90. No GPU is needed."
        raise ForgeError("file-not-in-build", cause, fix=fix)
    requested_files = [*request.files, *_select_operator_sources(backend, request)]
    sources = list(dict.fromkeys(resolve_compiled_sources(configuration, cwd, requested_files)))
    code_format = request.code_format
    if code_format and not any(code_format.supports_source(source) for source in sources):
        cause = f"--{code_format} applies to none of these sources: {', '.join(sources)}."
        raise UsageError("usage", cause, fix="--ptx and --sass are for .cu files, and --asm is for C++ files.")
    return sources


def _select_operator_sources(backend: CMakeBackend, request: InspectRequest) -> list[str]:
    """Return the CUDA sources of the requested operators if the build has any, and otherwise their CPU kernels."""
    sources = find_operator_sources(backend.configuration, request.operators, backend.reporter)
    cuda_sources = [source for source in sources if is_cuda_source(source)]
    is_cpu_requested = request.code_format is CodeFormat.ASSEMBLY or bool(request.cpu_variant)
    if cuda_sources and not is_cpu_requested:
        return cuda_sources
    host_sources = [source for source in sources if not is_cuda_source(source)]
    # If an operator has kernels in a `cpu` directory, its other sources only check arguments.
    kernel_sources = [source for source in host_sources if "/cpu/" in source.removeprefix(str(backend.root))]
    return kernel_sources or host_sources


def _filter_kernels(kernels: list[KernelComparison], kernel_filter: str | None) -> list[KernelComparison]:
    """Return the kernels whose number or name equals `kernel_filter`, or else whose name has all its substrings."""
    if kernel_filter is None:
        return kernels
    matches = [kernel for kernel in kernels if kernel_filter in (str(kernel.number), kernel.name)]
    if not matches:
        substrings = kernel_filter.split()
        matches = [kernel for kernel in kernels if all(substring in kernel.name for substring in substrings)]
    if not matches:
        cause = f"No kernel matches --kernel '{kernel_filter}'."
        raise UsageError("unknown-kernel", cause, fix="Omit --kernel to list the kernels.")
    return matches


def _require_single_kernel(kernels: list[KernelComparison], code_format: CodeFormat) -> KernelComparison:
    candidates = [kernel for kernel in kernels if kernel.after and code_format.supports_source(kernel.unit.source)]
    if len(candidates) == 1:
        return candidates[0]
    lines = [f"{kernel.number} {kernel.unit.target} {kernel.name[:MAX_NAME_LENGTH]}" for kernel in candidates]
    raise UsageError(
        "unknown-kernel",
        f"--{code_format} shows one kernel, and {len(candidates)} match.",
        evidence="\n".join(lines[:_MAX_KERNELS_SHOWN]),
        fix="Select one with --kernel, by its number or by substrings of its name.",
    )


def _format_code(backend: CMakeBackend, work_directory: Path, kernel: KernelComparison, code_format: CodeFormat) -> str:
    """Return the working tree's code of `kernel`, with short names in place of mangled symbols."""
    configuration = backend.configuration
    output_directory = kernel.unit.get_output_directory(work_directory)
    function = kernel.after
    assert function
    match code_format:
        case CodeFormat.PTX:
            code = extract_ptx(output_directory, function)
        case CodeFormat.SASS:
            code = disassemble_kernel(output_directory, function, require_cuda_program(configuration, "nvdisasm"))
        case CodeFormat.ASSEMBLY:
            objdump = require_binutils_program(configuration, "objdump")
            code = disassemble_host_function(output_directory, function, objdump)
    code = code.replace(function.symbol, "kernel")
    demangler = require_binutils_program(configuration, "c++filt")
    short_names = demangle_symbols(set(MANGLED_SYMBOL.findall(code)), demangler, work_directory)
    code = MANGLED_SYMBOL.sub(lambda symbol: short_names[symbol[0]], code)
    return f"// {kernel.name} ({kernel.unit.target})\n{code.rstrip()}"
