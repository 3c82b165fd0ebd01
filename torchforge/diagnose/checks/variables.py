"""Detect variables that have no effect, and values with shell syntax that was never expanded."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from torchforge.common.errors import Finding, Severity
from torchforge.diagnose.catalog import create_finding
from torchforge.discovery.search_paths import is_search_variable
from torchforge.resolve.plan import Plan
from torchforge.settings.layer import parse_boolean
from torchforge.settings.variables import is_setting

# Each setting that the build reads, with the names that users set instead by mistake.
_MISTAKEN_NAMES = {
    "CUDA_HOME": ("CUDA_ROOT", "CUDA_DIR", "CUDA_TOOLKIT_ROOT", "CUDA_TOOLKIT_PATH"),
    "CUDNN_ROOT": ("CUDNN_DIR",),
    "CUDNN_LIB_DIR": ("CUDNN_LIB", "CUDNN_LIBRARIES", "CUDNN_LIBRARY_DIR", "CUDNN_LIB_PATH"),
    "CUDNN_INCLUDE_DIR": ("CUDNN_INCLUDE", "CUDNN_INCLUDE_DIRS"),
    "NCCL_ROOT": ("NCCL_DIR", "NCCL_PATH"),
    "NCCL_LIB_DIR": ("NCCL_LIBRARY", "NCCL_LIB", "NCCL_LIBRARY_DIR", "NCCL_LIBRARY_PATH", "NCCL_LIB_PATH"),
    "NCCL_INCLUDE_DIR": ("NCCL_INCLUDE", "NCCL_INCLUDE_PATH"),
    "MAGMA_HOME": ("MAGMA_DIR", "MAGMADIR", "MAGMA_PATH"),
    "MAGMA_LIBRARIES": ("MAGMA_LIBRARY", "MAGMA_LIB_DIR"),
    "MKLROOT": ("MKL_HOME", "MKL_PATH"),
    "OpenBLAS_HOME": ("OPENBLAS_HOME", "OPENBLAS_ROOT"),
    "TORCH_CUDA_ARCH_LIST": ("CUDA_ARCH_LIST", "TORCH_CUDA_ARCH", "TORCH_ARCH_LIST", "PYTORCH_CUDA_ARCH_LIST"),
    "MAX_JOBS": ("MAX_JOB", "MAXJOBS"),
    "CXXFLAGS": ("CXX_FLAGS",),
    "USE_CUDA=0": ("NO_CUDA",),
    "USE_CUDNN=0": ("NO_CUDNN",),
    "USE_DISTRIBUTED=0": ("NO_DISTRIBUTED",),
    "USE_MKLDNN=0": ("NO_MKLDNN",),
    "BUILD_TEST=0": ("NO_TEST",),
}
# Excludes ${ORIGIN}, ${LIB} and ${PLATFORM}, which the loader expands, and $$, which make reduces to $.
_UNEXPANDED_SYNTAX = re.compile(r"(?<!\$)\$\((?!ORIGIN\)).*\)|\$\{(?!(?:ORIGIN|LIB|PLATFORM)\})\w.*\}|`.+`")


def check_variables(plan: Plan, environ: Mapping[str, str]) -> Iterator[Finding]:
    settings = plan.settings
    values = {name: option.value for name, option in settings.options.items()} | dict(settings.environment)
    values["CMAKE_PREFIX_PATH"] = os.pathsep.join(settings.prefix_path)
    values |= {setting.origin: str(setting.root) for setting in settings.dependencies.values() if setting.root}
    # The shell's original values take precedence, because normalizing a path removes `$(dirname ...)/..` from it.
    unexpanded_shell_values = {
        name: value for name, value in get_build_variables(environ).items() if _UNEXPANDED_SYNTAX.search(value)
    }
    yield from check_unexpanded_values(values | unexpanded_shell_values)
    yield from _check_mistaken_names(plan, {**environ, **values})


def get_build_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of `environ` that affect a build, sorted by name."""
    return {name: value for name, value in sorted(environ.items()) if is_setting(name) or is_search_variable(name)}


def check_unexpanded_values(values: Mapping[str, str]) -> Iterator[Finding]:
    for name, value in values.items():
        match = _UNEXPANDED_SYNTAX.search(value)
        if match:
            # An invalid entry in a search path does not affect the other entries.
            severity: Severity = "warning" if is_search_variable(name) else "error"
            evidence = f"{name}={value}"
            yield create_finding("unexpanded-variable", evidence, severity=severity, variable=name, text=match[0])


def _check_mistaken_names(plan: Plan, values: Mapping[str, str]) -> Iterator[Finding]:
    for replacement, mistaken_names in _MISTAKEN_NAMES.items():
        for name in mistaken_names:
            value = values.get(name)
            # Environment modules set many of these names, so report only those that matter to this build.
            if value and _can_change_build(plan, replacement, value):
                yield create_finding("variable-ignored", f"{name}={value}", variable=name, replacement=replacement)


def _can_change_build(plan: Plan, replacement: str, value: str) -> bool:
    """Return whether the build would differ if `value` were applied through the correct setting, `replacement`."""
    if replacement.endswith("=0") and parse_boolean(value) is False:
        return False
    dependency = _get_dependency_name(replacement)
    dependencies = plan.settings.dependencies
    if dependency not in dependencies:
        return True
    if dependency not in plan.checkout.dependencies or dependencies[dependency].switch == "off":
        return False
    if dependency in ("cudnn", "nccl", "magma") and dependencies["cuda"].switch == "off":
        return False
    installation = plan.selection.toolkit if dependency == "cuda" else plan.selection.libraries.get(dependency)
    return installation is None or not Path(os.path.realpath(value)).is_relative_to(installation.root.resolve())


def _get_dependency_name(variable: str) -> str:
    """Return the lowercase prefix of `variable`, such as `mkl` for MKLROOT. It need not be the name of a dependency."""
    if variable == "TORCH_CUDA_ARCH_LIST":
        return "cuda"
    return re.split("_|ROOT", variable)[0].lower()
