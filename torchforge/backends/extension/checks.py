"""The checks that precede the build of an extension: those of a source build, and those against the installed torch."""

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from torchforge.backends.extension.installed_torch import InstalledTorch
from torchforge.backends.extension.project import find_native_sources
from torchforge.common.errors import Finding, has_error
from torchforge.diagnose.catalog import create_finding, diagnose_output, format_evidence
from torchforge.diagnose.checks import (
    COMPILER_CHECKS,
    Check,
    compilers,
    driver,
    libraries,
    pytorch_headers,
    shadowing,
    workarounds,
)
from torchforge.diagnose.checks.cxx_dialect import find_unconditional_includes
from torchforge.diagnose.checks.try_compile import extract_errors, get_compiler_flags, get_linker_flags, try_compile
from torchforge.resolve.plan import Plan
from torchforge.tools.git_submodules import is_empty_checkout, is_repository, iter_declared_submodules

_PROBE_SOURCE = Path(__file__).with_name("against_torch.cpp")
_PROBE_HEADER = "ATen/core/TensorBase.h"
_UNDEFINED_TORCH_SYMBOL = re.compile(r"undefined.*(\b(at|c10)::|_ZNK?(2at|3c10))")
_TORCH_HEADER = re.compile(r"(ATen|c10|torch|TH|THC)/")


def get_extension_checks(torch: InstalledTorch) -> tuple[Check, ...]:
    """Return the checks for a project that is built against `torch`, in the order in which they are reported."""
    return (
        _check_submodules,
        libraries.check_libraries,
        shadowing.check_shadowing,
        *COMPILER_CHECKS,
        partial(_check_architectures, torch),
        partial(_check_included_headers, torch),
        partial(_check_linking, torch),
        partial(pytorch_headers.check_device_headers, root=torch.include_directory, standard=torch.cxx_standard),
        driver.check_driver,
    )


def _check_submodules(plan: Plan, environ: Mapping[str, str]) -> Iterator[Finding]:
    """Warn of empty submodules. They are no error, because setup.py may fetch them or not need them."""
    root = plan.checkout.root
    submodules = list(iter_declared_submodules(root))
    top_level_submodules = [
        path for path in submodules if not any(path.startswith(f"{other}/") for other in submodules)
    ]
    empty_submodules = [path for path in top_level_submodules if is_empty_checkout(root / path)]
    if empty_submodules:
        finding_key = "submodules-missing" if is_repository(root) else "submodules-missing/archive"
        yield create_finding(
            finding_key,
            format_evidence(empty_submodules),
            severity="warning",
            root=shlex.quote(str(root)),
            need="may need",
        )


def _check_architectures(torch: InstalledTorch, plan: Plan, environ: Mapping[str, str]) -> Iterator[Finding]:
    """Report the GPU architectures of `plan` that `torch.utils.cpp_extension` rejects."""
    if not torch.supported_architectures:
        return
    for architecture in plan.selection.architectures:
        if str(replace(architecture, ptx=False)) not in torch.supported_architectures:
            evidence = f"It knows {', '.join(torch.supported_architectures)}."
            yield create_finding(
                "gpu-arch-unknown-to-pytorch/installed", evidence, architecture=architecture, version=torch.version
            )


def _check_included_headers(torch: InstalledTorch, plan: Plan, environ: Mapping[str, str]) -> Iterator[Finding]:
    """Warn of included torch headers that do not exist. They are no error, because setup.py may skip the includer."""
    if not torch.include_directory.is_dir():
        return
    root = plan.checkout.root
    include_dirs = (torch.include_directory, torch.include_directory / "torch/csrc/api/include")
    sources = list(find_native_sources(root))
    project_file_names = {source.name for source in sources}
    descriptions_by_header = {}
    for source in sources:
        if source.suffix in (".cu", ".cuh") and not plan.selection.toolkit:
            continue
        for header in find_unconditional_includes(source):
            is_torch_header = _TORCH_HEADER.match(header) and Path(header).name not in project_file_names
            if is_torch_header and not any((directory / header).exists() for directory in include_dirs):
                descriptions_by_header[header] = f"{header} ({source.relative_to(root)})"
    if descriptions_by_header:
        yield create_finding(
            "torch-header-missing", format_evidence(list(descriptions_by_header.values())), version=torch.version
        )


def _check_linking(torch: InstalledTorch, plan: Plan, environ: Mapping[str, str]) -> Iterator[Finding]:
    """Check that the selected compiler can compile against `torch` and link to it."""
    compiler = plan.selection.compiler
    if not compiler or not torch.cpu_library.exists() or not (torch.include_directory / _PROBE_HEADER).exists():
        return
    # Most builds of torch use the older name mangling and only a successful probe is cached, so try that first.
    if workarounds.has_clang18_mangling(compiler) and not _try_link(
        torch, workarounds.add_abi_compat_flag(plan), environ
    ):
        torch_compiler = f"the compiler of torch {torch.version}"
        yield create_finding("clang-abi-compat", one=compiler, other=torch_compiler, flag=workarounds.ABI_COMPAT_FLAG)
        return
    error_output = _try_link(torch, plan, environ)
    # `check_host` already reports a compiler that cannot build any program.
    if error_output and not has_error(compilers.check_host_compiler(plan, environ)):
        generic_finding = create_finding(
            "compiler-rejects-pytorch/installed",
            extract_errors(error_output),
            compiler=compiler,
            version=torch.version,
            standard=torch.cxx_standard,
        )
        yield diagnose_output(error_output, generic_finding)


def _try_link(torch: InstalledTorch, plan: Plan, environ: Mapping[str, str]) -> str:
    """Build a shared library against `torch`, and return the compiler's error output, or "" on success."""
    assert plan.selection.compiler
    # `torch.utils.cpp_extension` compiles C++ files with CFLAGS.
    command: list[str | Path] = [
        plan.selection.compiler.cxx,
        *get_compiler_flags(plan, "CFLAGS"),
        *torch.abi_flags,
        "-w",
    ]
    command += ["-I", torch.include_directory, f"-std=c++{torch.cxx_standard}", "-fPIC", "-shared", _PROBE_SOURCE]
    command += [*get_linker_flags(plan, "SHARED"), "-Wl,--no-undefined"]
    command += [torch.cpu_library, torch.cpu_library.with_name("libc10.so")]
    input_files = [_PROBE_SOURCE, torch.cpu_library, torch.include_directory / _PROBE_HEADER]
    error_output = try_compile([command], plan, environ, input_files)
    if "undefined" in error_output and not _UNDEFINED_TORCH_SYMBOL.search(error_output):
        # Other symbols, such as those of a sanitizer, may stay undefined in an extension module.
        return ""
    return error_output
