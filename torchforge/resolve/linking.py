"""Determines whether forge may select the linker."""

from torchforge.resolve.plan import Plan


def has_default_linker_script(plan: Plan) -> bool:
    """Return whether the checkout orders its code with a GNU ld script, as recent ones do on aarch64."""
    return (
        plan.machine.host.processor == "aarch64" and "USE_PRIORITIZED_TEXT_DEFAULT" in plan.checkout.cmake_identifiers
    )


def is_linker_predetermined(plan: Plan) -> bool:
    """Return whether a setting or a linker script determines the linker, so that forge must not select one."""
    settings = plan.settings
    if "FORGE_LINKER" in settings.options:
        return settings.options["FORGE_LINKER"].value == "default"
    values = [settings.environment.get("LDFLAGS", ""), *(option.value for option in settings.options.values())]
    # A -dev build drops the default script in order to use a faster linker.
    uses_script_by_default = has_default_linker_script(plan) and not settings.is_enabled("FORGE_DEV")
    return (
        any("-fuse-ld" in value or "-flto" in value for value in values)
        or "CMAKE_LINKER_TYPE" in settings.options
        or settings.is_enabled("USE_GOLD_LINKER")
        or settings.is_enabled("USE_PRIORITIZED_TEXT_FOR_LD", default=uses_script_by_default)
    )
