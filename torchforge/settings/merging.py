"""Merges the layers of settings, and reports each setting that another one overrides."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torchforge.common.errors import Finding, ForgeError
from torchforge.common.libraries import DEPENDENCY_NAMES
from torchforge.settings.architectures import ArchitectureList, format_architectures, parse_architectures
from torchforge.settings.dependencies import DependencySetting, read_dependency_settings
from torchforge.settings.layer import SettingsLayer, SettingValue
from torchforge.settings.model import Settings
from torchforge.settings.normalization import normalize_variables
from torchforge.settings.preset_names import Preset, is_variant_name, parse_preset
from torchforge.settings.remote_build import merge_remote_build_settings
from torchforge.settings.unused import check_unused_settings, create_overridden_finding, remove_redacted_variables
from torchforge.settings.variables import (
    BUILD_ENVIRONMENT_VARIABLES,
    COMPILER_VARIABLES,
    VARIANT_VARIABLE,
    parse_job_count,
)

_ARCHITECTURES_VARIABLE = "TORCH_CUDA_ARCH_LIST"
_FLAGS_VARIABLE_BY_ROLE = {"cc": "CFLAGS", "cxx": "CXXFLAGS"}
_CONFLICT_FIX = "Remove one of the two settings."


def merge_layers(layers: Sequence[SettingsLayer], fallback_preset: str = "auto") -> Settings:
    """Merge `layers`, which are in descending priority, over the variables of the preset that they select."""
    remote_build = merge_remote_build_settings(layers)
    findings = list(check_unused_settings(layers, remote_build))
    preset = _select_preset(layers, fallback_preset, findings)
    layers = [remove_redacted_variables(layer, findings) for layer in layers]

    dependencies = {name: DependencySetting() for name in DEPENDENCY_NAMES}
    variables: dict[str, SettingValue] = {}
    preset_layer = SettingsLayer(f"preset {preset.name}", variables=preset.variables)
    for layer in reversed([*layers, preset_layer]):
        for name, setting in read_dependency_settings(layer, findings).items():
            dependencies[name] = setting.merge_over(dependencies[name])
        variables.update(normalize_variables(layer, findings))
    dependencies["cuda"] = _apply_preset_cuda_switch(preset, dependencies["cuda"], findings)
    findings += _check_preset_overrides(preset, variables)

    # Each variable that has a field in Settings is popped, so that only the CMake options remain.
    architecture_setting = variables.pop(_ARCHITECTURES_VARIABLE, None)
    architectures = _select_architectures(preset, architecture_setting, dependencies["cuda"], findings)
    variables.pop(VARIANT_VARIABLE, None)
    job_count = _pop_job_count(variables)
    prefix_path = _pop_prefix_path(variables)
    environment = _pop_build_environment(variables)
    compilers = _pop_compilers(variables, environment)
    return Settings(
        preset=preset,
        python=_select_python(layers),
        dependencies=dependencies,
        architectures=architectures,
        compilers=compilers,
        options=dict(sorted(variables.items())),
        environment=environment,
        prefix_path=prefix_path,
        jobs=job_count,
        skipped_checks=frozenset(kind for layer in layers for kind in layer.skipped_checks),
        findings=tuple(findings),
        remote_build=remote_build,
    )


def _select_preset(layers: Sequence[SettingsLayer], fallback_preset: str, findings: list[Finding]) -> Preset:
    """Return the preset of the first layer that has one.

    PYTORCH_VARIANT replaces the preset of a lower-priority layer, unless that preset has the variant as its base.
    """
    preset_name = fallback_preset
    preset_index = len(layers)
    for index, layer in enumerate(layers):
        if layer.preset is not None:
            preset_name = layer.preset
            preset_index = index
            break
    preset = parse_preset(preset_name)

    for index, layer in enumerate(layers):
        variant = layer.variables.get(VARIANT_VARIABLE, "").strip()
        if not variant:
            continue
        if variant == preset.base:
            return preset
        origin = layer.get_variable_origin(VARIANT_VARIABLE)
        # A variant is a kind of source build, so it does not replace a preset that builds over a wheel.
        if preset_index <= index or not preset.accepts_variant:
            findings.append(
                create_overridden_finding(VARIANT_VARIABLE, SettingValue(variant, origin), f"the preset {preset.name}")
            )
            return preset
        if not is_variant_name(variant):
            raise ForgeError(
                "unknown-preset",
                f"{VARIANT_VARIABLE} is {variant!r} ({origin}), and forge builds only for the CPU and CUDA.",
                fix="Set it to `cpu` or to a CUDA version such as `cu132`, or select a preset with `--preset`.",
            )
        return parse_preset(variant)
    return preset


def _select_python(layers: Sequence[SettingsLayer]) -> SettingValue | None:
    for layer in layers:
        if layer.python:
            return SettingValue(layer.python, layer.get_key_origin("python"))
    return None


def _apply_preset_cuda_switch(preset: Preset, cuda: DependencySetting, findings: list[Finding]) -> DependencySetting:
    """Return `cuda` with the switch that the preset's name implies: `cpu` never builds CUDA, `cu121` always does."""
    preset_switch = preset.variables.get("USE_CUDA", "").lower()
    if not preset_switch or cuda.switch == preset_switch:
        return cuda
    if cuda.switch or cuda.is_from_flag:
        origin = cuda.switch_origin or cuda.origin
        findings.append(
            Finding(
                "conflicting-settings",
                "error" if cuda.is_from_flag else "warning",
                f"The preset {preset.name} has CUDA {preset_switch}, which overrules {origin}.",
                fix=_CONFLICT_FIX,
            )
        )
    return replace(cuda, switch=preset_switch, switch_origin=f"preset {preset.name}")


