"""Add compiler flags that work around known toolchain problems. A finding of severity `note` announces each one."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from torchforge.common.errors import Finding
from torchforge.diagnose.checks.try_compile import CMAKE_FLAG_OPTIONS
from torchforge.discovery.compilers import Compiler
from torchforge.resolve.plan import Plan
from torchforge.settings.layer import SettingValue

INLINE_ATOMICS_FLAG = "-mno-outline-atomics"
ABI_COMPAT_FLAG = "-fclang-abi-compat=17"
FBGEMM_FLAGS = "-Wno-error=maybe-uninitialized -Wno-error=uninitialized"
_DIRECTORY_FLAGS_OPTION = "FORGE_FOLDER_FLAGS"


def apply_workarounds(plan: Plan, findings: Iterable[Finding]) -> Plan:
    """Return `plan` with the workaround for each note in `findings` whose kind the user has not skipped."""
    note_kinds = {
        finding.kind for finding in plan.settings.drop_skipped_findings(findings) if finding.severity == "note"
    }
    for kind, workaround in _WORKAROUNDS.items():
        if kind in note_kinds:
            plan = workaround(plan)
    return plan


def add_inline_atomics_flag(plan: Plan) -> Plan:
    flag = INLINE_ATOMICS_FLAG
    return _append_flags(plan, {"CFLAGS": flag, "CXXFLAGS": flag, "CUDAFLAGS": f"-Xcompiler={flag}"})


def has_clang18_mangling(compiler: Compiler | None) -> bool:
    """Return whether `compiler` is Clang 18 or later, which mangles some templates unlike all other compilers."""
    return compiler is not None and compiler.family == "clang" and compiler.version >= (18,)


def add_abi_compat_flag(plan: Plan) -> Plan:
    """Return `plan` with `ABI_COMPAT_FLAG` for each of its compilers that has the mangling of Clang 18."""
    flags = {}
    if has_clang18_mangling(plan.selection.compiler):
        # torch's extension builder compiles C++ files with CFLAGS.
        flags["CFLAGS"] = ABI_COMPAT_FLAG
        flags["CXXFLAGS"] = ABI_COMPAT_FLAG
    if has_clang18_mangling(plan.selection.cuda_host_compiler):
        flags["NVCC_APPEND_FLAGS"] = f"-Xcompiler={ABI_COMPAT_FLAG}"
    return _append_flags(plan, flags)


def _add_fbgemm_flags(plan: Plan) -> Plan:
    options = dict(plan.settings.options)
    value = f"third_party/fbgemm={FBGEMM_FLAGS}"
    if _DIRECTORY_FLAGS_OPTION in options:
        value = f"{options[_DIRECTORY_FLAGS_OPTION].value};{value}"
    options[_DIRECTORY_FLAGS_OPTION] = SettingValue(value, "forge")
    return replace(plan, settings=replace(plan.settings, options=options))


def _append_flags(plan: Plan, flags: Mapping[str, str]) -> Plan:
    """Append each value of `flags` to the environment variable of its key and to the equivalent CMake option."""
    environment = dict(plan.settings.environment)
    options = dict(plan.settings.options)
    for variable, flag in flags.items():
        environment[variable] = f"{environment.get(variable, '')} {flag}".strip()
        option_name = CMAKE_FLAG_OPTIONS.get(variable, "")
        if option_name in options:
            option = options[option_name]
            options[option_name] = SettingValue(f"{option.value} {flag}", option.origin)
    return replace(plan, settings=replace(plan.settings, environment=environment, options=options))


_WORKAROUNDS = {
    "aarch64-outline-atomics": add_inline_atomics_flag,
    "clang-abi-compat": add_abi_compat_flag,
    "new-gcc-warning-as-error": _add_fbgemm_flags,
}
