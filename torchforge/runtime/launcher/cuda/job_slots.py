"""Limit the processes that all staged compiles of a build run at once.

ninja counts a compile as one job, so a compile may always run one process. It runs more only while the staged compiles
together run fewer than the machine's job count. Each process holds a lock on one file, by which the others count it.
"""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torchforge.runtime.launcher.cuda.stage_cache import CUDA_DIRECTORY
from torchforge.runtime.launcher.invocation import try_lock
from torchforge.runtime.launcher.local_jobs import get_local_job_count

_SLOT_DIRECTORY = f"{CUDA_DIRECTORY}/slots"
_POLL_SECONDS = 0.2


class JobSlots:
    def __init__(self) -> None:
        os.makedirs(_SLOT_DIRECTORY, exist_ok=True)
        self._job_count = get_local_job_count()
        self._descriptors = [_lock_free_slot()]
        self._running_count = 0
        self._queue_lock = threading.Lock()
        self._slot_released = threading.Condition()

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    @contextmanager
    def acquire_slot(self) -> Iterator[None]:
        """Block until this compile may start another process."""
        # Only the first waiting thread polls.
        with self._queue_lock, self._slot_released:
            while self._running_count and _count_locked_slots() >= self._job_count:
                self._slot_released.wait(_POLL_SECONDS)
            if self._running_count:
                self._descriptors.append(_lock_free_slot())
            self._running_count += 1
        try:
            yield
        finally:
            with self._slot_released:
                self._running_count -= 1
                if self._running_count:
                    os.close(self._descriptors.pop())
                self._slot_released.notify()


def _lock_free_slot() -> int:
    descriptors = (try_lock(f"{_SLOT_DIRECTORY}/{index}") for index in itertools.count())
    return next(descriptor for descriptor in descriptors if descriptor is not None)


def _count_locked_slots() -> int:
    locked_count = 0
    for name in os.listdir(_SLOT_DIRECTORY):
        descriptor = try_lock(f"{_SLOT_DIRECTORY}/{name}")
        if descriptor is None:
            locked_count += 1
        else:
            os.close(descriptor)
    return locked_count
