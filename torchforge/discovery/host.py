"""The processor, cores and memory that are available to a build."""

import os
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torchforge.common.errors import ForgeError
from torchforge.common.files import read_text_if_readable

_SUPPORTED_PROCESSORS = ("x86_64", "aarch64")
# Compiling one of PyTorch's larger C++ files takes about this much memory.
MEMORY_PER_JOB = 2 * 2**30
# While it waits for a worker, a job holds its preprocessed source and four small processes.
_MEMORY_PER_REMOTE_JOB = 2**28
# Additional jobs would only queue for the local preprocessor: see docs/team.md.
_MAX_REMOTE_JOBS_PER_LOCAL_JOB = 24
# Above memory.high the kernel kills nothing, but it throttles the cgroup severely.
_MEMORY_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")
# cgroup v2 has the quota and the period in the first file; v1 has them in the other two.
_CPU_LIMIT_FILES = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")


@dataclass(frozen=True)
class Host:
    processor: str
    cpu_flags: frozenset[str]
    cores: int
    memory: int
    """In bytes, as is `swap`."""
    swap: int = 0

    @property
    def default_jobs(self) -> int:
        return max(1, min(self.cores, self.memory // MEMORY_PER_JOB))

    def get_job_count(self, farm_cores: int) -> int:
        """Return the number of local jobs plus one job for each of `farm_cores` that this host can keep busy."""
        local_jobs = self.default_jobs
        max_remote_jobs = min(local_jobs * _MAX_REMOTE_JOBS_PER_LOCAL_JOB, self.memory // _MEMORY_PER_REMOTE_JOB)
        return local_jobs + min(farm_cores, max_remote_jobs)


def read_host(system_root: Path = Path("/")) -> Host:
    """Return the host's resources, capped by this process's cgroups. Raise ForgeError on an unsupported platform."""
    if platform.system() != "Linux" or platform.machine() not in _SUPPORTED_PROCESSORS:
        raise ForgeError(
            "unsupported-platform",
            f"forge builds on Linux x86-64 and aarch64, and this is {platform.system()} {platform.machine()}.",
            fix="Use a Linux machine, container or WSL 2.",
        )
    cores = len(os.sched_getaffinity(0))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    swap = _read_swap_size(system_root)
    for cgroup in _iterate_cgroup_directories(system_root):
        swap = min([swap, *_read_limits(cgroup, "memory.swap.max")])
        memory = min([memory, *_read_limits(cgroup, *_MEMORY_LIMIT_FILES)])
        match _read_limits(cgroup, *_CPU_LIMIT_FILES):
            case [quota, period]:
                cores = min(cores, (quota + period - 1) // period)
    return Host(platform.machine(), _read_cpu_flags(system_root), cores, memory, swap)


def _read_cpu_flags(system_root: Path) -> frozenset[str]:
    match = re.search(r"^(?:flags|Features)\s*:(.*)", read_text_if_readable(system_root / "proc/cpuinfo"), re.M)
    if match is None:
        return frozenset()
    return frozenset(match[1].split())


def _read_swap_size(system_root: Path) -> int:
    match = re.search(r"^SwapTotal: *([0-9]+) kB", read_text_if_readable(system_root / "proc/meminfo"), re.M)
    if match is None:
        return 0
    return int(match[1]) * 1024


def _iterate_cgroup_directories(system_root: Path) -> Iterator[Path]:
    """Yield the directory of each cgroup of this process, and those of its ancestors."""
    for line in read_text_if_readable(system_root / "proc/self/cgroup").splitlines():
        _, controllers, cgroup_name = line.split(":", 2)
        cgroup_path = Path(cgroup_name.lstrip("/"))
        for relative_path in (cgroup_path, *cgroup_path.parents):
            yield system_root / "sys/fs/cgroup" / controllers / relative_path


def _read_limits(cgroup: Path, *file_names: str) -> list[int]:
    """Return the numbers in the files of `cgroup`, without `max` and `-1`, which both mean unlimited."""
    limits = []
    for file_name in file_names:
        fields = read_text_if_readable(cgroup / file_name).split()
        limits += [int(field) for field in fields if field.isdigit()]
    return limits
