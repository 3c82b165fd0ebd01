"""Makes a forge preset coexist with the presets and build directories that the tree itself defines."""

import re
from dataclasses import replace
from pathlib import Path

from torchforge.checkout.location import is_checkout
from torchforge.common.files import read_text_if_readable
from torchforge.presets.document import PresetEntry
from torchforge.presets.presets_file import CMAKE_NAME_PREFIX, read_tree_presets
from torchforge.settings.preset_names import Preset, is_variant_name
from torchforge.settings.variables import VARIANT_VARIABLE


def bind_to_tree(root: Path, preset: Preset) -> Preset:
    """Return `preset` with the tree's preset that it inherits from, and a CMake name that the tree does not use."""
    if not is_checkout(root):
        return preset
    tree_presets = read_tree_presets(root)
    parent = next((name for name in (preset.name, preset.base) if name in tree_presets), "")
    cmake_name = preset.name
    if preset.name in tree_presets or is_pip_build_directory(root, preset.name):
        cmake_name = CMAKE_NAME_PREFIX + preset.name
    return replace(preset, cmake_name=cmake_name, parent=parent)


def is_pip_build_directory(root: Path, name: str) -> bool:
    """Return whether `PYTORCH_VARIANT=<name> pip install` builds in `build/<name>`."""
    identifiers = re.findall(r"\w+", read_text_if_readable(root / "pyproject.toml"))
    return is_variant_name(name) and VARIANT_VARIABLE in identifiers and name in identifiers


def read_inherited_variables(root: Path, preset: Preset) -> dict[str, str]:
    """Return the cache variables that `preset` inherits, except those with macros, which only CMake can expand."""
    variables = _collect_variables(read_tree_presets(root), preset.parent)
    return {name: value for name, value in variables.items() if value is not None and "$" not in value}


def _collect_variables(presets: dict[str, PresetEntry], name: str) -> dict[str, str | None]:
    """Return the cache variables of the preset `name`, including inherited ones.

    As in CMake, an earlier parent takes precedence over a later one, and None unsets a variable.
    """
    entry = presets.get(name, {})
    # Omitting this preset ends the recursion if the inheritance has a cycle.
    other_presets = {other_name: other_entry for other_name, other_entry in presets.items() if other_name != name}
    parents = entry.get("inherits", [])
    if isinstance(parents, str):
        parents = [parents]
    variables: dict[str, str | None] = {}
    for parent in reversed(parents):
        variables |= _collect_variables(other_presets, parent)
    for variable, value in entry.get("cacheVariables", {}).items():
        if isinstance(value, dict):
            value = value.get("value")
        if isinstance(value, bool):
            value = "ON" if value else "OFF"
        variables[variable] = value
    return variables
