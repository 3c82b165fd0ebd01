"""Converts a plan into the cache variables and the environment that the checkout's CMake reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torchforge.presets.dev import get_dev_variables
from torchforge.presets.launcher import compute_preset_digest, get_launcher_variables
from torchforge.presets.libraries import get_dependency_variables, get_toolkit_layout_variables
from torchforge.presets.sanitizers import get_sanitizer_variables
from torchforge.presets.tuning import DEBUG_INFO_VARIABLE, DEVICE_DEBUG_VARIABLE, NARROW_VARIABLE, OPTIMIZE_VARIABLE
from torchforge.resolve.linking import has_default_linker_script
from torchforge.resolve.plan import Plan
from torchforge.runtime.workspace import get_forge_directory, get_ninja_copy_path
from torchforge.settings.architectures import format_architectures
from torchforge.settings.variables import BUILD_ENVIRONMENT_VARIABLES

_DEFAULT_SWITCHES = {
    # PyTorch would otherwise enable these by itself, for example when it detects ROCm.
    "BUILD_TEST": "OFF",
    "USE_ROCM": "OFF",
    "USE_XPU": "OFF",
    "BUILD_PYTHON": "ON",
    "USE_NUMPY": "ON",
}
_TUNING_VARIABLES = (OPTIMIZE_VARIABLE, DEBUG_INFO_VARIABLE, NARROW_VARIABLE, DEVICE_DEBUG_VARIABLE)
# Only forge's CMake modules read these, so they cannot affect a cached search or check of the tree.
_FORGE_ONLY_VARIABLES = (*_TUNING_VARIABLES, "FORGE_LINK_JOBS", "FORGE_HEAVY_JOBS", "FORGE_LINKER_FLAGS")
# Each job pool gets half of the memory: a large link takes about 4 GB, an attention kernel about 5 GB.
_BYTES_PER_LINK_JOB = 8 * 2**30
_BYTES_PER_HEAVY_JOB = 10 * 2**30
# CMake 4 rejects the third-party projects that declare an older `cmake_minimum_required`.
_MIN_POLICY_VERSION = "3.5"


@dataclass(frozen=True)
class CMakeInputs:
    variables: dict[str, str]
    environment: dict[str, str | None]
    """A value of None unsets the variable."""
    copied_modules: tuple[Path, ...] = ()
    """The files of forge that the build runs, in addition to the `runtime` package."""
    extra_input_files: tuple[Path, ...] = ()
    """Further files whose modification invalidates the plan."""
    pinned_defines: Mapping[str, str] = field(default_factory=dict)
    """Values that replace the recorded `-D` flags of the same names."""

    @property
    def digest(self) -> str:
        """The digest of all that CMake's searches and checks can depend on. Their cached results expire with it."""
        variables = {name: value for name, value in self.variables.items() if name not in _FORGE_ONLY_VARIABLES}
        return compute_preset_digest([variables, self.environment])


def create_source_inputs(plan: Plan) -> CMakeInputs:
    """Return the CMake inputs of a source build of `plan`."""
    user_options = {name: option.value for name, option in plan.settings.options.items()}
    default_switches = _get_default_switches(plan)
    resolved_variables = {
        **_get_compiler_variables(plan),
        **_get_python_variables(plan),
        **get_dependency_variables(plan),
        "CMAKE_BUILD_TYPE": plan.build_type,
    }
    # Each group overrides the groups before it.
    variables = {
        **plan.checkout.packaging.backend_variables,
        **default_switches,
        **_get_default_build_variables(plan),
        **get_dev_variables(plan),
        **user_options,
        **resolved_variables,
        **_get_layout_variables(plan),
        **_get_tree_environment_variables(plan),
        **get_launcher_variables(plan),
    }
    variables |= get_toolkit_layout_variables(plan, variables)
    variables |= get_sanitizer_variables(plan)
    variables["FORGE_VERIFY"] = ";".join(
        _list_verified_names(plan, resolved_variables, default_switches | user_options)
    )
    return CMakeInputs(dict(sorted(variables.items())), _get_environment(plan))


def _list_verified_names(plan: Plan, resolved_variables: Mapping[str, str], options: Mapping[str, str]) -> list[str]:
    """Return the variables that must still have the preset's value when CMake has finished configuring."""
    if "plan-not-met" in plan.settings.skipped_checks:
        return []
    names = set(resolved_variables)
    for name, value in options.items():
        if name.startswith(("USE_", "BUILD_")) and value in ("ON", "OFF"):
            names.add(name)
    return sorted(names)


