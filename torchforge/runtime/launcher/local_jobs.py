"""The number of compiler processes that this machine can run at once."""

from __future__ import annotations

import os

_BYTES_PER_JOB = 2 * 2**30


def get_local_job_count() -> int:
    """Return the size of each of two process pools that may be full at once, such as the launcher's and sccache's."""
    # forge sets this variable, and also takes cgroup limits into account.
    explicit_count = os.environ.get("FORGE_LOCAL_JOBS")
    if explicit_count:
        return max(1, int(explicit_count))
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(len(os.sched_getaffinity(0)), memory_bytes // (2 * _BYTES_PER_JOB)))
