"""Reads a checkout's `forge.toml`, and the user's `config.toml`, which has the same keys."""

import os
import re
import shlex
from pathlib import Path
from typing import Any
lazy import tomllib

lazy import platformdirs

from torchforge.common.errors import ForgeError, suggest_closest
from torchforge.common.files import read_user_text
from torchforge.common.libraries import DEPENDENCY_NAMES
from torchforge.settings.layer import VARIABLE_NAME_PATTERN, SettingsLayer, make_program_absolute, make_root_absolute
from torchforge.settings.remote_build import FARM_KEY, READ_ONLY_KEY, REMOTE_CACHE_KEY, add_remote_build_settings
from torchforge.settings.service_addresses import OFF
from torchforge.settings.variables import (
    BUILD_ENVIRONMENT_VARIABLES,
    COMPILER_VARIABLES,
    JOB_COUNT_VARIABLES,
    ROOT_VARIABLES,
    is_setting,
    make_variables_absolute,
)

_FORMAT_VERSION = 1
_KEYS = (
    "format",
    "preset",
    "python",
    "jobs",
    "cuda_arch_list",
    "skip_checks",
    "variables",
    *DEPENDENCY_NAMES,
    REMOTE_CACHE_KEY,
    READ_ONLY_KEY,
    FARM_KEY,
)
# The top-level keys that are shorthand for a variable.
_VARIABLE_BY_KEY = {"jobs": "MAX_JOBS", "cuda_arch_list": "TORCH_CUDA_ARCH_LIST"}
_COMMAND_VARIABLES = frozenset[str]().union(*COMPILER_VARIABLES.values())
# Unlike the other *FLAGS variables, these are CMake lists and not command lines.
_FLAG_LIST_VARIABLES = ("FORGE_LINKER_FLAGS", "CUDA_NVCC_FLAGS")
_SINGLE_VALUE_PREFIXES = (
    "USE_",
    "BUILD_",
    "jobs",
    "CMAKE_BUILD_TYPE",
    *JOB_COUNT_VARIABLES,
    *(name for names in ROOT_VARIABLES.values() for name in names),
)


def get_user_config_path() -> Path:
    return platformdirs.user_config_path("torchforge") / "config.toml"


def read_config(path: Path, source: str) -> SettingsLayer:
    """Return the settings in `path` as a layer named `source`, which is empty if the file does not exist.

    Relative paths in the file are resolved against its directory.
    """
    if not os.path.lexists(path):
        return SettingsLayer(source)
    table = _load_toml(path)
    _validate_format(path, table)
    _validate_keys(path, table)
    variables = _read_variables(path, table)
    skipped_checks = table.get("skip_checks", [])
    if not (isinstance(skipped_checks, list) and all(isinstance(kind, str) for kind in skipped_checks)):
        raise _create_type_error(path, "skip_checks", "a list of kinds in quotes")
    if not isinstance(table.get(READ_ONLY_KEY, False), bool):
        raise _create_type_error(path, READ_ONLY_KEY, "true or false, without quotes")
    layer = SettingsLayer(
        source,
        preset=_read_string(path, table, "preset"),
        python=_read_python(path, table),
        roots=_read_roots(path, table),
        variables=make_variables_absolute(variables, path.parent),
        skipped_checks=tuple(skipped_checks),
    )
    layer = add_remote_build_settings(
        layer,
        path.parent,
        remote_cache=_read_string(path, table, REMOTE_CACHE_KEY),
        read_only=table.get(READ_ONLY_KEY),
        farm=_read_string(path, table, FARM_KEY),
    )
    if layer.secrets:
        _require_private_file(path)
    return layer


def _load_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_user_text(path))
    except (ValueError, RecursionError) as error:
        raise ForgeError(
            "bad-setting",
            f"{path} is not valid TOML.",
            evidence=str(error),
            fix='Correct that line. A string goes in straight quotes, as in: preset = "cu121-sm90"',
        ) from error


def _validate_format(path: Path, table: dict[str, Any]) -> None:
    format_version = table.get("format", _FORMAT_VERSION)
    # `isinstance` would accept a boolean.
    if type(format_version) is not int:
        raise _create_type_error(path, "format", "a number, without quotes")
    if format_version != _FORMAT_VERSION:
        cause = f"{path} is in format {format_version}, and this forge reads format {_FORMAT_VERSION}."
        raise ForgeError("newer-format", cause, fix="Upgrade forge.")


