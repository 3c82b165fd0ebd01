"""Predict, before CMake runs, whether a build enables a feature."""

from collections.abc import Iterable

from torchforge.resolve.plan import Plan

_DEFAULT_OFF_PREFIXES = (
    "USE_SYSTEM_",
    "BUILD_TEST",
    "USE_ROCM",
    "USE_VULKAN",
    "USE_MIMALLOC",
    "USE_TBB",
    "USE_TENSORRT",
    "USE_ZSTD",
)


def satisfies_conditions(plan: Plan, conditions: Iterable[str]) -> bool:
    """Return whether `plan` satisfies all `conditions`.

    A condition is one or more alternatives separated by `|`. Each is a CMake option, one of forge's dependencies or a
    processor name, and a leading `!` negates it.
    """
    return all(any(_evaluate_term(plan, term) for term in condition.split("|")) for condition in conditions)


def _evaluate_term(plan: Plan, term: str) -> bool:
    if term.startswith("!"):
        return not _is_enabled(plan, term.removeprefix("!"))
    return _is_enabled(plan, term)


def _is_enabled(plan: Plan, feature: str) -> bool:
    if feature.isupper():
        return _is_option_enabled(plan, feature)
    if feature == "cuda":
        return plan.selection.toolkit is not None
    if feature == "bundled-nccl":
        return plan.selection.uses_bundled_nccl
    return feature in plan.selection.libraries or feature == plan.machine.host.processor


def _is_option_enabled(plan: Plan, option: str) -> bool:
    if option.startswith("USE_SYSTEM_") and plan.settings.is_enabled("USE_SYSTEM_LIBS"):
        return True
    is_on_by_default = option in plan.checkout.cmake_identifiers and not option.startswith(_DEFAULT_OFF_PREFIXES)
    return plan.settings.is_enabled(option, default=is_on_by_default)
