"""The settings that an overlay applies, and the findings for those that it cannot apply to a prebuilt wheel."""

import shlex
from collections.abc import Iterator

from torchforge.backends.cmake_backend import OVERLAY_DEPENDENCIES
from torchforge.backends.overlay.engine import torch_layout
from torchforge.common.errors import Finding, Severity
from torchforge.resolve.plan import Plan
from torchforge.settings.model import Settings

# The cache variables that have the same value as in a source build.
SOURCE_BUILD_VARIABLES = (
    "CMAKE_BUILD_TYPE",
    "CMAKE_CUDA_COMPILER_LAUNCHER",
    "CMAKE_CUDA_HOST_COMPILER",
    "CMAKE_CXX_COMPILER",
    "CMAKE_CXX_COMPILER_LAUNCHER",
    "CMAKE_C_COMPILER",
    "CMAKE_MAKE_PROGRAM",
    "FORGE_ASAN",
    "FORGE_DEBUG_INFO",
    "FORGE_DEV",
    "FORGE_DEVICE_DEBUG",
    "FORGE_LINKER_FLAGS",
    "FORGE_NARROW",
    "FORGE_OPTIMIZE",
    "FORGE_PACKAGE",
    "FORGE_PYTHON",
    "FORGE_SANITIZER_FLAGS",
    "FORGE_SANITIZER_LINK_FLAGS",
    "FORGE_SANITIZER_PRELOAD",
    "FORGE_UBSAN",
    "TORCH_CUDA_ARCH_LIST",
)
# By cache variable, the environment variables whose flags precede its own.
_FLAG_VARIABLES = {
    "CMAKE_CXX_FLAGS": ("CXXFLAGS",),
    "CMAKE_CUDA_FLAGS": ("CUDAFLAGS", "TORCH_NVCC_FLAGS"),
    "CMAKE_SHARED_LINKER_FLAGS": ("LDFLAGS",),
}
_SUPPORTED_OPTIONS = (
    *SOURCE_BUILD_VARIABLES,
    *_FLAG_VARIABLES,
    "FORGE_BASE",
    "FORGE_CPU_VARIANT",
    "FORGE_CUDA_STAGES",
    "FORGE_FARM_PATIENCE",
    "FORGE_LINKER",
    "FORGE_PRECOMPILE",
    "USE_CCACHE",
)


def check_settings(settings: Settings, plan: Plan) -> Iterator[Finding]:
    """Report the user's `settings` that are invalid or that the overlay in `plan` cannot apply."""
    yield from _check_unsupported_settings(settings, plan.name)
    cpu_variant = settings.options.get("FORGE_CPU_VARIANT")
    if cpu_variant and cpu_variant.value not in torch_layout.VARIANT_FLAGS:
        fix = f"Set it to one of {', '.join(torch_layout.VARIANT_FLAGS)}."
        yield Finding("bad-setting", "error", f"FORGE_CPU_VARIANT is {cpu_variant.value!r}.", fix=fix)
    for name, flags in get_flag_variables(plan).items():
        try:
            shlex.split(flags)
        except ValueError:
            cause = f"{name} has an unterminated quote or a trailing backslash."
            yield Finding("bad-setting", "error", cause, flags, "Close the quote, or remove the backslash.")
    if "tests" in plan.name.split("-"):
        yield Finding("unknown-preset", "error", "A wheel has no C++ tests.", fix="Use `--preset cpu-tests`.")


def get_flag_variables(plan: Plan) -> dict[str, str]:
    """Return the cache variables with compiler and linker flags, each joined with its environment variables."""
    values = dict(plan.settings.environment)
    values |= {name: option.value for name, option in plan.settings.options.items()}
    flag_variables = {}
    for name, environment_names in _FLAG_VARIABLES.items():
        flags = [values.get(source_name) for source_name in (*environment_names, name)]
        flag_variables[name] = " ".join(filter(None, flags))
    return flag_variables


def _check_unsupported_settings(settings: Settings, preset_name: str) -> Iterator[Finding]:
    """Yield an error for unsupported command-line flags, and a warning for unsupported settings from elsewhere."""
    names_by_severity: dict[Severity, list[str]] = {"error": [], "warning": []}
    for name, option in settings.options.items():
        if name in _SUPPORTED_OPTIONS:
            continue
        if option.origin == f"-D {name}":
            names_by_severity["error"].append(name)
        else:
            names_by_severity["warning"].append(name)
    for name, dependency_setting in settings.dependencies.items():
        if dependency_setting.is_from_flag and name not in OVERLAY_DEPENDENCIES:
            names_by_severity["error"].append(f"--{name}")
    for severity, names in names_by_severity.items():
        if names:
            cause = f"The wheel is already built, so {preset_name} cannot apply {', '.join(names)}."
            yield Finding("setting-not-used", severity, cause, fix="Remove that setting, or build from source.")
