"""Selects Clang for a -dev build, because only Clang stores template instantiations in a precompiled header.

That Clang uses the C and C++ libraries of the GCC that the resolver selected. The build therefore needs no newer
libraries at run time, and is compatible with the objects from nvcc and from extensions.
"""

import shlex
from dataclasses import replace

from torchforge.common.errors import Finding
from torchforge.discovery.compilers import Compiler
from torchforge.discovery.toolchains import SETUP_ORIGIN
from torchforge.resolve.constraints import check_compiler
from torchforge.resolve.plan import Plan

# The first version with --gcc-install-dir.
MIN_CLANG_MAJOR = 16
# This version reads far less of a precompiled header than earlier ones, but is untested with older checkouts.
_FAST_CLANG_MAJOR = 23
_MIN_CHECKOUT_VERSION_FOR_FAST_CLANG = (2, 14)
_CLANG_MAJOR_FOR_OLDER_CHECKOUTS = 20


def select_dev_compiler(plan: Plan, reason_to_keep_gcc: str = "") -> Plan:
    """Return a -dev `plan` with Clang in place of GCC if possible, and with a note on the outcome.

    nvcc keeps its host compiler. `reason_to_keep_gcc` is a reason that only the back end knows.
    """
    gcc = plan.selection.compiler
    if not plan.settings.is_enabled("FORGE_DEV") or gcc is None or gcc.family == "clang":
        return plan
    reason = reason_to_keep_gcc or _get_reason_to_keep_gcc(plan)
    if reason:
        return _add_note(plan, f"{gcc} is kept, because {reason}. A -dev build would be faster with Clang.")
    setup_command = f"forge setup --preset {plan.name}"
    clang = _find_best_clang(plan)
    if clang is None:
        cause = f"{gcc} is used, because no Clang {MIN_CLANG_MAJOR} or newer with its OpenMP runtime was found."
        return _add_note(plan, cause, f"For a much faster -dev build, install one, or run: {setup_command}")

    plan = _replace_gcc(plan, gcc, clang)
    cause = (
        f"{clang} was chosen, with the libraries of {gcc}: "
        "Clang precompiles templates, which GCC instantiates again for every source."
    )
    fix = f"To keep GCC, add `-D CXX={gcc.cxx}`."
    if should_install_clang(plan):
        fix += f" Clang {_FAST_CLANG_MAJOR} would be faster: {setup_command}"
    return _add_note(plan, cause, fix)


def should_install_clang(plan: Plan) -> bool:
    """Return whether `plan` is a -dev build that a Clang from `forge setup` would make faster."""
    if not plan.settings.is_enabled("FORGE_DEV") or _get_reason_to_keep_gcc(plan):
        return False
    clang = _find_best_clang(plan)
    if clang is None:
        return True
    if clang.origin == SETUP_ORIGIN:
        # `forge setup` never replaces a package in a toolchain that it has installed.
        return False
    return _supports_fast_clang(plan) and clang.version[0] < _FAST_CLANG_MAJOR


def get_clang_package_specs(plan: Plan) -> list[str]:
    """Return the conda-forge specs of the Clang for this checkout."""
    major = _FAST_CLANG_MAJOR if _supports_fast_clang(plan) else _CLANG_MAJOR_FOR_OLDER_CHECKOUTS
    # `default*` excludes the builds of Clang that have other projects' patches.
    return [f"clangxx {major}.* default*", f"llvm-openmp {major}.*"]


def _supports_fast_clang(plan: Plan) -> bool:
    return plan.checkout.version >= _MIN_CHECKOUT_VERSION_FOR_FAST_CLANG


def _get_reason_to_keep_gcc(plan: Plan) -> str:
    """Return why Clang cannot replace the selected compiler, or "" if it can."""
    settings = plan.settings
    explicit_compiler = settings.compilers.get("cxx") or settings.compilers.get("cc")
    if explicit_compiler:
        return f"{explicit_compiler.origin} specifies it"
    if settings.is_enabled("FORGE_ASAN") or settings.is_enabled("FORGE_UBSAN"):
        return "a sanitizer's run-time library must match the compiler"
    if plan.selection.uses_bundled_nccl:
        return "the bundled NCCL passes the C++ compiler to nvcc"
    for name in ("CMAKE_C_FLAGS", "CMAKE_CXX_FLAGS"):
        if name in settings.options:
            return f"{name} is set, and would replace the flags that Clang needs (CXXFLAGS would not)"
    return ""


def _find_best_clang(plan: Plan) -> Compiler | None:
    candidates = [compiler for compiler in plan.machine.compilers if _is_usable_clang(compiler, plan)]
    if not _supports_fast_clang(plan):
        # Checkouts share toolchains, and `forge setup` for a newer one must not change the compiler of this one.
        candidates = [clang for clang in candidates if not _is_fast_clang_from_setup(clang)] or candidates
    return max(candidates, key=lambda clang: clang.version, default=None)


def _is_usable_clang(compiler: Compiler, plan: Plan) -> bool:
    return (
        compiler.family == "clang"
        and compiler.version[0] >= MIN_CLANG_MAJOR
        and compiler.openmp_library is not None
        and not any(check_compiler(compiler, plan.checkout))
    )


def _is_fast_clang_from_setup(clang: Compiler) -> bool:
    return clang.origin == SETUP_ORIGIN and clang.version[0] >= _FAST_CLANG_MAJOR


def _replace_gcc(plan: Plan, gcc: Compiler, clang: Compiler) -> Plan:
    environment = dict(plan.settings.environment)
    for name in ("CFLAGS", "CXXFLAGS"):
        environment[name] = f"{shlex.join(gcc.gcc_toolchain_flags)} {environment.get(name, '')}".strip()
    return replace(
        plan,
        selection=replace(plan.selection, compiler=clang),
        settings=replace(plan.settings, environment=environment),
        rejected_candidates=tuple(candidate for candidate in plan.rejected_candidates if candidate.root != clang.cxx),
    )


def _add_note(plan: Plan, cause: str, fix: str = "") -> Plan:
    return replace(plan, findings=(*plan.findings, Finding("dev-compiler", "note", cause, fix=fix)))