def _validate_keys(path: Path, table: dict[str, Any]) -> None:
    for key in table:
        if key in _KEYS:
            continue
        hint = "Put it under [variables]. " if is_setting(key) else suggest_closest(key.lower(), _KEYS)
        fix = f"{hint}The keys are: {', '.join(_KEYS)}."
        raise ForgeError("unknown-setting", f"{path} has an unknown key '{key}'.", fix=fix)


def _require_private_file(path: Path) -> None:
    if path.stat().st_mode & 0o077:
        raise ForgeError(
            "secret-exposed",
            f"{path} contains a password or token, and others can read it.",
            fix="Remove it from the address, and set it once in FORGE_REMOTE_CACHE_PASSWORD or FORGE_FARM_TOKEN: "
            f"`forge configure` stores it. Or run: chmod 600 {shlex.quote(str(path))}",
        )


def _read_string(path: Path, table: dict[str, Any], key: str) -> str | None:
    """Return the stripped string at `key`, or None if it is absent. A key that can be `off` also accepts a boolean."""
    value = table.get(key)
    if value is None:
        return None
    if value is True and key in DEPENDENCY_NAMES:
        return "on"
    if value is False and key in (*DEPENDENCY_NAMES, REMOTE_CACHE_KEY, FARM_KEY):
        return OFF
    if not isinstance(value, str) or not value.strip():
        raise _create_type_error(path, key, "a non-empty string in quotes")
    return value.strip()


def _read_python(path: Path, table: dict[str, Any]) -> str | None:
    python = _read_string(path, table, "python")
    if python is None:
        return None
    return make_program_absolute(python, path.parent)


def _read_roots(path: Path, table: dict[str, Any]) -> dict[str, str]:
    roots = {}
    for name in DEPENDENCY_NAMES:
        root = _read_string(path, table, name)
        if root:
            roots[name] = make_root_absolute(root, path.parent)
    return roots


def _read_variables(path: Path, table: dict[str, Any]) -> dict[str, str]:
    """Return the `[variables]` table and the keys that are shorthand for a variable."""
    variables_table = table.get("variables", {})
    if not isinstance(variables_table, dict):
        raise _create_type_error(path, "variables", "a table, written [variables]")
    for name in variables_table:
        if name in _KEYS:
            raise ForgeError(
                "unknown-setting",
                f"In {path}, '{name}' is under [variables], where it has no effect.",
                fix="Move it above the [variables] line.",
            )
        if not VARIABLE_NAME_PATTERN.fullmatch(name):
            raise ForgeError("bad-setting", f"In {path}, {name!r} is not a variable name.", fix="Rename it.")
    variables = {name: _format_value(path, name, value) for name, value in variables_table.items()}
    for key, name in _VARIABLE_BY_KEY.items():
        if key in table:
            variables[name] = _format_value(path, key, table[key])
    return variables


def _format_value(path: Path, key: str, value: object) -> str:
    """Return the TOML `value` of `key` as the text of a variable."""
    if value is True:
        return "ON"
    if value is False:
        return "OFF"
    if isinstance(value, list):
        return _join_list(path, key, [_format_value(path, key, item) for item in value])
    if not isinstance(value, str | int | float) or "\0" in str(value):
        raise _create_type_error(path, key, "a string, a number, true, false or a list")
    return str(value)


def _join_list(path: Path, name: str, items: list[str]) -> str:
    """Join `items` with the separator that the variable `name` uses."""
    if len(items) > 1 and name.startswith(_SINGLE_VALUE_PREFIXES):
        raise _create_type_error(path, name, "a single value")
    is_flags_variable = re.search(r"FLAGS(_[A-Z]+)*$", name) and name not in _FLAG_LIST_VARIABLES
    if is_flags_variable or name in _COMMAND_VARIABLES:
        return " ".join(map(_quote_if_single_argument, items))
    if name in BUILD_ENVIRONMENT_VARIABLES and name.endswith("PATH"):
        return os.pathsep.join(items)
    return ";".join(items)


def _quote_if_single_argument(item: str) -> str:
    """Quote `item` for a shell if it is one argument.

    `-I/my dir` and `-DNAME=a b` are one argument each, but `-isystem /usr/x` and `-O2 -g` are two.
    """
    tokens = item.split()
    is_single_argument = len(tokens) <= 1 or (re.search("[/=]", tokens[0]) and not tokens[1].startswith("-"))
    if is_single_argument and re.search(r"""[\s"';]""", item):
        return shlex.quote(item)
    return item


def _create_type_error(path: Path, key: str, expected: str) -> ForgeError:
    return ForgeError("bad-setting", f"In {path}, '{key}' has a value of the wrong type.", fix=f"Make it {expected}.")
