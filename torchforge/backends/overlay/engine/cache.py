"""Caches results that take seconds to compute, in the overlay's work directory or for all checkouts."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.runtime import disk_cache
from torchforge.runtime.digest import compute_digest
from torchforge.runtime.files import get_mtime_ns

if TYPE_CHECKING:
    from torchforge.backends.overlay.engine.tree import SourceTree

T = TypeVar("T")

_MAX_SHARED_DIRECTORIES = 4
_DIGEST_GLOB = "[0-9a-f]" * 16
_PREPARATION_TIMEOUT_SECONDS = 20


def get_or_compute(config: OverlayConfig, name: str, compute: Callable[[], T], key: str = "") -> T:
    """Return the value cached in the file `name`, or call `compute` and cache its result unless that is None.

    An entry is valid for one `key`, wheel, base commit and version of forge.
    """
    return disk_cache.load_or_compute(config.work_directory / name, f"{config.cache_key} {key}", compute)


def get_or_compute_shared(tree: SourceTree, name: str, compute: Callable[[], T]) -> T:
    """As `get_or_compute`, for a value that depends only on the base version of `tree`. One process computes it.

    The value is not stored if a file was saved in the meantime, because `compute` may have read the edited version.
    That of a sparse checkout is not shared.
    """
    config = tree.config
    path = get_shared_directory(config) / name
    private_path = config.work_directory / f"{name}.private"
    for entry_path in (path, private_path):
        value: T | None = disk_cache.load_entry(entry_path, config.cache_key)
        if value is not None:
            return value
    from torchforge.runtime.work_locks import lock_work

    descriptor = lock_work(f"{path}.lock", _PREPARATION_TIMEOUT_SECONDS)
    try:
        value = disk_cache.load_entry(path, config.cache_key)
        if value is None:
            value = compute()
            if not tree.has_concurrent_edits():
                disk_cache.save_entry(private_path if tree.has_absent_files() else path, config.cache_key, value)
        return value
    finally:
        os.close(descriptor)


def get_shared_directory(config: OverlayConfig) -> Path:
    """Create and return the directory of all checkouts that have the same wheel, base commit and version of forge.

    If FORGE_CACHE_DIR is not writable, the directory is private to the build.
    """
    cache_directory = config.get_value("FORGE_CACHE_DIR")
    if cache_directory:
        directory = Path(cache_directory, compute_digest(f"{config.cache_key} {config.get_value('FORGE_WHEEL_SITE')}"))
        try:
            if not directory.is_dir():
                directory.mkdir(parents=True, exist_ok=True)
                _evict_least_recently_used(directory.parent)
            if os.access(directory, os.W_OK):
                os.utime(directory)
                return directory
        except OSError:
            pass
    directory = config.work_directory / "shared"
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def _evict_least_recently_used(cache_directory: Path) -> None:
    directories = sorted(cache_directory.glob(_DIGEST_GLOB), key=get_mtime_ns, reverse=True)
    for directory in directories[_MAX_SHARED_DIRECTORIES:]:
        shutil.rmtree(directory, ignore_errors=True)
