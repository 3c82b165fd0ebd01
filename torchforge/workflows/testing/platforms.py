"""Detect from its path which hardware or operating system a file is specific to."""

import os
import re
from functools import cache
from typing import NamedTuple


class _Platform(NamedTuple):
    name: str
    path_tokens: tuple[str, ...]
    """The components of a file or directory name that indicate this platform."""
    device_files: tuple[str, ...] = ()
    """The machine has the platform if one of these exists."""


_PLATFORMS = (
    _Platform("Apple GPUs", ("mps", "metal")),
    _Platform("Intel GPUs", ("xpu",)),
    _Platform("AMD GPUs", ("rocm", "hip"), ("/dev/kfd",)),
    _Platform("Vulkan builds", ("vulkan",)),
    _Platform("Android", ("nnapi",)),
    _Platform("MTIA accelerators", ("mtia",)),
    _Platform("Windows", ("windows",)),
    _Platform("NVIDIA GPUs", ("cuda", "nccl", "cudnn", "cu", "cuh"), ("/dev/nvidiactl", "/dev/dxg")),
)


@cache
def get_platforms(path: str) -> frozenset[str]:
    """Return the names of the platforms that `path` mentions."""
    tokens = set(re.split(r"[/_.]", path.lower()))
    return frozenset(platform.name for platform in _PLATFORMS if not tokens.isdisjoint(platform.path_tokens))


def get_unavailable_platform(path: str) -> str:
    """Return the name of a platform that the test file `path` needs and this machine lacks, or "" if there is none."""
    for platform in _PLATFORMS:
        if platform.name in get_platforms(path) and not any(map(_has_device, platform.device_files)):
            return platform.name
    return ""


def _has_device(device_file: str) -> bool:
    return os.path.exists(device_file)