def _get_default_switches(plan: Plan) -> dict[str, str]:
    switches = {name: value for name, value in _DEFAULT_SWITCHES.items() if name in plan.checkout.cmake_identifiers}
    if plan.linker_flags and has_default_linker_script(plan):
        switches["USE_PRIORITIZED_TEXT_FOR_LD"] = "OFF"
    return switches


def _get_default_build_variables(plan: Plan) -> dict[str, str]:
    memory_bytes = plan.machine.host.memory
    return {
        "CMAKE_POLICY_VERSION_MINIMUM": _MIN_POLICY_VERSION,
        # PyTorch has no C++ modules. The scan is slow, and omits the flags by which Clang uses GCC's library.
        "CMAKE_CXX_SCAN_FOR_MODULES": "OFF",
        "FORGE_LINKER_FLAGS": ";".join(plan.linker_flags),
        "FORGE_LINK_JOBS": str(max(1, memory_bytes // _BYTES_PER_LINK_JOB)),
        "FORGE_HEAVY_JOBS": str(max(1, memory_bytes // _BYTES_PER_HEAVY_JOB)),
        # These are set even when empty, so that a configure without --fresh clears their cached values.
        **dict.fromkeys(_TUNING_VARIABLES, ""),
    }


def _get_compiler_variables(plan: Plan) -> dict[str, str]:
    compiler = plan.selection.compiler
    if compiler is None:
        return {}
    return {"CMAKE_C_COMPILER": str(compiler.cc), "CMAKE_CXX_COMPILER": str(compiler.cxx)}


def _get_python_variables(plan: Plan) -> dict[str, str]:
    python = plan.machine.python
    numpy_include_dir = python.numpy_include_dir if plan.settings.is_enabled("USE_NUMPY", default=True) else None
    build_system = plan.checkout.build_system
    return build_system.get_cmake_variables(python.executable, python.include_dir, python.library, numpy_include_dir)


def _get_layout_variables(plan: Plan) -> dict[str, str]:
    """Return the variables that locate the install prefix, the target Python and forge's support files."""
    checkout = plan.checkout
    python = plan.machine.python
    variables = {
        "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
        # Otherwise a configure after the first build finds the installed copies of third-party headers.
        "CMAKE_FIND_NO_INSTALL_PREFIX": "ON",
        "CMAKE_INSTALL_PREFIX": str(checkout.root / checkout.package),
        "CMAKE_MAKE_PROGRAM": str(get_ninja_copy_path(checkout.root)),
        "CMAKE_PREFIX_PATH": ";".join([str(python.site_packages), *plan.settings.prefix_path]),
        "CMAKE_PROJECT_INCLUDE": str(get_forge_directory(checkout.root) / "cmake/Forge.cmake"),
        "FORGE_EXTENSION_SUFFIX": python.extension_suffix,
        "FORGE_PACKAGE": checkout.package,
        "FORGE_PYTHON": str(python.executable),
        "FORGE_PYTHON_INCLUDE_DIR": str(python.include_dir),
    }
    if plan.selection.uses_bundled_nccl and checkout.bundled_nccl.pinned_tag:
        variables["FORGE_NCCL_TAG"] = checkout.bundled_nccl.pinned_tag
    return variables


def _get_tree_environment_variables(plan: Plan) -> dict[str, str]:
    """Return cache variables that hold the environment variables which the tree reads.

    forge's CMake modules export them from the cache, so that they also apply when ninja reruns CMake.
    """
    environment = plan.settings.tree_environment
    variables = {f"FORGE_ENV_{name}": value for name, value in environment.items() if value is not None}
    variables["FORGE_TREE_ENVIRONMENT"] = ";".join(environment)
    return variables


def _get_environment(plan: Plan) -> dict[str, str | None]:
    selection = plan.selection
    environment: dict[str, str | None] = {**dict.fromkeys(BUILD_ENVIRONMENT_VARIABLES), **plan.settings.environment}
    # Nested CMake runs do not inherit the cache, and PyTorch reads the architectures from the environment too.
    environment["CMAKE_POLICY_VERSION_MINIMUM"] = _MIN_POLICY_VERSION
    environment["TORCH_CUDA_ARCH_LIST"] = format_architectures(selection.architectures) or None
    environment["CUDAHOSTCXX"] = None
    if selection.cuda_host_compiler:
        environment["CUDAHOSTCXX"] = str(selection.cuda_host_compiler.cxx)
    if selection.uses_bundled_nccl:
        environment["MAX_JOBS"] = str(plan.local_jobs)
    return dict(sorted(environment.items()))
