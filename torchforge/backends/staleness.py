"""Compares a stored configuration with the current files and environment."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from torchforge import __version__
from torchforge.backends.state import ConfigureRequest, ProjectState
from torchforge.common.directories import PACKAGE_DIRECTORY
from torchforge.common.errors import Finding
from torchforge.runtime.files import get_file_signature
from torchforge.runtime.incremental.cmake_cache import is_cache_from_preset
from torchforge.settings.variables import JOB_COUNT_VARIABLES, is_setting, read_environment_settings
lazy from torchforge.backends.tree_environment import is_declared_by_tree, record_tree_environment

_INCOMPLETE_CONFIGURE = "the last configure did not finish"


def get_outdated_reason(root: Path, state: ProjectState) -> str:
    """Return why `state` is outdated for the checkout at `root`, or "" if no input of its plan has changed."""
    configuration = state.configuration
    if not state.input_signatures:
        return _INCOMPLETE_CONFIGURE
    if configuration.root != root:
        return "the checkout has moved"
    if state.forge_version != __version__ or str(PACKAGE_DIRECTORY / "__init__.py") not in state.input_signatures:
        return "forge was upgraded"
    if not os.path.exists(configuration.build_dir / "build.ninja"):
        return "the build directory is missing"
    if os.path.exists(configuration.records_directory / "configuring"):
        return _INCOMPLETE_CONFIGURE
    if not is_cache_from_preset(str(configuration.build_dir)):
        return "CMake's cache was changed by hand or by another shell"
    for path, recorded_signature in state.input_signatures.items():
        if get_file_signature(path) != recorded_signature:
            return f"{path.removeprefix(f'{root}/')} changed"
    return ""


def find_changed_settings(state: ProjectState) -> dict[str, str]:
    """Return the environment variables whose value differs from the one in `state`.

    A variable that is now unset keeps its recorded value, so it does not count as changed.
    """
    request = state.request
    root = state.configuration.root
    # Unlike `partial`, the lambda does not trigger the lazy import.
    settings = read_environment_settings(os.environ, Path.cwd(), lambda name: is_declared_by_tree(root, name))
    changed_settings = {
        name: value
        for name, value in settings.items()
        if name not in JOB_COUNT_VARIABLES and request.variables.get(name) != value
    }
    for name in _get_tree_environment_names(state):
        value = os.environ.get(name)
        if value and not is_setting(name) and request.search_environment.get(name) != value:
            changed_settings[name] = value
    return changed_settings


def update_request(root: Path, state: ProjectState, changed_settings: Mapping[str, str]) -> ConfigureRequest:
    """Return the request in `state` with `changed_settings` applied.

    A variable that the tree did not read at the last configure, as before a branch switch, takes its current value.
    """
    request = state.request
    previous_names = _get_tree_environment_names(state)
    variables = {name: value for name, value in changed_settings.items() if is_setting(name)}
    tree_environment = {
        name: value
        for name, value in record_tree_environment(root, os.environ).items()
        if name in changed_settings or name not in previous_names
    }
    return replace(
        request,
        variables={**request.variables, **variables},
        search_environment={**request.search_environment, **tree_environment},
    )


def check_recorded_settings(state: ProjectState, changed_settings: Mapping[str, str]) -> Iterator[Finding]:
    """Report recorded `-D` flags that override `changed_settings`, and settings left over from a failed configure."""
    defines = state.request.flags.variables
    fix = "`forge configure` discards the recorded settings and uses only its flags, environment and forge.toml."
    for name in sorted(changed_settings.keys() & defines.keys()):
        cause = f"The recorded `-D {name}={defines[name]}` overrides the environment variable {name}."
        yield Finding("setting-not-used", "warning", cause, fix=fix)
    if not state.input_signatures:
        unset_names = [name for name in state.request.variables if name not in os.environ]
        if unset_names:
            cause = f"The last configure failed, with settings that are still recorded: {', '.join(unset_names)}."
            yield Finding("settings-recorded", "note", cause, fix=fix)


def _get_tree_environment_names(state: ProjectState) -> list[str]:
    """Return the environment variables that the tree's CMake files read at the last configure."""
    return state.configuration.variables.get("FORGE_TREE_ENVIRONMENT", "").split(";")
