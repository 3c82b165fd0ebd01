"""The environment that a process needs to load code that was built with a sanitizer."""

from __future__ import annotations

from collections.abc import Mapping

_ASAN_OPTIONS = (
    # Python frees little memory at exit.
    "detect_leaks=0",
    "verify_asan_link_order=0",
    # The CUDA driver maps memory into the shadow gap.
    "protect_shadow_gap=0",
    "detect_odr_violation=0",
    # Uninstrumented code resizes the same containers, and may use its own allocator.
    "detect_container_overflow=0",
    "alloc_dealloc_mismatch=0",
    "allocator_may_return_null=1",
)
_DEFAULT_VARIABLES = {
    "ASAN_OPTIONS": ":".join(_ASAN_OPTIONS),
    "UBSAN_OPTIONS": "print_stacktrace=1:halt_on_error=1",
    # By default pytest captures descriptor 2, which loses the report when the sanitizer aborts the process.
    "PYTEST_ADDOPTS": "--capture=sys",
}


def create_sanitizer_environment(environment: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str]:
    """Return a copy of `environment` with the sanitizer options that the preset's CMake `variables` require.

    The options are prepended, so those already in `environment` take precedence.
    """
    child_environment = dict(environment)
    if not variables.get("FORGE_SANITIZER_FLAGS"):
        return child_environment
    prefixes = {**_DEFAULT_VARIABLES, "LD_PRELOAD": variables["FORGE_SANITIZER_PRELOAD"].replace(";", " ")}
    for name, prefix in prefixes.items():
        user_value = environment.get(name, "")
        if not user_value.startswith(prefix):
            child_environment[name] = f"{prefix} {user_value}".strip()
    return child_environment
