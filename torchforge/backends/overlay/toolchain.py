"""What `forge setup` installs for a `wheel` preset."""

from dataclasses import replace

from torchforge.backends import planning
from torchforge.backends.overlay.dev_compiler import get_reason_wheel_needs_gcc, remove_flag_options
from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.base_commit import find_base_release
from torchforge.backends.overlay.engine.wheel import Wheel, read_wheel
from torchforge.backends.overlay.planning import PROVIDED_BY_WHEEL
from torchforge.backends.overlay.submodules import find_required_submodules
from torchforge.backends.planning import PlanInputs
from torchforge.common.libraries import CUDA_LIBRARY_NAMES
from torchforge.common.versions import parse_version
from torchforge.resolve.plan import Plan
from torchforge.settings.dependencies import DependencySetting

_NOT_IN_WHEEL = DependencySetting("off", "a wheel without it")


def create_toolchain_plan(inputs: PlanInputs) -> Plan:
    """Plan the compilers and headers. The wheel has its libraries, but needs its version of nvcc and MKL's headers."""
    installed_torch = inputs.python.distributions.get(torch_layout.PACKAGE)
    wheel = None
    if installed_torch:
        wheel = read_wheel(installed_torch.metadata_directory.parent)
    plan = planning.create_source_plan(_restrict_settings(inputs, wheel))
    requirements: tuple[str, ...] = ()
    if not installed_torch:
        release = find_base_release(inputs.root, plan.checkout.version)
        if release:
            requirements = (f"torch=={release}",)
    return replace(
        plan,
        findings=tuple(finding for finding in plan.findings if finding.kind != "dev-leaves-out"),
        requirements_override=requirements,
        submodules_override=find_required_submodules(inputs, wheel),
    )


def _restrict_settings(inputs: PlanInputs, wheel: Wheel | None) -> PlanInputs:
    """Return `inputs` without the dependencies that an overlay on `wheel` does not need."""
    settings = inputs.settings
    dependencies = {**settings.dependencies, **dict.fromkeys((*CUDA_LIBRARY_NAMES, "openblas"), PROVIDED_BY_WHEEL)}
    cuda_version: tuple[int, ...] = ()
    if wheel:
        cuda_version = parse_version(wheel.cuda_version)[:2]
        if not wheel.cuda_version:
            dependencies["cuda"] = _NOT_IN_WHEEL
        if wheel.read_configured_macros().get("AT_MKL_ENABLED", "0") == "0":
            dependencies["mkl"] = _NOT_IN_WHEEL
    preset = replace(settings.preset, cuda_version=cuda_version)
    options = remove_flag_options(settings.options)
    if wheel and get_reason_wheel_needs_gcc(wheel):
        # `-dev` must not install a Clang that the overlay would not use.
        options.pop("FORGE_DEV", None)
    return replace(inputs, settings=replace(settings, dependencies=dependencies, preset=preset, options=options))
