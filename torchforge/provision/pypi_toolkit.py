"""Takes nvcc for a `wheel` preset from PyPI, where the wheel's own CUDA libraries come from."""

from dataclasses import replace
from typing import NamedTuple

from torchforge.common.versions import Version, format_version
from torchforge.discovery.lockfile import Toolchain
from torchforge.provision.toolchain_requirements import CUDA_TOOLS, ToolchainRequirements
from torchforge.resolve.constraints import PIP_COMPILER_EXTRAS
from torchforge.resolve.environment import get_pip_arguments
from torchforge.resolve.plan import Plan
from torchforge.tools.process import run_captured

# The nvcc packages of earlier versions contain only ptxas.
_MIN_CUDA_VERSION = (13, 0)
_INDEX_TIMEOUT_SECONDS = 300


class PartsBySource(NamedTuple):
    conda: ToolchainRequirements
    pip_requirements: list[str]


def split_parts_by_source(plan: Plan, needs: ToolchainRequirements, locked: Toolchain | None) -> PartsBySource:
    """Move nvcc and its tools from `needs` to pip, unless `locked` has a toolkit or the index lacks that nvcc."""
    is_toolkit_locked = locked is not None and not {"cuda", "nvcc"}.isdisjoint(locked.parts)
    if "nvcc" not in needs.parts or is_toolkit_locked or needs.cuda_version < _MIN_CUDA_VERSION:
        return PartsBySource(needs, [])
    if not _is_nvcc_available(plan, needs.cuda_version):
        return PartsBySource(needs, [])
    # pip keeps the `cuda-toolkit` that the wheel pins, and that pins each extra.
    extras = ",".join(PIP_COMPILER_EXTRAS + CUDA_TOOLS)
    requirement = f"cuda-toolkit[{extras}]=={format_version(needs.cuda_version)}.*"
    conda_parts = tuple(part for part in needs.parts if part not in ("nvcc", *CUDA_TOOLS))
    return PartsBySource(replace(needs, parts=conda_parts), [requirement])


def _is_nvcc_available(plan: Plan, cuda_version: Version) -> bool:
    """Return whether the target Python's installer finds nvcc of `cuda_version` on the indexes that it uses."""
    requirement = f"nvidia-cuda-nvcc=={format_version(cuda_version)}.*"
    command = get_pip_arguments(plan.machine.python, "install", "--dry-run", "--no-deps", requirement)
    return run_captured(command, timeout=_INDEX_TIMEOUT_SECONDS).ok
