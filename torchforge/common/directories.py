"""Directories that belong to forge's installation or to the user, and not to a checkout."""

from __future__ import annotations

from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[1]
TARGET_SCRIPTS_DIRECTORY = PACKAGE_DIRECTORY / "target_scripts"


def get_data_directory(name: str) -> Path:
    """Return the `cmake` or `presets` directory, which is inside the package in a wheel and beside it in a clone."""
    packaged_directory = PACKAGE_DIRECTORY / "_data" / name
    if packaged_directory.is_dir():
        return packaged_directory
    return PACKAGE_DIRECTORY.parent / name


def get_user_cache_directory() -> Path:
    # The overlay engine imports this module under the target Python, which does not have platformdirs.
    import platformdirs

    return platformdirs.user_cache_path("torchforge")
