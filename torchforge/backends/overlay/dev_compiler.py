"""The Clang of a `wheel-dev` preset, which is the one that a source build would select."""

from collections.abc import Mapping
from dataclasses import replace

from torchforge.backends.overlay.engine.wheel import Wheel
from torchforge.common.directories import get_user_cache_directory
from torchforge.discovery.compilers import Compiler
from torchforge.presets.launcher import get_launcher_variables
from torchforge.resolve.dev_compiler import select_dev_compiler
from torchforge.resolve.plan import Plan
from torchforge.settings.layer import SettingValue

_MIN_CLANG_MAJOR_FOR_COMPATIBILITY_FLAGS = 18
_COMPATIBILITY_FLAGS = (
    # Mangle template names like GCC.
    "-fclang-abi-compat=17",
    # Clang would give a reference to a hidden function hidden visibility, and the overlay could then not import it
    # from the wheel. These flags give every undefined symbol default visibility, and change no definition.
    "-fvisibility-from-dllstorageclass",
    "-fvisibility-dllexport=keep",
    "-fvisibility-nodllstorageclass=keep",
    "-fvisibility-externs-dllimport=keep",
    "-fvisibility-externs-nodllstorageclass=default",
)
# pybind11 3 has this header, and shares its registry of types between modules of both compilers.
_PORTABLE_PYBIND11_HEADER = "conduit/pybind11_platform_abi_id.h"


def select_overlay_clang(plan: Plan, wheel: Wheel) -> tuple[Plan, Compiler | None]:
    """Return `plan` with a note on the compiler of a -dev build, and the Clang to use beside its GCC, if any."""
    settings = replace(plan.settings, options=remove_flag_options(plan.settings.options))
    dev_plan = select_dev_compiler(replace(plan, settings=settings), get_reason_wheel_needs_gcc(wheel))
    plan = replace(plan, findings=dev_plan.findings, rejected_candidates=dev_plan.rejected_candidates)
    if dev_plan.selection.compiler == plan.selection.compiler:
        return plan, None
    return plan, dev_plan.selection.compiler


def get_reason_wheel_needs_gcc(wheel: Wheel) -> str:
    """Return why Clang's objects cannot be overlaid on `wheel`, or "" if they can."""
    pybind11_directory = wheel.package_directory / "include/pybind11"
    if pybind11_directory.is_dir() and not (pybind11_directory / _PORTABLE_PYBIND11_HEADER).exists():
        return f"the pybind11 of torch {wheel.version} does not share its types with code from another compiler"
    return ""


def remove_flag_options(options: Mapping[str, SettingValue]) -> dict[str, SettingValue]:
    """Return `options` without those that replace Clang's flags in a source build. An overlay appends them."""
    return {name: value for name, value in options.items() if name not in ("CMAKE_C_FLAGS", "CMAKE_CXX_FLAGS")}


def get_clang_variables(plan: Plan, clang: Compiler | None) -> dict[str, str]:
    """Return the cache variables for `clang`. The flags also apply to a Clang that is the selection's compiler."""
    compiler = clang or plan.selection.compiler
    flags: list[str] = []
    launcher = ""
    if clang and plan.selection.compiler:
        flags += plan.selection.compiler.gcc_toolchain_flags
        clang_plan = replace(plan, selection=replace(plan.selection, compiler=clang))
        launcher = get_launcher_variables(clang_plan)["CMAKE_CXX_COMPILER_LAUNCHER"]
        launcher = launcher.replace(";--", f";FORGE_PRECOMPILE_DIR={get_user_cache_directory() / 'precompiled'};--", 1)
    if compiler and compiler.family == "clang":
        # The wheel's sleef.h was generated for GCC.
        flags.append("-Wno-ignored-attributes")
        if compiler.version[0] >= _MIN_CLANG_MAJOR_FOR_COMPATIBILITY_FLAGS:
            flags += _COMPATIBILITY_FLAGS
    return {
        "FORGE_CLANG": str(clang.cxx) if clang else "",
        "FORGE_CLANG_FLAGS": ";".join(flags),
        "FORGE_CLANG_LAUNCHER": launcher,
    }
