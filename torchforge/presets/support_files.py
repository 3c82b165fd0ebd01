"""Copies the code that the presets run into the checkout's `.forge` directory, so that they work without forge."""

import os
from collections.abc import Iterable
from pathlib import Path

from torchforge.common.directories import PACKAGE_DIRECTORY, get_data_directory
from torchforge.runtime.files import write_if_changed
from torchforge.runtime.workspace import get_forge_directory, get_ninja_copy_path, get_package_copy_path

_ENGINE_PARENT_MODULES = ("backends/__init__.py", "backends/overlay/__init__.py")
_ENGINE_DIRECTORIES = ("common", "tools", "backends/overlay/engine")
_BYTECODE_DIRECTORY = "__pycache__"


def list_source_files(directory: Path) -> list[Path]:
    """Return the files under `directory`, sorted, without cached bytecode."""
    return [file for file in sorted(directory.rglob("*.*")) if _BYTECODE_DIRECTORY not in file.parts[-2:]]


def list_overlay_engine_files() -> list[Path]:
    """Return the files of forge that the wheel presets run, in addition to the `runtime` package."""
    files = [PACKAGE_DIRECTORY / name for name in _ENGINE_PARENT_MODULES]
    for name in _ENGINE_DIRECTORIES:
        files += list_source_files(PACKAGE_DIRECTORY / name)
    return files


def copy_support_files(root: Path, modules: Iterable[Path] = ()) -> list[Path]:
    """Copy the `runtime` package, the further files `modules` and the CMake modules into the checkout at `root`.

    Copies of files that this version of forge does not have are deleted. Return the originals and their copies.
    """
    package_copy = get_package_copy_path(root)
    cmake_directory = get_data_directory("cmake")
    cmake_copy = get_forge_directory(root) / "cmake"
    if (package_copy / "backends").is_dir():
        # A wheel preset that is not the active one still runs this copy, which must match the new `runtime`.
        _copy_files(list_overlay_engine_files(), PACKAGE_DIRECTORY, package_copy)
    package_files = [PACKAGE_DIRECTORY / "__init__.py", *list_source_files(PACKAGE_DIRECTORY / "runtime"), *modules]
    cmake_files = list_source_files(cmake_directory)
    copies = _copy_files(package_files, PACKAGE_DIRECTORY, package_copy)
    copies += _copy_files(cmake_files, cmake_directory, cmake_copy)
    _remove_obsolete_copies(PACKAGE_DIRECTORY, package_copy)
    _remove_obsolete_copies(cmake_directory, cmake_copy)
    return [*package_files, *cmake_files, *copies]


def copy_ninja(root: Path, ninja: Path) -> Path:
    """Copy the program `ninja` into the checkout, so that the presets outlive forge's environment. Return the copy."""
    copy = get_ninja_copy_path(root)
    write_if_changed(copy, ninja.read_bytes(), mode=0o755)
    return copy


def _copy_files(files: Iterable[Path], source_directory: Path, copy_directory: Path) -> list[Path]:
    """Copy `files` from `source_directory` to the same relative paths in `copy_directory`, and return the copies."""
    copies = []
    for file in files:
        copy = copy_directory / file.relative_to(source_directory)
        write_if_changed(copy, file.read_bytes())
        copies.append(copy)
    return copies


def _remove_obsolete_copies(source_directory: Path, copy_directory: Path) -> None:
    """Delete each file in `copy_directory` that has no original in `source_directory`, then each empty directory.

    Symlinks are never followed, since their targets may hold files that are not forge's.
    """
    if copy_directory.is_symlink():
        return
    for directory, _, file_names in copy_directory.walk(top_down=False):
        original_directory = source_directory / directory.relative_to(copy_directory)
        for file_name in file_names:
            if not _has_original(original_directory, file_name):
                (directory / file_name).unlink(missing_ok=True)
        if not os.listdir(directory):
            directory.rmdir()


def _has_original(original_directory: Path, file_name: str) -> bool:
    if original_directory.name == _BYTECODE_DIRECTORY:
        module_name = file_name.partition(".")[0]
        return (original_directory.parent / f"{module_name}.py").exists()
    return (original_directory / file_name).exists()
