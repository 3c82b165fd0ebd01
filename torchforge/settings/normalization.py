"""Converts the variables of one layer to canonical names and values.

This precedes merging, so that a higher-priority layer wins whichever synonym it uses.
"""

from collections.abc import Sequence

from torchforge.common.errors import Finding
from torchforge.settings.dependencies import DEPENDENCY_VARIABLES
from torchforge.settings.layer import ENVIRONMENT_SOURCE, SettingsLayer, SettingValue, parse_boolean
from torchforge.settings.unused import create_overridden_finding
from torchforge.settings.variables import (
    BUILD_TYPE_SWITCHES,
    COMPILER_VARIABLES,
    JOB_COUNT_VARIABLES,
    RENAMED_VARIABLES,
    RESERVED_VARIABLES,
)

_BUILD_TYPE_BY_LOWER_CASE = {
    name.lower(): name for name in ("Release", "Debug", "RelWithDebInfo", "MinSizeRel", "RelWithAssert")
}


def normalize_variables(layer: SettingsLayer, findings: list[Finding]) -> dict[str, SettingValue]:
    """Return the variables of `layer`, except DEPENDENCY_VARIABLES, and append a finding for each that is dropped."""
    variables = {
        RENAMED_VARIABLES.get(name, name): SettingValue(value, layer.get_variable_origin(name))
        for name, value in layer.variables.items()
        if name not in DEPENDENCY_VARIABLES
    }
    for synonyms in (*COMPILER_VARIABLES.values(), JOB_COUNT_VARIABLES):
        _merge_synonyms(variables, synonyms, findings)
    _convert_build_type_switches(variables, findings)
    _remove_reserved_variables(variables, layer.source, findings)
    return {
        name: SettingValue(_normalize_value(name, setting.value), setting.origin) for name, setting in variables.items()
    }


def _merge_synonyms(variables: dict[str, SettingValue], synonyms: Sequence[str], findings: list[Finding]) -> None:
    """Store the value of the first of `synonyms` that is set under `synonyms[0]`, and remove the others."""
    defined_names = [name for name in synonyms if name in variables]
    if not defined_names:
        return
    selected_name, *other_names = defined_names
    selected = variables.pop(selected_name)
    for name in other_names:
        other = variables.pop(name)
        if other.value != selected.value:
            findings.append(create_overridden_finding(name, other, selected_name))
    variables[synonyms[0]] = selected


def _convert_build_type_switches(variables: dict[str, SettingValue], findings: list[Finding]) -> None:
    """Replace DEBUG and REL_WITH_DEB_INFO with CMAKE_BUILD_TYPE, unless that is already set."""
    for name, build_type in BUILD_TYPE_SWITCHES.items():
        switch = variables.pop(name, None)
        # Other tools also read DEBUG (DEBUG=*), and setup.py treats every value that is not true as false.
        if switch is None or not parse_boolean(switch.value):
            continue
        selected = variables.setdefault("CMAKE_BUILD_TYPE", SettingValue(build_type, switch.origin))
        if selected.value.lower() != build_type.lower():
            findings.append(
                create_overridden_finding(name, switch, f"the build type {selected.value} ({selected.origin})")
            )


def _remove_reserved_variables(variables: dict[str, SettingValue], source: str, findings: list[Finding]) -> None:
    for name in sorted(variables.keys() & RESERVED_VARIABLES.keys()):
        setting = variables.pop(name)
        if name == "CMAKE_GENERATOR" and setting.value == "Ninja":
            continue
        findings.append(
            Finding(
                "setting-not-used",
                "warning" if source == ENVIRONMENT_SOURCE else "error",
                f"{name} cannot be set: {RESERVED_VARIABLES[name]}.",
                f"{setting.origin}: {setting.value}",
                "Remove the setting.",
            )
        )


def _normalize_value(name: str, value: str) -> str:
    if name == "CMAKE_BUILD_TYPE":
        return _BUILD_TYPE_BY_LOWER_CASE.get(value.lower(), value)
    if name.startswith(("USE_", "BUILD_")):
        match parse_boolean(value):
            case True:
                return "ON"
            case False:
                return "OFF"
    return value
