"""The disk cache: one value in each file, valid for one key.

Values are built-in data types, serialized with `marshal` because importing and parsing JSON would take longer than a
no-op build. A missing or corrupt file, or one that was saved under another key, is a cache miss.
"""

from __future__ import annotations

import marshal
import zlib

from torchforge.runtime.files import read_bytes_or_empty, write_if_changed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from pathlib import Path
    from typing import Any, TypeVar

    T = TypeVar("T")

# Every supported Python reads this version, so forge and the target Python can share a file.
_MARSHAL_VERSION = 4
_CHECKSUM_SIZE = 4


def load_entry(path: Path | str, key: str) -> Any:
    """Return the value that was saved in `path` under `key`, or None on a cache miss."""
    content = memoryview(read_bytes_or_empty(path))
    payload = content[_CHECKSUM_SIZE:]
    if not payload or content[:_CHECKSUM_SIZE] != _compute_checksum(payload):
        return None
    stored_key, value = marshal.loads(payload)
    if stored_key != key:
        return None
    return value


def save_entry(path: Path | str, key: str, value: Any) -> None:
    """Atomically save `value` in `path` under `key`."""
    payload = marshal.dumps((key, value), _MARSHAL_VERSION)
    write_if_changed(path, _compute_checksum(payload) + payload)


def load_or_compute(path: Path | str, key: str, compute: Callable[[], T]) -> T:
    """Return the value cached in `path` under `key`. On a miss, call `compute` and save its result."""
    value: T | None = load_entry(path, key)
    if value is None:
        value = compute()
        save_entry(path, key, value)
    return value


def _compute_checksum(payload: bytes | memoryview) -> bytes:
    return zlib.crc32(payload).to_bytes(_CHECKSUM_SIZE, "little")
