"""Manages the installed toolchains in forge's data directory, which all checkouts share."""

import json
import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path

from torchforge.common.files import glob_sorted
from torchforge.discovery.lockfile import FORMAT_VERSION, Toolchain
from torchforge.discovery.toolchains import MARKER_FILE_NAME, get_toolchains_directory, read_installed_toolchain
from torchforge.runtime.digest import compute_digest
from torchforge.runtime.files import write_if_changed
from torchforge.runtime.locks import acquire_lock

_DIGEST_LENGTH = 8


def get_prefix(name: str, toolchain: Toolchain) -> Path:
    """Return the installation directory of `toolchain`. It depends only on `name` and on the packages' hashes."""
    package_hashes = "".join(sorted(package.sha256 for package in toolchain.packages))
    return get_toolchains_directory() / f"{name}-{compute_digest(package_hashes, _DIGEST_LENGTH)}"


def is_complete(prefix: Path) -> bool:
    """Return whether an installation into `prefix` has finished."""
    return (prefix / MARKER_FILE_NAME).exists()


def find_containing_toolchain(name: str, directories: Iterable[Path]) -> Toolchain | None:
    """Return the installed toolchain called `name` that contains one of `directories`, or None."""
    for directory in directories:
        for prefix in (directory, *directory.parents):
            if prefix.parent == get_toolchains_directory() and prefix.name.startswith(f"{name}-"):
                return read_installed_toolchain(prefix)
    return None


def list_prefixes() -> list[Path]:
    """Return the directories of all toolchains, including incomplete ones."""
    return [directory for directory in glob_sorted(get_toolchains_directory(), "*-*") if directory.is_dir()]


def ensure_installed(prefix: Path, toolchain: Toolchain, install: Callable[[], None]) -> None:
    """Call `install` to populate `prefix` unless it is complete, and mark `toolchain` as the most recently used.

    A conda prefix is not relocatable, so it cannot be renamed into place. A marker file is written last instead.
    """
    marker = prefix / MARKER_FILE_NAME
    with acquire_lock(_get_lock_path()):
        if not is_complete(prefix):
            shutil.rmtree(prefix, ignore_errors=True)
            try:
                install()
            except BaseException:
                shutil.rmtree(prefix, ignore_errors=True)
                raise
            write_if_changed(marker, json.dumps({"format": FORMAT_VERSION, **asdict(toolchain)}, indent=1) + "\n")
        marker.touch()


def remove_directory(directory: Path) -> None:
    """Delete a toolchain or the downloads. The marker goes first, so an interrupted removal reads as incomplete."""
    with acquire_lock(_get_lock_path()):
        (directory / MARKER_FILE_NAME).unlink(missing_ok=True)
        shutil.rmtree(directory)


def get_directory_size(directory: Path) -> int:
    """Return the total size in bytes of the files under `directory`, without following symlinks."""
    size = 0
    for parent, _, file_names in os.walk(directory):
        size += sum(os.lstat(os.path.join(parent, name)).st_size for name in file_names)
    return size


def _get_lock_path() -> Path:
    return get_toolchains_directory() / ".lock"
