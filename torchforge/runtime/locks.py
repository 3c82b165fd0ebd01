"""Inter-process file locks. The kernel releases a lock when the last process that has its file open exits."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

held_descriptors: dict[str, int] = {}
"""The descriptor of each held lock, by path. Builds inherit them, so the compilers of a killed forge keep the lock."""


@contextmanager
def acquire_lock(path: Path | str, on_wait: Callable[[str], None] | None = None) -> Iterator[None]:
    """Hold a reentrant, exclusive lock on `path`.

    If another process holds it, call `on_wait` with that process's ID and then block. `on_wait` may raise to cancel.
    """
    path = os.path.abspath(path)
    if path in held_descriptors:
        yield
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if on_wait:
                holder_pid = os.read(descriptor, 32).decode(errors="replace").strip()
                on_wait(holder_pid or "unknown")
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.pwrite(descriptor, f"{os.getpid():<20}".encode(), 0)
        held_descriptors[path] = descriptor
        yield
    finally:
        held_descriptors.pop(path, None)
        # Closing is not enough: a daemon started by a compiler cache may have inherited the descriptor.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def lock_checkout(root: Path, log_info: Callable[[str], None]) -> AbstractContextManager[None]:
    """Return the lock that lets one forge process at a time modify the checkout at `root`."""

    def report_wait(holder_pid: str) -> None:
        log_info(f"Waiting for another forge (process {holder_pid}) to finish in this checkout.")

    return acquire_lock(root / ".forge/lock", report_wait)
