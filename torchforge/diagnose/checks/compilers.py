"""Check the selected compilers and flags by compiling and linking small probes."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from torchforge.common.errors import Finding
from torchforge.common.files import read_text_if_readable
from torchforge.common.versions import Version, format_version, parse_version
from torchforge.diagnose.catalog import create_finding, diagnose_output
from torchforge.diagnose.checks import nvcc_launcher, workarounds
from torchforge.diagnose.checks.cxx_dialect import get_cxx_standard
from torchforge.diagnose.checks.libraries import check_library_file
from torchforge.diagnose.checks.try_compile import (
    PROBES_DIRECTORY,
    extract_errors,
    get_compiler_flags,
    get_linker_flags,
    try_compile,
)
from torchforge.discovery.cache import run_cached_probe
from torchforge.discovery.compilers import Compiler
from torchforge.discovery.loader import trace_load
from torchforge.discovery.symbols import find_strings
from torchforge.resolve.plan import Plan
from torchforge.tools.process import Command, run_captured

_LIBSTDCXX = "libstdc++.so.6"
_OUTLINE_ATOMICS_PREFIX = "__aarch64_"


def check_host_compiler(plan: Plan, environ: Mapping[str, str]) -> Iterator[Finding]:
    compiler = plan.selection.compiler
    if not compiler:
        return
    error_output = _try_host_build(plan, compiler, environ)
    if error_output:
        atomics_errors = [line for line in error_output.splitlines() if _OUTLINE_ATOMICS_PREFIX in line]
        if atomics_errors and not _try_host_build(workarounds.add_inline_atomics_flag(plan), compiler, environ):
            yield create_finding("aarch64-outline-atomics", atomics_errors[0], flag=workarounds.INLINE_ATOMICS_FLAG)
        else:
            fallback = create_finding("compiler-broken", extract_errors(error_output), compiler=compiler.cxx)
            yield diagnose_output(error_output, fallback)
            return
    target = _query_compiler(compiler, "-dumpmachine").partition("-")[0]
    processor = plan.machine.host.processor
    if target and target != processor:
        yield create_finding("compiler-for-other-processor", compiler=compiler.cxx, target=target, processor=processor)
    else:
        yield from _check_libstdcxx(plan, compiler, environ)
        yield from _check_conda_linker(plan, compiler, environ)


def check_cuda_compiler(plan: Plan, environ: Mapping[str, str]) -> Iterator[Finding]:
    toolkit = plan.selection.toolkit
    host_compiler = plan.selection.cuda_host_compiler
    compiler = plan.selection.compiler
    if not toolkit or not host_compiler or not compiler or is_host_compiler_too_new(plan):
        return
    # Compilers that mangle differently are probed only with the workaround. Without it the probe is certain to fail,
    # and a failure is never cached.
    needs_abi_flag = workarounds.has_clang18_mangling(compiler) != workarounds.has_clang18_mangling(host_compiler)
    probed_plan = workarounds.add_abi_compat_flag(plan) if needs_abi_flag else plan
    link_errors = _try_cuda_build(probed_plan, environ)
    kernel_command = _create_kernel_command(plan)
    if not link_errors:
        if needs_abi_flag and not _has_abi_compat_flag(plan.checkout.root):
            flag = workarounds.ABI_COMPAT_FLAG
            yield create_finding("clang-abi-compat", flag=flag, one=compiler, other=host_compiler)
        yield from nvcc_launcher.check_launcher(plan, toolkit, kernel_command, environ, get_nvcc_input_files(plan))
        return

    # Determine which part failed: nvcc alone, the host compiler alone, or only their combination.
    kernel_errors = try_compile([kernel_command], plan, environ, get_nvcc_input_files(plan))
    if kernel_errors:
        evidence = extract_errors(kernel_errors)
        fallback = create_finding("cuda-compiler-broken", evidence, nvcc=toolkit.nvcc, compiler=host_compiler)
        yield diagnose_output(kernel_errors, fallback)
    elif all(finding.kind == "conda-linker-too-old" for finding in check_host_compiler(plan, environ)):
        evidence = extract_errors(link_errors)
        yield create_finding("mixed-compilers", evidence, compiler=compiler, host=host_compiler, toolkit=toolkit)


def check_python_headers(plan: Plan, environ: Mapping[str, str]) -> Iterator[Finding]:
    python = plan.machine.python
    if plan.settings.is_enabled("BUILD_PYTHON", default=True) and not (python.include_dir / "Python.h").exists():
        evidence = f"Searched {python.include_dir}."
        yield create_finding("python-headers-missing", evidence, version=format_version(python.version[:2]))


def is_host_compiler_too_new(plan: Plan) -> bool:
    """Return whether the resolver has already reported that nvcc rejects the host compiler."""
    return any(finding.kind == "host-compiler-too-new" for finding in plan.findings)


def create_nvcc_command(plan: Plan, standard: str) -> list[str | Path]:
    """Return nvcc with the options of the build, for the C++ `standard` (such as `17`) and without any input file."""
    toolkit = plan.selection.toolkit
    host_compiler = plan.selection.cuda_host_compiler
    assert toolkit
    assert host_compiler
    command: list[str | Path] = [toolkit.nvcc, "-ccbin", host_compiler.cxx, "--forward-unknown-to-host-compiler"]
    command += [f"-std=c++{standard}", "-w", "--expt-relaxed-constexpr", "--expt-extended-lambda", "-Xcompiler=-fPIC"]
    # The resolver has validated the architectures, so one that this nvcc supports is enough.
    capabilities = [
        architecture.capability
        for architecture in plan.selection.architectures
        if architecture.capability in toolkit.targets
    ]
    if capabilities:
        major, minor = capabilities[-1]
        command.append(f"-gencode=arch=compute_{major}{minor},code=sm_{major}{minor}")
    if not toolkit.has_own_headers:
        command += ["-isystem", toolkit.include_dirs[0]]
    command += get_compiler_flags(plan, "CUDAFLAGS")
    command += get_compiler_flags(plan, "TORCH_NVCC_FLAGS")
    return command


def get_nvcc_input_files(plan: Plan) -> list[Path]:
    """Return the paths whose modification invalidates the cached result of an nvcc probe."""
    toolkit = plan.selection.toolkit
    host_compiler = plan.selection.cuda_host_compiler
    assert toolkit
    assert host_compiler
    return [
        toolkit.nvcc,
        host_compiler.cxx,
        *toolkit.include_dirs[:1],
        toolkit.root / "nvvm/bin/cicc",
        toolkit.root / "bin",
    ]


def _has_abi_compat_flag(root: Path) -> bool:
    """Return whether the checkout at `root` passes the flag to nvcc itself, as recent releases do."""
    return f"-Xcompiler={workarounds.ABI_COMPAT_FLAG}" in read_text_if_readable(root / "cmake/public/cuda.cmake")


def _create_kernel_command(plan: Plan) -> Command:
    return [*create_nvcc_command(plan, get_cxx_standard(plan)), "-c", PROBES_DIRECTORY / "kernel.cu", "-o", "kernel.o"]


def _try_cuda_build(plan: Plan, environ: Mapping[str, str]) -> str:
    """Link a program whose CUDA file calls code from the C++ compiler, as in PyTorch. Return the error output."""
    toolkit = plan.selection.toolkit
    compiler = plan.selection.compiler
    assert toolkit
    assert compiler
    kernel_command = _create_kernel_command(plan)
    input_files = get_nvcc_input_files(plan)
    cudart = toolkit.components.get("cudart")
    # A missing or invalid libcudart is reported by another check.
    if not cudart or check_library_file("cudart", cudart, plan.machine.host.processor):
        return try_compile([kernel_command], plan, environ, input_files)
    link_command: list[str | Path] = [compiler.cxx, *get_compiler_flags(plan, "CXXFLAGS")]
    link_command += [f"-std=gnu++{get_cxx_standard(plan)}", "-w", PROBES_DIRECTORY / "tensor.cpp", "kernel.o"]
    link_command += [*get_linker_flags(plan, "EXE"), cudart, "-ldl", "-lrt", "-pthread"]
    # With an empty kernel.o the link succeeds even if nvcc writes no output. CMake's compiler test reports that case.
    return try_compile([kernel_command, link_command], plan, environ, [*input_files, cudart], {"kernel.o": ""})


def _try_host_build(plan: Plan, compiler: Compiler, environ: Mapping[str, str]) -> str:
    """Link an object from each host compiler into a shared library, and a program against it, as in PyTorch.

    Return the error output.
    """
    c_command: Command = [compiler.cc, *get_compiler_flags(plan, "CFLAGS"), "-w", "-fPIC"]
    cxx_command: Command = [compiler.cxx, *get_compiler_flags(plan, "CXXFLAGS"), "-w", "-fPIC"]
    compile_commands: dict[str, Command] = {"c": c_command, "cxx": [*cxx_command, "-xc++"]}
    cuda_host_compiler = plan.selection.cuda_host_compiler
    if cuda_host_compiler and cuda_host_compiler.cxx != compiler.cxx:
        cuda_flags = get_compiler_flags(plan, "CUDAFLAGS")
        machine_flags = [flag.removeprefix("-Xcompiler=") for flag in cuda_flags if "-Xcompiler=-m" in flag]
        compile_commands["cuda"] = [cuda_host_compiler.cxx, *machine_flags, "-fPIC", "-xc++"]

    commands: list[Command] = [
        [*command, f"-DNAME=in_{language}", "-c", PROBES_DIRECTORY / "atomics.c", "-o", f"{language}.o"]
        for language, command in compile_commands.items()
    ]
    commands.append([*c_command, "-c", PROBES_DIRECTORY / "program.c", "-o", "program.o"])
    object_files = [f"{language}.o" for language in compile_commands]
    shared_flags = get_linker_flags(plan, "SHARED")
    commands.append([*cxx_command, *shared_flags, "-shared", *object_files, "-o", "libprobe.so"])
    module_flags = get_linker_flags(plan, "MODULE")
    if module_flags != shared_flags:
        commands.append([*cxx_command, *module_flags, "-shared", "c.o", "-o", "module.so"])
    commands.append([*cxx_command, *get_linker_flags(plan, "EXE"), "program.o", "libprobe.so", "-o", "program"])
    return try_compile(commands, plan, environ)


def _check_libstdcxx(plan: Plan, compiler: Compiler, environ: Mapping[str, str]) -> Iterator[Finding]:
    """Check that the libstdc++ that the target Python loads is new enough for code from `compiler`."""
    python = plan.machine.python.executable
    compiler_library = Path(_query_compiler(compiler, f"-print-file-name={_LIBSTDCXX}"))
    loaded_library = trace_load(python, [_LIBSTDCXX], PROBES_DIRECTORY, environ).loaded.get(_LIBSTDCXX)
    if not loaded_library or _read_glibcxx_version(loaded_library) >= _read_glibcxx_version(compiler_library):
        return
    # An older libstdc++ often has all the required symbols, so only a failed load is reported.
    flags = [*get_compiler_flags(plan, "CXXFLAGS"), *get_linker_flags(plan, "SHARED"), "-w", "-fPIC", "-shared"]
    build_command: Command = [compiler.cxx, *flags, PROBES_DIRECTORY / "runtime.cpp", "-o", "runtime.so"]
    load_command: Command = [python, "-I", "-S", "-c", "import ctypes; ctypes.CDLL('./runtime.so')"]
    error_output = try_compile([build_command, load_command], plan, environ, [loaded_library])
    if _LIBSTDCXX in error_output:
        last_line = error_output.splitlines()[-1]
        yield create_finding("libstdcxx-too-old", last_line, library=loaded_library, compiler=compiler)


def _read_glibcxx_version(library: Path) -> Version:
    """Return the highest GLIBCXX symbol version in `library`."""
    return max(map(parse_version, find_strings(library, rb"GLIBCXX_3\.4\.[0-9]+")), default=())


def _check_conda_linker(plan: Plan, compiler: Compiler, environ: Mapping[str, str]) -> Iterator[Finding]:
    """Check the linker that conda's Python selects with `-B` for every extension. CMake does not use it."""
    linker = plan.machine.python.base_prefix / "compiler_compat/ld"
    if not linker.exists():
        return
    source = PROBES_DIRECTORY / "atomics.c"
    command: Command = [compiler.cc, "-B", linker.parent, "-DNAME=in_c", "-fPIC", "-shared", source, "-lm"]
    error_output = try_compile([command], plan, environ, [linker])
    if error_output:
        yield create_finding("conda-linker-too-old", extract_errors(error_output), linker=linker)


def _query_compiler(compiler: Compiler, option: str) -> str:
    return run_cached_probe(option, [compiler.cxx], lambda: run_captured([compiler.cxx, option]).stdout.strip())
