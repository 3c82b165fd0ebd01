"""Cache the indexes that test selection uses.

They are stored in the user's cache directory, so that a dry run writes nothing to the checkout. An unreadable or
read-only cache directory only makes selection slower.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchforge.common.directories import get_user_cache_directory
from torchforge.runtime.digest import compute_digest
from torchforge.runtime.disk_cache import load_entry, save_entry

_FORMAT_VERSION = 2


def load_index(root: Path, name: str, key: str = "") -> dict[str, Any] | None:
    """Return the index `name` of the checkout `root`, or None if it is missing, corrupt or has another `key`."""
    try:
        index: dict[str, Any] | None = load_entry(_get_index_path(root, name), key)
    except OSError:
        return None
    return index


def save_index(root: Path, name: str, index: dict[str, Any], key: str = "") -> None:
    """Save `index`, whose values must have exactly the built-in types, as the index `name` of the checkout `root`."""
    with suppress(OSError):
        save_entry(_get_index_path(root, name), key, index)


def _get_index_path(root: Path, name: str) -> Path:
    checkout_id = f"{root.name}-{compute_digest(os.fsencode(root))}"
    return get_user_cache_directory() / "tests" / checkout_id / f"{name}-{_FORMAT_VERSION}"
