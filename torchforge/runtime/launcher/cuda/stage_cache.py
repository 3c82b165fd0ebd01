"""The outputs of nvcc's stages, stored by a digest of their inputs. The least recently used entries are evicted."""

from __future__ import annotations

import contextlib
import os
import zlib

from torchforge.runtime.disk_cache import load_entry, save_entry
from torchforge.runtime.files import remove_files
from torchforge.runtime.launcher.invocation import STATE_DIRECTORY

CUDA_DIRECTORY = f"{STATE_DIRECTORY}/cuda"
_CACHE_DIRECTORY = f"{CUDA_DIRECTORY}/cache"
_MAX_TOTAL_BYTES = 2 * 2**30
_COMPRESSION_LEVEL = 1


def load_entry_parts(key: str) -> list[bytes] | None:
    """Return what `save_entry_parts` stored under the digest `key`, or None."""
    path = f"{_CACHE_DIRECTORY}/{key}"
    compressed_parts = load_entry(path, key)
    if compressed_parts is None:
        return None
    # Another compile may have evicted the entry since it was read.
    with contextlib.suppress(FileNotFoundError):
        os.utime(path)
    return [zlib.decompress(part) for part in compressed_parts]


def save_entry_parts(key: str, parts: list[bytes]) -> None:
    save_entry(f"{_CACHE_DIRECTORY}/{key}", key, [zlib.compress(part, _COMPRESSION_LEVEL) for part in parts])


def evict_least_recently_used(max_total_bytes: int = _MAX_TOTAL_BYTES) -> None:
    entries = []
    with contextlib.suppress(FileNotFoundError):
        for entry in os.scandir(_CACHE_DIRECTORY):
            with contextlib.suppress(FileNotFoundError):
                status = entry.stat()
                entries.append((status.st_mtime_ns, status.st_size, entry.path))
    total_bytes = 0
    for _, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > max_total_bytes:
            remove_files(path)
