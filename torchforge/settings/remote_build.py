"""The settings of the shared cache and the farm."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from torchforge.common.errors import ForgeError
from torchforge.settings.layer import SettingsLayer, SettingValue
from torchforge.settings.service_addresses import OFF, ParsedAddress, parse_farm, parse_remote_cache

REMOTE_CACHE_KEY = "remote_cache"
READ_ONLY_KEY = "remote_cache_read_only"
FARM_KEY = "farm"
FARM_TOKEN_VARIABLE = "FORGE_FARM_TOKEN"
CACHE_PASSWORD_VARIABLE = "FORGE_REMOTE_CACHE_PASSWORD"
_FARM_TIMEOUT_VARIABLE = "FORGE_FARM_PATIENCE"
_DEFAULT_FARM_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class RemoteBuildSettings:
    remote_cache: SettingValue | None = None
    """The address in ccache's syntax: a URL, then any attributes, each after a `|`."""
    is_read_only: bool = False
    farm: SettingValue | None = None
    farm_timeout_seconds: int = _DEFAULT_FARM_TIMEOUT_SECONDS
    """After this time, a compile that is running on the farm is also started locally."""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The password or token of each address."""


def add_remote_build_settings(
    layer: SettingsLayer, base_directory: Path, remote_cache: str | None, read_only: bool | None, farm: str | None
) -> SettingsLayer:
    """Return `layer` with `remote_cache`, `read_only` and `farm`, which are the user's raw values or None if unset."""
    addresses: dict[str, ParsedAddress] = {}
    if remote_cache is not None:
        origin = layer.get_key_origin(REMOTE_CACHE_KEY)
        addresses[REMOTE_CACHE_KEY] = parse_remote_cache(remote_cache, origin, base_directory)
    if farm is not None:
        addresses[FARM_KEY] = parse_farm(farm, layer.get_key_origin(FARM_KEY))

    values = {}
    secrets = {}
    if read_only is not None:
        values[READ_ONLY_KEY] = "on" if read_only else OFF
    for key, (address, secret) in addresses.items():
        values[key] = address
        if secret:
            secrets[address] = secret
    return replace(layer, team=values, secrets=secrets)


def merge_remote_build_settings(layers: Sequence[SettingsLayer]) -> RemoteBuildSettings:
    """Merge `layers`, which are in descending priority, key by key."""
    _reject_secret_variables(layers)
    secrets: dict[str, str] = {}
    for layer in reversed(layers):
        secrets.update(layer.secrets)
    return RemoteBuildSettings(
        remote_cache=_select_value(layers, REMOTE_CACHE_KEY),
        is_read_only=_select_value(layers, READ_ONLY_KEY) is not None,
        farm=_select_value(layers, FARM_KEY),
        farm_timeout_seconds=_select_farm_timeout(layers),
        secrets=secrets,
    )


def _reject_secret_variables(layers: Sequence[SettingsLayer]) -> None:
    for layer in layers:
        for name in (FARM_TOKEN_VARIABLE, CACHE_PASSWORD_VARIABLE):
            if name in layer.variables:
                cause = f"{name} ({layer.get_variable_origin(name)}) would go into the presets, for anyone to read."
                raise ForgeError("secret-exposed", cause, fix="Set it in the environment of `forge configure` instead.")


def _select_value(layers: Sequence[SettingsLayer], key: str) -> SettingValue | None:
    """Return the value of `key` in the first layer that has it, or None if it is `off` there or set nowhere."""
    for layer in layers:
        if key not in layer.team:
            continue
        if layer.team[key] == OFF:
            return None
        return SettingValue(layer.team[key], layer.get_key_origin(key))
    return None


def _select_farm_timeout(layers: Sequence[SettingsLayer]) -> int:
    for layer in layers:
        text = layer.variables.get(_FARM_TIMEOUT_VARIABLE)
        if text is None:
            continue
        if not re.fullmatch(r"[0-9]{1,5}", text):
            cause = f"{_FARM_TIMEOUT_VARIABLE} is {text!r}."
            raise ForgeError("bad-setting", cause, fix="Use an integer number of seconds.")
        return int(text)
    return _DEFAULT_FARM_TIMEOUT_SECONDS
