"""Resolves command-line arguments to ninja targets."""

import os
from collections.abc import Sequence
from pathlib import Path

from torchforge.common.errors import ForgeError, suggest_closest
from torchforge.resolve.configuration import Configuration
from torchforge.tools.compile_commands import find_objects_by_source


def resolve_targets(configuration: Configuration, arguments: Sequence[str], base_directory: Path) -> list[str]:
    """Return the ninja targets for `arguments`.

    A file, relative to `base_directory`, resolves to the objects that are compiled from it. Any other argument, and
    a file in the build directory, must be a ninja target.
    """
    targets: list[str] = []
    rules_by_target: dict[str, str] = {}
    for argument in arguments:
        path = base_directory / argument
        if os.path.isfile(path) and not path.resolve().is_relative_to(configuration.build_dir):
            targets += _find_objects(configuration, path.resolve())
            continue
        if not rules_by_target:
            rules_by_target = configuration.ninja.list_targets()
        if argument not in rules_by_target:
            suggestion = suggest_closest(argument, [target for target in rules_by_target if "/" not in target])
            raise ForgeError(
                "unknown-target",
                f"'{argument}' is neither a file nor a target of the {configuration.preset} build.",
                fix=f"{suggestion}Pass the path of a source file or the name of a CMake target.",
            )
        targets.append(argument)
    return targets


def _find_objects(configuration: Configuration, source: Path) -> list[str]:
    """Return the objects that are compiled from `source`, or else those that include it."""
    objects = find_objects_by_source(configuration.build_dir, [source]).get(source)
    if not objects:
        objects = configuration.ninja.find_objects_including(source)
    if objects:
        return objects
    if source.suffix == ".cu" and not configuration.dependencies["cuda"]:
        fix = "Configure a CUDA preset, such as cu121-sm90."
    else:
        fix = "Check that its feature is enabled. A new file or a generator input needs a plain `forge build`."
    raise ForgeError("file-not-in-build", f"The {configuration.preset} build compiles nothing from {source}.", fix=fix)
