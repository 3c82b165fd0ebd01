"""Selects the GPU architectures to compile for with one toolkit."""

from collections.abc import Iterable
from typing import NamedTuple

from torchforge.common.errors import Finding
from torchforge.common.versions import format_version
from torchforge.discovery.cuda_releases import CudaRelease, get_suffix_minimums, is_tegra, load_cuda_releases
from torchforge.discovery.gpus import Gpu
from torchforge.discovery.toolkits import Toolkit
from torchforge.settings.architectures import Architecture, ArchitectureList, deduplicate_architectures

UNSUPPORTED_TARGET_KINDS = frozenset({"bad-architecture", "gpu-arch-dropped-by-toolkit", "toolkit-too-old-for-gpu"})
_HOW_TO_SELECT = "with `--preset` or `--cuda DIR`"

type AnyToolkit = Toolkit | CudaRelease
"""An installed toolkit, or the description of a release that is not installed."""


class TargetSelection(NamedTuple):
    architectures: tuple[Architecture, ...]
    findings: list[Finding]


def select_targets(requested: ArchitectureList | None, gpus: Iterable[Gpu], toolkit: AnyToolkit) -> TargetSelection:
    """Return the `requested` architectures, or those of `gpus` if `requested` is None."""
    if requested:
        return select_explicit_targets(requested, toolkit)
    return select_gpu_targets(gpus, toolkit)


def select_explicit_targets(requested: ArchitectureList, toolkit: AnyToolkit) -> TargetSelection:
    """Return the `requested` architectures, with an error for each that `toolkit` does not support."""
    if requested.group:
        group_capabilities = requested.group_capabilities or toolkit.targets
        members = [target for target in toolkit.targets if target in group_capabilities]
        # The highest member includes PTX, so that later GPUs can run the code.
        return TargetSelection(tuple(Architecture(target, ptx=target == members[-1]) for target in members), [])
    errors = [
        _create_unsupported_error(architecture, toolkit, f"from {requested.origin}")
        for architecture in requested.entries
        if not is_target_supported(architecture, toolkit)
    ]
    return TargetSelection(requested.entries, errors)


def select_gpu_targets(gpus: Iterable[Gpu], toolkit: AnyToolkit) -> TargetSelection:
    """Return the architectures of `gpus`. A GPU that `toolkit` lacks gets the PTX of the closest lower architecture."""
    architectures = []
    findings = []
    for gpu in gpus:
        architecture = Architecture(gpu.capability)
        lower_targets = [target for target in toolkit.targets if target < gpu.capability and not is_tegra(target)]
        if gpu.capability not in toolkit.targets and lower_targets:
            architecture = Architecture(max(lower_targets), ptx=True)
            findings.append(
                Finding(
                    "toolkit-too-old-for-gpu",
                    "warning",
                    f"{toolkit} has no target for the {gpu.name} ({format_version(gpu.capability)}), "
                    f"so it builds {architecture}.",
                    "The driver may have to compile that PTX at first use, and the GPU's newer features go unused.",
                    "Install a newer toolkit for native code.",
                )
            )
        elif not is_target_supported(architecture, toolkit):
            findings.append(_create_unsupported_error(architecture, toolkit, f"the {gpu.name}"))
        architectures.append(architecture)
    return TargetSelection(deduplicate_architectures(architectures), list(dict.fromkeys(findings)))


def is_target_supported(architecture: Architecture, toolkit: AnyToolkit) -> bool:
    min_capability, min_cuda_version = get_suffix_minimums(architecture.suffix)
    return (
        architecture.capability in toolkit.targets
        and architecture.capability >= min_capability
        and toolkit.version >= min_cuda_version
    )


def _create_unsupported_error(architecture: Architecture, toolkit: AnyToolkit, origin: str) -> Finding:
    supporting_versions = [
        release.version for release in load_cuda_releases().values() if is_target_supported(architecture, release)
    ]
    min_capability_for_suffix, _ = get_suffix_minimums(architecture.suffix)
    if architecture.capability < min_capability_for_suffix:
        kind = "bad-architecture"
        fix = f"Remove the suffix '{architecture.suffix}'."
    elif supporting_versions and toolkit.version[:2] > supporting_versions[-1]:
        kind = "gpu-arch-dropped-by-toolkit"
        max_version = format_version(supporting_versions[-1])
        fix = f"Omit that architecture, or select CUDA {max_version} or older {_HOW_TO_SELECT}."
    elif toolkit.targets and architecture.capability < toolkit.targets[0]:
        kind = "gpu-arch-dropped-by-toolkit"
        fix = f"Omit that architecture, or select an older CUDA {_HOW_TO_SELECT}."
    else:
        kind = "toolkit-too-old-for-gpu"
        required = "a newer CUDA"
        if supporting_versions and toolkit.version[:2] < supporting_versions[0]:
            required = f"CUDA {format_version(supporting_versions[0])} or newer"
        fix = f"Select {required} {_HOW_TO_SELECT}, or specify an older architecture with +PTX."
    return Finding(
        kind,
        "error",
        f"{toolkit} cannot compile for {architecture} ({origin}).",
        f"Its nvcc supports {', '.join(map(format_version, toolkit.targets))}.",
        fix,
    )
