"""Records the environment variables that a tree's CMake files read, so that the presets contain them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torchforge.checkout.environment import read_environment_names
from torchforge.checkout.tree import list_build_files, read_cmake_code
from torchforge.common.redaction import REDACTED, contains_secret
from torchforge.discovery.search_paths import is_search_variable
from torchforge.settings.model import Settings
from torchforge.settings.variables import get_setting_names, is_setting

# Settings spell a USE_ or BUILD_ switch as ON or OFF, and CMake code compares such a variable with "0" or "1".
_SWITCH_VALUES = {"ON": "1", "OFF": "0"}


def record_tree_environment(root: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables in `environ` that only the tree at `root` reads. A secret is recorded as REDACTED."""
    recorded_environment = {}
    for name in _get_unmanaged_names(root):
        value = environ.get(name)
        if value and not is_setting(name):
            recorded_environment[name] = REDACTED if contains_secret(name, value) else value
    return recorded_environment


def is_declared_by_tree(root: Path, name: str) -> bool:
    """Return whether the CMake files of the tree at `root` use the variable `name`."""
    cmake_code = read_cmake_code(list_build_files(root, "torch"))
    return name in cmake_code and re.search(rf"\b{name}\b", cmake_code) is not None


def apply_tree_environment(root: Path, settings: Settings, recorded_environment: Mapping[str, str]) -> Settings:
    """Return `settings` with the value, or None for unset, of each variable that only the tree at `root` reads.

    An option overrides `recorded_environment`. A secret is omitted from the presets, so CMake inherits it.
    """
    environment: dict[str, str | None] = {}
    for name in _get_unmanaged_names(root):
        option = settings.options.get(name)
        if option and name.startswith(("USE_", "BUILD_")):
            environment[name] = _SWITCH_VALUES.get(option.value, option.value)
        elif option:
            environment[name] = option.value
        elif recorded_environment.get(name) != REDACTED and name not in settings.environment:
            environment[name] = recorded_environment.get(name)
    return replace(settings, tree_environment=environment)


def _get_unmanaged_names(root: Path) -> list[str]:
    """Return the variables that the tree reads, except those that forge interprets itself, such as CUDA_HOME."""
    names = read_environment_names(root) - get_setting_names()
    return sorted(name for name in names if not is_search_variable(name) and not name.startswith("CMAKE_"))
