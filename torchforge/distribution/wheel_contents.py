"""Selects the files of a built checkout that go into its wheel."""

import os
from typing import NamedTuple

from torchforge.checkout.build_outputs import get_generated_patterns
from torchforge.checkout.tree import Checkout
from torchforge.common.files import glob_sorted
from torchforge.distribution.published import read_published_files
from torchforge.resolve.configuration import Configuration
from torchforge.tools import git

_PYTHON_SUFFIXES = (".py", ".pyi")
_INSTALL_SUBDIRECTORIES = ("bin", "include", "lib", "share", "test")


class WheelContents(NamedTuple):
    """Paths are relative to the checkout."""

    files: list[str]
    omitted_files: list[str]
    """Untracked files that the user might expect in the wheel."""

    @property
    def packages(self) -> list[str]:
        """The names of the top-level packages."""
        return sorted({path.partition("/")[0] for path in self.files if "/" in path})


def list_wheel_contents(configuration: Configuration, checkout: Checkout) -> WheelContents:
    """Return the build outputs, tracked files and new modules among the files that the tree declares for its wheel.

    Any other file in the package directories, such as a checkpoint or credentials, is the user's and is omitted.
    """
    root = checkout.root
    declared_files = checkout.build_system.list_wheel_files(
        configuration.python.path, configuration.get_build_environment(), _list_build_outputs(configuration)
    )
    declared_sources = set(declared_files.sources)
    packages = {path.partition("/")[0] for path in declared_sources}
    tracked_files = git.list_tracked_files(root, packages)
    untracked_files = git.list_untracked_files(root, packages)
    if tracked_files is None:
        # A source archive has only the tree's declarations, which also match files installed by other builds.
        install_prefixes = tuple(f"{checkout.package}/{name}/" for name in _INSTALL_SUBDIRECTORIES)
        tracked_files = {path for path in declared_sources if not path.startswith(install_prefixes)}
    new_modules = {path for path in untracked_files if path.endswith(_PYTHON_SUFFIXES)}
    included_sources = declared_sources & (tracked_files | new_modules)
    files = {path for path in included_sources.union(declared_files.build_outputs) if (root / path).is_file()}
    source_directories = {os.path.dirname(path) for path in included_sources}
    expected_files = declared_sources | {
        path for path in untracked_files if os.path.dirname(path) in source_directories
    }
    return WheelContents(sorted(files), sorted(expected_files - files))


def _list_build_outputs(configuration: Configuration) -> list[str]:
    """Return the generated Python modules and the files of the last install, but no leftovers of other builds."""
    root = configuration.root
    ninja_targets = configuration.ninja.list_targets()
    generated_files = [root / target for target, rule in ninja_targets.items() if rule == "CUSTOM_COMMAND"]
    for pattern in get_generated_patterns(configuration.package):
        is_anchored_file_pattern = pattern.startswith("/") and not pattern.endswith("/")
        if is_anchored_file_pattern:
            generated_files += glob_sorted(root, pattern.removeprefix("/"))
    generated_modules = [file for file in generated_files if file.suffix in _PYTHON_SUFFIXES]
    return [
        str(file.relative_to(root))
        for file in (*read_published_files(root), *generated_modules)
        if file.is_relative_to(root) and not file.is_relative_to(root / "build") and file.is_file()
    ]
