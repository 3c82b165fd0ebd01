"""Compare memory and free disk space with estimates for a PyTorch build. Only a certain shortage is an error."""

import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from torchforge.common.errors import Finding, Severity
from torchforge.diagnose.catalog import create_finding
from torchforge.diagnose.checks.features import satisfies_conditions
from torchforge.discovery.host import MEMORY_PER_JOB
from torchforge.resolve.plan import Plan

_MIB = 2**20
_GIB = 2**30
_MEMORY_PER_ATTENTION_JOB = 5 * _GIB

_MIN_FULL_BUILD_BYTES = 2 * _GIB
_CPU_BUILD_BYTES = 4 * _GIB
_CUDA_BUILD_BYTES = 4 * _GIB
_BYTES_PER_ARCHITECTURE = 2 * _GIB
_PRECOMPILED_HEADER_BYTES = 4 * _GIB
_DEBUG_INFO_FACTOR = 4

_MIN_INCREMENTAL_BUILD_BYTES = 512 * _MIB
_INCREMENTAL_BUILD_BYTES = 2 * _GIB

_MIN_TMPDIR_BYTES = 64 * _MIB
_TMPDIR_BYTES = 512 * _MIB


def check_resources(plan: Plan, environ: Mapping[str, str]) -> Iterator[Finding]:
    if plan.checkout.package != "torch":
        return
    yield from _check_memory(plan)
    if (plan.build_dir / ".ninja_log").exists():
        min_bytes = _MIN_INCREMENTAL_BUILD_BYTES
        estimated_bytes = _INCREMENTAL_BUILD_BYTES
    else:
        min_bytes = _MIN_FULL_BUILD_BYTES
        estimated_bytes = _estimate_full_build_bytes(plan)
    yield from _check_free_space("the checkout", plan.build_dir, min_bytes, estimated_bytes)
    yield from _check_free_space("TMPDIR", Path(environ.get("TMPDIR") or "/tmp"), _MIN_TMPDIR_BYTES, _TMPDIR_BYTES)


def find_existing_ancestor(path: Path) -> Path:
    """Return `path` if it exists, or else its nearest existing parent directory."""
    return next(candidate for candidate in (path, *path.absolute().parents) if os.path.exists(candidate))


def _check_memory(plan: Plan) -> Iterator[Finding]:
    available_bytes = plan.machine.host.memory + plan.machine.host.swap
    required_bytes = plan.local_jobs * MEMORY_PER_JOB
    available = _format_gibibytes(available_bytes)
    if available_bytes < MEMORY_PER_JOB:
        yield create_finding("out-of-memory", available=available, required=_format_gibibytes(MEMORY_PER_JOB))
    elif available_bytes < required_bytes:
        yield create_finding(
            "out-of-memory/jobs",
            jobs=plan.local_jobs,
            required=_format_gibibytes(required_bytes),
            available=available,
            max_jobs=available_bytes // MEMORY_PER_JOB,
        )
    # The build limits the number of concurrent flash-attention jobs, so memory for one is enough.
    if available_bytes < _MEMORY_PER_ATTENTION_JOB and _has_flash_attention(plan):
        required = _format_gibibytes(_MEMORY_PER_ATTENTION_JOB)
        yield create_finding("out-of-memory/attention", available=available, required=required)


def _has_flash_attention(plan: Plan) -> bool:
    has_supported_gpu = any(architecture.capability >= (8, 0) for architecture in plan.selection.architectures)
    return has_supported_gpu and satisfies_conditions(plan, ["USE_FLASH_ATTENTION"])


def _estimate_full_build_bytes(plan: Plan) -> int:
    byte_count = _CPU_BUILD_BYTES
    if plan.selection.toolkit:
        byte_count += _CUDA_BUILD_BYTES + _BYTES_PER_ARCHITECTURE * len(plan.selection.architectures)
    if plan.build_type in ("Debug", "RelWithDebInfo"):
        byte_count *= _DEBUG_INFO_FACTOR
    if plan.settings.is_enabled("FORGE_DEV"):
        byte_count += _PRECOMPILED_HEADER_BYTES
    return byte_count


def _check_free_space(title: str, directory: Path, min_bytes: int, estimated_bytes: int) -> Iterator[Finding]:
    """Report a warning if `directory` has less than `estimated_bytes` free, or an error if less than `min_bytes`."""
    existing_directory = find_existing_ancestor(directory)
    free_bytes = shutil.disk_usage(existing_directory).free
    if free_bytes >= estimated_bytes:
        return
    severity: Severity = "error" if free_bytes < min_bytes else "warning"
    yield create_finding(
        "disk-full",
        severity=severity,
        directory=existing_directory,
        available=_format_gibibytes(free_bytes),
        required=_format_gibibytes(estimated_bytes),
        location=title,
    )


def _format_gibibytes(byte_count: int) -> str:
    return f"{byte_count / _GIB:.1f} GiB"
