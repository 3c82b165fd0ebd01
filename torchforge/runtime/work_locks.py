"""Locks on cached results that both a build and the background preparation can create.

The preparation has a low priority, so on a busy machine it could block a build indefinitely. It therefore writes the
path of its interrupt file into each lock that it holds. A build that has waited too long creates that file, and the
preparation then stops its current task. No process ID is exchanged, because containers can share a cache directory.
"""

from __future__ import annotations

import os
import time

from torchforge.runtime.files import read_text_or_empty
from torchforge.runtime.launcher.invocation import try_lock

INTERRUPT_FILE_VARIABLE = "FORGE_INTERRUPT_FILE"
"""It is set only in the processes of the background preparation."""
_POLL_SECONDS = 0.05


def try_lock_work(path: str) -> int | None:
    """Lock the file `path` and return the descriptor that holds the lock, or None if another process holds it."""
    descriptor = try_lock(path)
    if descriptor is not None:
        os.ftruncate(descriptor, 0)
        os.write(descriptor, os.fsencode(os.environ.get(INTERRUPT_FILE_VARIABLE, "")))
    return descriptor


def lock_work(path: str, timeout_seconds: float) -> int:
    """Block until `path` is locked and return its descriptor. A background holder is interrupted after the timeout."""
    while (descriptor := try_lock_work(path)) is None:
        if not wait_for_background_holder(path, timeout_seconds):
            time.sleep(_POLL_SECONDS)
    return descriptor


def wait_for_background_holder(path: str, timeout_seconds: float) -> bool:
    """Wait until the background preparation does not hold the lock `path`, and return whether it did.

    It is interrupted after `timeout_seconds`, unless the caller is a background process too.
    """
    deadline = time.monotonic() + timeout_seconds
    has_waited = False
    while interrupt_file := _read_interrupt_file(path):
        has_waited = True
        if time.monotonic() >= deadline and INTERRUPT_FILE_VARIABLE not in os.environ:
            try:
                open(interrupt_file, "wb").close()
            except OSError:
                break
        time.sleep(_POLL_SECONDS)
    return has_waited


def _read_interrupt_file(lock_path: str) -> str:
    """Return the interrupt file of the holder of `lock_path`, or "" if the lock is free or a build holds it."""
    if not read_text_or_empty(lock_path):
        return ""
    descriptor = try_lock(lock_path)
    if descriptor is None:
        return read_text_or_empty(lock_path)
    os.ftruncate(descriptor, 0)
    os.close(descriptor)
    return ""
