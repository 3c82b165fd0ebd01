"""Caches the result of a slow probe until one of the files that it depends on changes."""

import contextlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path

from torchforge import __version__
from torchforge.common.directories import get_user_cache_directory
from torchforge.runtime.digest import compute_digest
from torchforge.runtime.disk_cache import load_entry, save_entry
from torchforge.runtime.files import get_file_signature


def run_cached_probe[T](query: str, input_files: Iterable[Path], probe: Callable[[], T]) -> T:
    """Return the result cached for `query` and the signatures of `input_files`, or call `probe` and cache its result.

    `probe` must return built-in data types. A falsy result is not cached, so a failed probe runs again. The cache is
    optional: a cache directory that cannot be read or written is ignored.
    """
    signatures = [(str(path), get_file_signature(path)) for path in input_files]
    key = compute_digest(json.dumps([__version__, query, signatures]), length=32)
    cache_file = get_user_cache_directory() / "probes" / key
    with contextlib.suppress(OSError):
        cached_result: T | None = load_entry(cache_file, key)
        if cached_result is not None:
            return cached_result
    result = probe()
    if result:
        with contextlib.suppress(OSError):
            save_entry(cache_file, key, result)
    return result
