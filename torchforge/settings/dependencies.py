"""Reduces the flags, keys and variables of one layer to one setting for each dependency."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from torchforge.common.errors import Finding, ForgeError
from torchforge.common.libraries import BLAS_LIBRARY_NAMES, CMAKE_SWITCHES, DEPENDENCY_NAMES
from torchforge.settings.layer import FLAGS_SOURCE, SWITCH_VALUES, SettingsLayer, SettingValue, require_boolean
from torchforge.settings.variables import (
    DEPENDENCY_PATH_VARIABLES,
    INCLUDE_VARIABLES,
    LIBRARY_VARIABLES,
    NVCC_VARIABLES,
    ROOT_VARIABLES,
)

DEPENDENCY_VARIABLES = DEPENDENCY_PATH_VARIABLES | {*NVCC_VARIABLES, *CMAKE_SWITCHES.values(), "USE_SYSTEM_NCCL"}
"""The variables that this module consumes. They are not forwarded to CMake."""
_SWITCHES_WITHOUT_INSTALLATION = ("off", "bundled")


@dataclass(frozen=True)
class DependencySetting:
    switch: str = ""
    """One of SWITCH_VALUES. If it is empty, the dependency is used if it is found."""
    switch_origin: str = ""
    root: Path | None = None
    include_dir: Path | None = None
    library_dir: Path | None = None
    origin: str = ""
    """The origin of the three paths."""
    is_from_flag: bool = False

    @property
    def has_explicit_path(self) -> bool:
        return bool(self.origin)

    @property
    def excludes_installation(self) -> bool:
        """Whether the switch rules out an installed copy of the dependency."""
        return self.switch in _SWITCHES_WITHOUT_INSTALLATION

    def merge_over(self, lower: DependencySetting) -> DependencySetting:
        """Return this setting, completed from the lower-priority setting `lower`.

        The switch and the paths can come from different layers, but a path overrides a lower `off` or `bundled`.
        """
        if self.switch and self.has_explicit_path:
            return self
        if self.switch:
            return replace(lower, switch=self.switch, switch_origin=self.switch_origin, is_from_flag=self.is_from_flag)
        if not self.has_explicit_path:
            return lower
        if lower.excludes_installation:
            return self
        return replace(self, switch=lower.switch, switch_origin=lower.switch_origin)


class _PathSetting(NamedTuple):
    path: Path
    origin: str


def read_dependency_settings(layer: SettingsLayer, findings: list[Finding]) -> dict[str, DependencySetting]:
    """Return the setting of every dependency in `layer`, and append a warning to `findings` for conflicting paths."""
    dependencies = {}
    for name in DEPENDENCY_NAMES:
        paths = _read_paths(name, layer, findings)
        switch = _read_switch(name, layer)
        dependencies[name] = replace(
            paths, switch=switch.value, switch_origin=switch.origin, is_from_flag=layer.source == FLAGS_SOURCE
        )
    # A build has one BLAS, so selecting one disables the others.
    selected_blas = _find_selected_blas(dependencies)
    if selected_blas:
        origin = dependencies[selected_blas].switch_origin or dependencies[selected_blas].origin
        for name in BLAS_LIBRARY_NAMES:
            if name != selected_blas:
                dependencies[name] = DependencySetting("off", origin)
    return dependencies


def _find_selected_blas(dependencies: dict[str, DependencySetting]) -> str | None:
    for name in BLAS_LIBRARY_NAMES:
        if dependencies[name].switch == "on":
            return name
    for name in BLAS_LIBRARY_NAMES:
        if dependencies[name].has_explicit_path and dependencies[name].switch != "off":
            return name
    return None


def _read_switch(name: str, layer: SettingsLayer) -> SettingValue:
    """Return the switch of the dependency `name`. Its flag or key overrides the variables."""
    variable_switch = _read_switch_variables(name, layer)
    key_value = layer.roots.get(name)
    key_origin = layer.get_key_origin(name)
    if key_value in SWITCH_VALUES:
        if key_value in ("bundled", "system") and name != "nccl":
            cause = f"{key_origin} cannot be '{key_value}'."
            raise ForgeError("bad-setting", cause, fix="Specify a directory, `on` or `off`.")
        return SettingValue(key_value, key_origin)
    if key_value and variable_switch.value in _SWITCHES_WITHOUT_INSTALLATION:
        raise ForgeError(
            "conflicting-settings",
            f"{key_origin} specifies a {name} installation, but {variable_switch.origin} disables it.",
            fix="Remove one of the two settings.",
        )
    return variable_switch


def _read_switch_variables(name: str, layer: SettingsLayer) -> SettingValue:
    """Return the switch that USE_<NAME>, USE_SYSTEM_NCCL or BLAS sets for `name`; it is empty if none does."""
    switch = SettingValue("", "")
    if name == "nccl" and "USE_SYSTEM_NCCL" in layer.variables:
        origin = layer.get_variable_origin("USE_SYSTEM_NCCL")
        uses_system_nccl = require_boolean(layer.variables["USE_SYSTEM_NCCL"], origin)
        switch = SettingValue("system" if uses_system_nccl else "bundled", origin)
    switch_variable = CMAKE_SWITCHES.get(name)
    if switch_variable and switch_variable in layer.variables:
        origin = layer.get_variable_origin(switch_variable)
        if not require_boolean(layer.variables[switch_variable], origin):
            switch = SettingValue("off", origin)
        elif not switch.value:
            switch = SettingValue("on", origin)
    if name in BLAS_LIBRARY_NAMES and "BLAS" in layer.variables:
        is_selected = layer.variables["BLAS"].lower() == name
        switch = SettingValue("on" if is_selected else "off", layer.get_variable_origin("BLAS"))
    return switch


def _read_paths(name: str, layer: SettingsLayer, findings: list[Finding]) -> DependencySetting:
    """Return a setting with only the paths of the dependency `name`. Its flag or key overrides the variables."""
    key_value = layer.roots.get(name)
    if key_value and key_value not in SWITCH_VALUES:
        return DependencySetting(root=Path(key_value), origin=layer.get_key_origin(name))

    roots = _read_path_variables(layer, ROOT_VARIABLES[name])
    if name == "cuda":
        for nvcc in _read_path_variables(layer, NVCC_VARIABLES):
            if nvcc.path.is_absolute():
                roots.append(_PathSetting(nvcc.path.parent.parent, nvcc.origin))
    include_paths = _read_path_variables(layer, INCLUDE_VARIABLES.get(name, ()))
    library_paths = _read_path_variables(layer, LIBRARY_VARIABLES.get(name, ()))

    origins = [paths[0].origin for paths in (roots, include_paths, library_paths) if paths]
    setting = DependencySetting(origin=", ".join(dict.fromkeys(origins)))
    if roots:
        findings += _check_roots_agree(name, roots[0], roots[1:])
        setting = replace(setting, root=roots[0].path)
    if include_paths:
        setting = replace(setting, include_dir=include_paths[0].path)
    if library_paths:
        setting = replace(setting, library_dir=_get_library_directory(library_paths[0].path))
    return setting


def _read_path_variables(layer: SettingsLayer, names: Iterable[str]) -> list[_PathSetting]:
    return [
        _PathSetting(Path(layer.variables[name]), layer.get_variable_origin(name))
        for name in names
        if layer.variables.get(name)
    ]


def _check_roots_agree(name: str, selected: _PathSetting, others: Iterable[_PathSetting]) -> list[Finding]:
    return [
        Finding(
            "conflicting-settings",
            "warning",
            f"{selected.origin} and {other.origin} specify different {name} installations; {selected.origin} is used.",
            f"{selected.path} and {other.path}",
            f"Unset {other.origin}, or make the two agree.",
        )
        for other in others
        if _normalize_root(other.path) != _normalize_root(selected.path)
    ]


def _get_library_directory(path: Path) -> Path:
    """Return the parent of `path` if it has the name of a library file, and otherwise `path`."""
    if re.search(r"\.(so|a)(\.|$)", path.name):
        return path.parent
    return path


def _normalize_root(root: Path) -> str:
    """Return the real path of `root` without a trailing `targets/<target>` or `bin`."""
    return re.sub(r"(/targets/[^/]+)?(/bin)?$", "", os.path.realpath(root), count=1)
