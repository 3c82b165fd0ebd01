"""Check that this machine's NVIDIA driver and GPUs can run the build."""

from collections.abc import Iterator, Mapping

from torchforge.common.errors import Finding, Severity
from torchforge.common.versions import Version, format_version, parse_version
from torchforge.diagnose.catalog import create_finding
from torchforge.discovery.cuda_releases import get_min_driver, load_cuda_releases
from torchforge.resolve.plan import Plan
from torchforge.settings.architectures import Architecture, format_architectures


def check_driver(plan: Plan, environ: Mapping[str, str]) -> Iterator[Finding]:
    toolkit = plan.selection.toolkit
    architectures = plan.selection.architectures
    probe = plan.machine.gpus
    if toolkit and probe.gpus and probe.problem:
        yield create_finding("no-gpu-available/some", probe.problem, gpus=", ".join(gpu.name for gpu in probe.gpus))
    if not toolkit or not architectures or not probe.driver:
        return
    # A build with explicit architectures may be for another machine.
    severity: Severity = "warning" if plan.settings.architectures else "error"
    driver = format_version(probe.driver)
    min_driver = get_min_driver(toolkit.version)
    if probe.driver < min_driver:
        yield create_finding(
            "driver-too-old", severity=severity, driver=driver, toolkit=toolkit, min_version=format_version(min_driver)
        )
        return
    release = load_cuda_releases().get(toolkit.version[:2])
    for gpu in probe.gpus:
        if any(_can_run_natively(architecture, gpu.capability) for architecture in architectures):
            continue
        capability = format_version(gpu.capability)
        if not any(_can_run_from_ptx(architecture, gpu.capability) for architecture in architectures):
            architecture_list = format_architectures(architectures)
            yield create_finding(
                "no-kernel-image", architectures=architecture_list, gpu=gpu.name, capability=capability
            )
        elif release and probe.driver[:1] < parse_version(release.driver)[:1]:
            # To compile PTX, the driver must be from the toolkit's own release branch or a later one.
            yield create_finding(
                "driver-too-old/ptx",
                severity=severity,
                toolkit=toolkit,
                gpu=gpu.name,
                driver=driver,
                min_version=release.driver,
                capability=capability,
            )


def _can_run_natively(architecture: Architecture, gpu_capability: Version) -> bool:
    if architecture.suffix == "a":
        return architecture.capability == gpu_capability
    return architecture.capability[0] == gpu_capability[0] and architecture.capability <= gpu_capability


def _can_run_from_ptx(architecture: Architecture, gpu_capability: Version) -> bool:
    return architecture.ptx and not architecture.suffix and architecture.capability <= gpu_capability
