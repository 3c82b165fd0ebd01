"""The locations of forge's files in a checkout and in a build directory."""

from __future__ import annotations

from torchforge.runtime.files import read_text_or_empty

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pathlib import Path

# Any one of these shows that forge created the records directory.
_MARKER_FILES = ("configure.log", "build.log", "configure.stamp", "configuring")


def get_forge_directory(root: Path) -> Path:
    return root / ".forge"


def get_package_copy_path(root: Path) -> Path:
    """Return the checkout's copy of the modules that the presets run, which lets them work without forge."""
    return get_forge_directory(root) / "python/torchforge"


def get_ninja_copy_path(root: Path) -> Path:
    return get_forge_directory(root) / "bin/ninja"


def get_wheel_staging_directory(root: Path) -> Path:
    """Return the directory that receives what CMake installs outside a wheel's site-packages, such as metadata."""
    return get_forge_directory(root) / "wheel"


def get_records_directory(build_dir: Path) -> Path:
    """Return the directory with the logs, stamps and incremental build state of `build_dir`."""
    return build_dir / "forge"


def read_cmake_cache(build_dir: Path | str) -> dict[str, str]:
    """Return the variables in the `CMakeCache.txt` of `build_dir`, or none if that file is missing."""
    variables = {}
    for line in read_text_or_empty(f"{build_dir}/CMakeCache.txt").splitlines():
        name_and_type, separator, value = line.partition("=")
        if separator and name_and_type and not name_and_type.startswith(("#", "/")):
            variables[name_and_type.partition(":")[0]] = value
    return variables


def is_forge_build_directory(directory: Path) -> bool:
    """Return whether forge or one of its presets created `directory`."""
    records_directory = get_records_directory(directory)
    if records_directory.is_dir():
        names = {entry.name for entry in records_directory.iterdir()}
        if not names or not names.isdisjoint(_MARKER_FILES):
            return True
    # A `cmake --preset` that failed early has written a cache, but no records.
    return "FORGE_PACKAGE" in read_cmake_cache(directory)