def _check_preset_overrides(preset: Preset, variables: Mapping[str, SettingValue]) -> list[Finding]:
    """Return a warning for each variable of `preset` that has another value in the merged `variables`."""
    findings = []
    for name, preset_value in preset.variables.items():
        setting = variables.get(name)
        if setting and setting.value != preset_value:
            cause = f"{name}={setting.value} ({setting.origin}) overrules the preset {preset.name}."
            findings.append(Finding("conflicting-settings", "warning", cause, fix=_CONFLICT_FIX))
    return findings


def _select_architectures(
    preset: Preset, setting: SettingValue | None, cuda: DependencySetting, findings: list[Finding]
) -> ArchitectureList | None:
    """Return the architectures in the preset's name, or else those in `setting`, which is TORCH_CUDA_ARCH_LIST."""
    if setting is None:
        return preset.architectures
    if preset.architectures:
        preset_value = format_architectures(preset.architectures.entries)
        if _extract_architecture_codes(setting.value) != _extract_architecture_codes(preset_value):
            findings.append(create_overridden_finding(_ARCHITECTURES_VARIABLE, setting, f"the preset {preset.name}"))
        return preset.architectures
    if cuda.switch == "off":
        if setting.origin.startswith("-D"):
            findings.append(create_overridden_finding(_ARCHITECTURES_VARIABLE, setting, cuda.switch_origin))
        return None
    return parse_architectures(setting.value, setting.origin)


def _extract_architecture_codes(text: str) -> list[str]:
    """Return codes such as `90a`. Unlike `parse_architectures`, this accepts any `text`."""
    return sorted(re.findall(r"[0-9]+[af]?", text.replace(".", "")))


def _pop_job_count(variables: dict[str, SettingValue]) -> int | None:
    setting = variables.pop("MAX_JOBS", None)
    if setting is None:
        return None
    return parse_job_count(setting.value, setting.origin)


def _pop_prefix_path(variables: dict[str, SettingValue]) -> tuple[str, ...]:
    setting = variables.pop("CMAKE_PREFIX_PATH", None)
    if setting is None:
        return ()
    return tuple(prefix for prefix in setting.value.split(os.pathsep) if prefix)


def _pop_build_environment(variables: dict[str, SettingValue]) -> dict[str, str]:
    """Remove and return the variables for the preset's environment, with the defaults that setup.py derives."""
    environment = {name: variables.pop(name).value for name in BUILD_ENVIRONMENT_VARIABLES if name in variables}
    if "CFLAGS" in environment:
        environment.setdefault("CXXFLAGS", environment["CFLAGS"])
    if "PYTORCH_BUILD_VERSION" in environment:
        environment.setdefault("PYTORCH_BUILD_NUMBER", "1")
    return environment


def _pop_compilers(variables: dict[str, SettingValue], environment: dict[str, str]) -> dict[str, SettingValue]:
    """Remove and return the compilers by role, and prepend their arguments to CFLAGS and CXXFLAGS in `environment`."""
    compilers = {}
    for role, synonyms in COMPILER_VARIABLES.items():
        setting = variables.pop(synonyms[0], None)
        if setting is None:
            continue
        program, *arguments = _split_compiler_command(setting.value)
        compilers[role] = SettingValue(program, setting.origin)
        flags_variable = _FLAGS_VARIABLE_BY_ROLE.get(role)
        if flags_variable and arguments:
            environment[flags_variable] = f"{shlex.join(arguments)} {environment.get(flags_variable, '')}".strip()
    return compilers


def _split_compiler_command(command: str) -> list[str]:
    """Split a value such as `ccache gcc -m64` into the compiler and its arguments. forge adds the launcher itself."""
    if os.path.exists(command):
        return [command]
    try:
        arguments = shlex.split(command)
    except ValueError:
        return [command]
    while arguments and os.path.basename(arguments[0]) in ("ccache", "sccache"):
        del arguments[0]
    return arguments or [command]
