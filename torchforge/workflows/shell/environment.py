"""Compute the environment variables of a `forge shell`, and revert them when forge runs inside that shell."""

import json
import os
import sys
from collections.abc import Mapping, MutableMapping
from contextlib import suppress

from torchforge.backends.interface import Backend
from torchforge.common.directories import TARGET_SCRIPTS_DIRECTORY
from torchforge.common.errors import ForgeError
lazy from torchforge.backends.build_python import activate_build_python

_PRESET_VARIABLE = "FORGE_SHELL"
_HOOK_SETTINGS_VARIABLE = "FORGE_SHELL_GUARD"
"""Holds the JSON settings of the import hook, which builds the checkout before its package is imported."""
_CHANGES_VARIABLE = "FORGE_SHELL_OUTSIDE"
"""Holds a JSON object with `[outer value, shell value]` for each variable that the shell changed."""
_HOOK_FORMAT_VERSION = 1
_HOOK_DIRECTORY = TARGET_SCRIPTS_DIRECTORY / "shell_hook"

_restored_variables: set[str] = set()
"""The variables that `restore_outer_environment` reverted in this process. The parent shell still has them set."""

EnvironmentChanges = Mapping[str, str | None]
"""The new value of each variable, or None to unset it."""


def compute_shell_changes(backend: Backend) -> dict[str, str | None]:
    """Return the changes that turn the current environment into that of a shell for `backend`."""
    configuration = backend.configuration
    if os.pathsep in str(_HOOK_DIRECTORY):
        cause = f"The path {_HOOK_DIRECTORY} contains a colon, so it cannot be added to PYTHONPATH."
        raise ForgeError("bad-path", cause, fix="Install forge in another directory, or use `forge run`.")
    hook_settings = _create_hook_settings(backend)
    environment = activate_shell_python(backend, backend.get_child_environment())
    environment["PYTHONPATH"] = os.pathsep.join([str(_HOOK_DIRECTORY), environment["PYTHONPATH"]])
    differing_names = {name for name in {*environment, *os.environ} if environment.get(name) != os.environ.get(name)}
    changes = {name: environment.get(name) for name in sorted(differing_names | _restored_variables)}
    return changes | {
        _PRESET_VARIABLE: configuration.preset,
        _HOOK_SETTINGS_VARIABLE: json.dumps(hook_settings),
        _CHANGES_VARIABLE: json.dumps({name: [os.environ.get(name), value] for name, value in changes.items()}),
    }


def activate_shell_python(backend: Backend, environment: Mapping[str, str]) -> dict[str, str]:
    """Create or update a build's Python that builds before each import, and return `environment` with it active."""
    settings = backend.get_import_settings()._replace(shell_settings=_create_hook_settings(backend))
    return activate_build_python(environment, backend.configuration, settings)


def restore_outer_environment(environ: MutableMapping[str, str]) -> None:
    """Revert the changes that `forge shell` made to `environ`, and keep those that the user has made since.

    Otherwise forge would treat the shell's CUDA_HOME as a new setting, and the import hook of a Python that the build
    starts would wait for the lock of that same build.
    """
    environ.pop(_PRESET_VARIABLE, None)
    environ.pop(_HOOK_SETTINGS_VARIABLE, None)
    # A malformed variable must not stop forge from running.
    with suppress(AttributeError, TypeError, ValueError):
        for name, (outer_value, shell_value) in json.loads(environ.pop(_CHANGES_VARIABLE, "{}")).items():
            _restored_variables.add(name)
            value = _revert_value(name, environ.get(name), outer_value, shell_value)
            if value is None:
                environ.pop(name, None)
            else:
                environ[name] = value


def require_same_build(backend: Backend, shell_build_id: str) -> None:
    """Raise ForgeError if the preset or Python of `backend` is not the one that the shell was opened for."""
    current_build_id = _get_build_id(backend)
    if current_build_id != shell_build_id:
        cause = (
            f"This shell was opened for {shell_build_id}, and the checkout is now configured for {current_build_id}."
        )
        raise ForgeError("shell-outdated", cause, fix="Exit the shell and run `forge shell` again.")


def _create_hook_settings(backend: Backend) -> dict[str, object]:
    forge_command = [sys.executable, "-m", "torchforge", "-C", str(backend.root)]
    return {
        "format": _HOOK_FORMAT_VERSION,
        "package": backend.configuration.package,
        "packages": list(backend.get_import_settings().packages),
        "root": str(backend.root),
        "python": str(backend.configuration.python.path),
        "command": [*forge_command, "shell", "--refresh", _get_build_id(backend)],
    }


def _revert_value(name: str, current_value: str | None, outer_value: str | None, shell_value: str | None) -> str | None:
    if current_value == shell_value:
        return outer_value
    if current_value and shell_value and name.endswith("PATH"):
        # The user has changed this search path since, so remove only the entries that the shell added.
        added_entries = set(shell_value.split(os.pathsep)) - set((outer_value or "").split(os.pathsep))
        return os.pathsep.join(entry for entry in current_value.split(os.pathsep) if entry not in added_entries)
    return current_value


def _get_build_id(backend: Backend) -> str:
    return f"{backend.configuration.preset} with {backend.configuration.python.path}"
