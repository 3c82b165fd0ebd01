"""Detect whether the CMake cache holds only what the preset produces, or also variables set manually or by a shell."""

from __future__ import annotations

import errno
import os

from torchforge.runtime.files import read_bytes_or_empty, remove_files, write_if_changed
from torchforge.runtime.workspace import read_cmake_cache

_MIN_FREE_BYTES = 2**18
# CMake's bookkeeping entries, which differ between a first run and a second.
_IGNORED_NAME_SUFFIXES = ("-ADVANCED", "-STRINGS", "-MODIFIED", "_REASON_FAILURE", "CMAKE_NUMBER_OF_MAKEFILES")


def finish_configure(build_dir: str, *, is_preset_cache: bool) -> None:
    """Mark a successful CMake run as finished. If `is_preset_cache`, record the cache for `is_cache_from_preset`.

    Raise OSError if the disk is full, because CMake can then succeed and leave truncated files.
    """
    file_system = os.statvfs(build_dir)
    if file_system.f_blocks and file_system.f_bfree * file_system.f_frsize < _MIN_FREE_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), build_dir)
    if is_preset_cache:
        write_if_changed(f"{build_dir}/forge/cache-settings", _serialize_cache(build_dir))
    remove_files(f"{build_dir}/forge/configuring")


def has_incremental_checks(build_dir: str) -> bool:
    """Return whether `build_dir` was configured with forge's CMake modules, which add the incremental build checks."""
    return "FORGE_CONFIGURED" in read_cmake_cache(build_dir)


def is_cache_from_preset(build_dir: str) -> bool:
    """Return whether the CMake cache of `build_dir` equals the one that its preset produced."""
    recorded_cache = read_bytes_or_empty(f"{build_dir}/forge/cache-settings")
    return bool(recorded_cache) and recorded_cache == _serialize_cache(build_dir)


def _serialize_cache(build_dir: str) -> bytes:
    variables = sorted(read_cmake_cache(build_dir).items())
    lines = [f"{name}={value}\n" for name, value in variables if not name.endswith(_IGNORED_NAME_SUFFIXES)]
    return os.fsencode("".join(lines))
