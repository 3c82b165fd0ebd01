"""Converts the plan of a `wheel` preset to the cache variables that the overlay engine reads."""

import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from torchforge.backends.overlay.dev_compiler import get_clang_variables
from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.planning import WheelPlan
from torchforge.backends.overlay.supported_settings import SOURCE_BUILD_VARIABLES, get_flag_variables
from torchforge.common.directories import PACKAGE_DIRECTORY, get_user_cache_directory
from torchforge.presets.cmake_inputs import CMakeInputs, create_source_inputs
from torchforge.presets.support_files import list_overlay_engine_files, list_source_files
from torchforge.runtime.digest import compute_digest
from torchforge.runtime.workspace import get_package_copy_path

# The parts of forge that are copied into the checkout, so that `cmake --build` can run the engine without forge.
_ENGINE_CMAKE_MODULE = "backends/overlay/engine/support/Overlay.cmake"
_MIN_ENGINE_PYTHON_VERSION = (3, 9)
_ENGINE_DIGEST_LENGTH = 12


def get_overlay_inputs(plan: WheelPlan) -> CMakeInputs:
    engine_files = list_overlay_engine_files()
    source_build_inputs = create_source_inputs(plan)
    selection = plan.selection
    variables = {name: source_build_inputs.variables.get(name, "") for name in SOURCE_BUILD_VARIABLES}
    variables |= get_flag_variables(plan)
    variables |= get_clang_variables(plan, plan.clang)
    variables |= {
        "FORGE_BASE": plan.base.commit,
        "FORGE_CACHE_DIR": str(get_user_cache_directory() / "overlay"),
        "FORGE_COMPILER_FAMILY": selection.compiler.family if selection.compiler else "",
        "FORGE_CPU_VARIANT": _select_cpu_variant(plan),
        "FORGE_ENGINE_DIGEST": _compute_engine_digest(engine_files),
        "FORGE_INCLUDE_DIRS": ";".join(map(str, _get_include_dirs(plan))),
        "FORGE_JOBS": str(plan.jobs),
        "FORGE_NVCC": str(selection.toolkit.nvcc) if selection.toolkit else "",
        "FORGE_SOURCE_BUILD": plan.source_build_command,
        "FORGE_WHEEL_DIGEST": plan.wheel.digest,
        "FORGE_WHEEL_SITE": str(plan.wheel.site_packages),
        "FORGE_YAML": _find_yaml_directory(),
    }
    # The engine reads the variables above. Those below are for CMake only.
    variables["FORGE_VARIABLES"] = ";".join(sorted(variables))
    variables |= {
        "CMAKE_PROJECT_INCLUDE": str(get_package_copy_path(plan.checkout.root) / _ENGINE_CMAKE_MODULE),
        # CMake itself compiles nothing in an overlay build, so its compiler checks would only take time.
        "CMAKE_C_COMPILER_FORCED": "ON",
        "CMAKE_CXX_COMPILER_FORCED": "ON",
        "FORGE_ENGINE_PYTHON": _select_engine_python(plan),
    }
    input_files = [plan.wheel.record_file]
    if plan.clang:
        input_files.append(plan.clang.cxx)
    pinned_defines = {}
    if "FORGE_BASE" in plan.settings.options:
        # A revision such as HEAD moves with the next commit, whose edits would then count as part of the wheel.
        pinned_defines["FORGE_BASE"] = plan.base.commit
    return CMakeInputs(
        variables=dict(sorted(variables.items())),
        environment=source_build_inputs.environment,
        copied_modules=tuple(engine_files),
        extra_input_files=tuple(input_files),
        pinned_defines=pinned_defines,
    )


def _select_cpu_variant(plan: WheelPlan) -> str:
    """Return FORGE_CPU_VARIANT, or else the widest vector variant that this CPU supports."""
    option = plan.settings.options.get("FORGE_CPU_VARIANT")
    if option:
        return option.value
    supported_variants = [
        variant
        for variant, required_flags in torch_layout.VARIANT_CPU_FEATURES.items()
        if required_flags <= plan.machine.host.cpu_flags
    ]
    return supported_variants[-1]


def _compute_engine_digest(engine_files: Sequence[Path]) -> str:
    files = [*engine_files, *list_source_files(PACKAGE_DIRECTORY / "runtime")]
    return compute_digest(b"".join(file.read_bytes() for file in files), _ENGINE_DIGEST_LENGTH)


def _get_include_dirs(plan: WheelPlan) -> list[Path]:
    python = plan.machine.python
    include_dirs: list[Path | None] = []
    if plan.selection.toolkit:
        include_dirs += plan.selection.toolkit.include_dirs
    include_dirs += [library.include_dir for library in plan.selection.libraries.values()]
    include_dirs += [python.include_dir, python.numpy_include_dir]
    include_dirs += [Path(prefix, "include") for prefix in plan.settings.prefix_path]
    return [directory for directory in include_dirs if directory and directory != Path("/usr/include")]


def _find_yaml_directory() -> str:
    """Return the directory of forge's PyYAML package, or "" if there is none."""
    module_spec = find_spec("yaml")
    if module_spec is None or not module_spec.origin:
        return ""
    return str(Path(module_spec.origin).parent)


def _select_engine_python(plan: WheelPlan) -> str:
    """Return the target Python if it can run the engine, or else the interpreter that runs forge."""
    python = plan.machine.python
    if python.version >= _MIN_ENGINE_PYTHON_VERSION:
        return str(python.executable)
    return os.path.realpath(sys.executable)
