"""The common form of every source of settings, and the conversions of single values."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from torchforge.common.errors import ForgeError

SWITCH_VALUES = ("on", "off", "bundled", "system")
"""What a dependency's flag or key accepts in place of a directory."""
VARIABLE_NAME_PATTERN = re.compile(r"[A-Za-z_][A-Za-z0-9_.+-]*")

FLAGS_SOURCE = "flags"
ENVIRONMENT_SOURCE = "environment"


class SettingValue(NamedTuple):
    value: str
    origin: str
    """The flag, variable, file or preset that set it."""


@dataclass(frozen=True)
class SettingsLayer:
    """The settings from one source. The field names are keys in `.forge/state.json`."""

    source: str
    """FLAGS_SOURCE, ENVIRONMENT_SOURCE, or the name of a file or preset."""
    preset: str | None = None
    python: str | None = None
    roots: Mapping[str, str] = field(default_factory=dict)
    """By dependency, an absolute directory or one of SWITCH_VALUES."""
    variables: Mapping[str, str] = field(default_factory=dict)
    skipped_checks: tuple[str, ...] = ()
    team: Mapping[str, str] = field(default_factory=dict)
    """The settings of the shared cache and the farm, by their `forge.toml` keys."""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """By address in `team`, the password or token that was removed from it. It is cleared before a layer is stored."""

    def get_key_origin(self, key: str) -> str:
        """Return the origin to report for the `forge.toml` key `key`: its flag, or the source of this layer."""
        if self.source == FLAGS_SOURCE:
            return f"--{key.replace('_', '-')}"
        return self.source

    def get_variable_origin(self, name: str) -> str:
        """Return the origin to report for the variable `name`: `-D NAME`, `NAME`, or the source of this layer."""
        if self.source == FLAGS_SOURCE:
            return f"-D {name}"
        if self.source == ENVIRONMENT_SOURCE:
            return name
        return self.source


def make_root_absolute(value: str, base_directory: Path) -> str:
    """Return `value` as an absolute path, or in lower case if it is one of SWITCH_VALUES."""
    if value.lower() in SWITCH_VALUES:
        return value.lower()
    return make_path_absolute(value, base_directory)


def make_program_absolute(value: str, base_directory: Path) -> str:
    """Return `value` as an absolute path, or unchanged if it is a bare name to look up on PATH."""
    if os.sep not in value:
        return value
    return make_path_absolute(value, base_directory)


def make_path_absolute(value: str, base_directory: Path) -> str:
    return os.path.normpath(base_directory / os.path.expanduser(value))


def parse_boolean(value: str) -> bool | None:
    """Return `value` as a boolean, or None if neither CMake nor setup.py reads it as one."""
    normalized_value = value.strip().upper()
    if normalized_value in ("1", "ON", "YES", "TRUE", "Y"):
        return True
    if normalized_value in ("0", "OFF", "NO", "FALSE", "N"):
        return False
    return None


def require_boolean(value: str, origin: str) -> bool:
    """Return `value` as a boolean. Raise ForgeError if it is not one."""
    boolean = parse_boolean(value)
    if boolean is None:
        raise ForgeError("bad-setting", f"{origin} is {value!r}, which is neither on nor off.", fix="Use 1 or 0.")
    return boolean
