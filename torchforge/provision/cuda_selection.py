"""Selects the CUDA versions that `forge setup` can install for a plan."""

from torchforge.checkout.release_metadata import read_wheel_cuda_versions
from torchforge.common.errors import ForgeError
from torchforge.common.versions import Version, exceeds_series, format_version, parse_version
from torchforge.discovery.cuda_releases import get_min_driver, get_nearest_cuda_release, load_cuda_releases
from torchforge.resolve.plan import Plan
from torchforge.resolve.targets import UNSUPPORTED_TARGET_KINDS, is_target_supported
from torchforge.settings.architectures import Architecture

# The first version for which conda-forge has a complete toolkit, including nvcc.
MIN_PACKAGED_CUDA_VERSION = (12, 0)


def list_cuda_candidates(plan: Plan) -> list[Version]:
    """Return the suitable toolkit versions, best first, or `[()]` for a build without CUDA.

    Raise ForgeError if `plan` needs CUDA and no version is suitable.
    """
    if not _needs_cuda(plan):
        return [()]
    target_errors = [
        finding for finding in plan.findings if finding.severity == "error" and finding.kind in UNSUPPORTED_TARGET_KINDS
    ]
    if target_errors:
        raise ForgeError.from_findings(target_errors)
    if plan.selection.toolkit:
        return [plan.selection.toolkit.version[:2]]
    requested_version = plan.settings.preset.cuda_version
    if requested_version:
        versions = [requested_version]
        cause = f"CUDA {format_version(requested_version)} cannot be set up for this checkout."
    else:
        versions = _rank_versions_for_machine(plan)
        cause = "No CUDA version is compatible with this checkout, GPU and driver together."
    constraints = plan.checkout.version_constraints
    min_version = max(MIN_PACKAGED_CUDA_VERSION, constraints.min_versions.get("cuda", ())[:2])
    max_version = constraints.max_versions.get("cuda", ())
    candidates = [
        version for version in versions if version >= min_version and not exceeds_series(version, max_version)
    ]
    if not candidates:
        raise ForgeError(
            "no-suitable-cuda",
            cause,
            evidence=f"conda-forge has CUDA {format_version(MIN_PACKAGED_CUDA_VERSION)} and later. "
            "`forge compat` lists the other constraints.",
            fix="Select another version with `--preset`, update the driver, or install the toolkit yourself.",
        )
    return candidates


def get_requested_architectures(plan: Plan) -> tuple[Architecture, ...]:
    """Return the architectures in the settings of `plan`, or else those of the machine's GPUs."""
    if plan.settings.architectures:
        return plan.settings.architectures.entries
    return tuple(Architecture(gpu.capability) for gpu in plan.machine.gpus.gpus)


def _needs_cuda(plan: Plan) -> bool:
    switch = plan.settings.dependencies["cuda"].switch
    return switch != "off" and bool(switch or plan.settings.architectures or plan.machine.gpus.gpus)


def _rank_versions_for_machine(plan: Plan) -> list[Version]:
    """Return the versions that suit the GPUs and the driver, up to the highest of the tree's official wheels.

    First come those that the driver supports natively, in descending order. Those that it runs only through
    minor-version compatibility follow in ascending order.
    """
    checkout = plan.checkout
    driver_version = plan.machine.gpus.driver
    architectures = get_requested_architectures(plan)
    wheel_versions = read_wheel_cuda_versions(checkout.root, checkout.package, checkout.version)
    max_version = max(wheel_versions, default=())
    native_versions = []
    compatible_versions = []
    for version in sorted({*load_cuda_releases(), *wheel_versions}):
        if not _supports_architectures(version, architectures) or exceeds_series(version, max_version):
            continue
        native_driver_version = parse_version(get_nearest_cuda_release(version).driver)
        if not driver_version or driver_version >= native_driver_version:
            native_versions.append(version)
        elif driver_version >= (get_min_driver(version) or native_driver_version):
            compatible_versions.append(version)
    return [*reversed(native_versions), *compatible_versions]


def _supports_architectures(version: Version, architectures: tuple[Architecture, ...]) -> bool:
    release = get_nearest_cuda_release(version)
    if release.version == version:
        return all(is_target_supported(architecture, release) for architecture in architectures)
    # A toolkit that has no row in the table may support architectures that its predecessor does not.
    return all(architecture.capability >= release.targets[0] for architecture in architectures)
