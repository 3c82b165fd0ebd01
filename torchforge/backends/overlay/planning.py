"""Plans a `wheel` preset: finds the installed wheel, its commit, and compilers that are compatible with it."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torchforge.backends.cmake_backend import OVERLAY_DEPENDENCIES
from torchforge.backends.overlay.dev_compiler import select_overlay_clang
from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.base_commit import (
    BaseCommit,
    create_mismatch_error,
    find_base_commit,
    find_base_release,
    find_differing_files,
)
from torchforge.backends.overlay.engine.wheel import Wheel, read_wheel
from torchforge.backends.overlay.supported_settings import check_settings
from torchforge.backends.planning import PlanInputs, select_linker
from torchforge.checkout.tree import Checkout, read_checkout
from torchforge.common.errors import Finding, ForgeError, has_error, sort_by_severity
from torchforge.common.files import glob_sorted
from torchforge.common.redaction import redact_secrets
from torchforge.common.versions import format_version, parse_version
from torchforge.diagnose.checks import COMPILER_CHECKS, run_checks
from torchforge.discovery.cache import run_cached_probe
from torchforge.discovery.compilers import Compiler
from torchforge.discovery.toolkits import Toolkit, add_missing_components
from torchforge.resolve.configuration import Configuration, PrebuiltWheel
from torchforge.resolve.environment import format_pip_command
from torchforge.resolve.plan import Plan
from torchforge.resolve.resolver import resolve_plan
from torchforge.resolve.search_query import create_checkout_query
from torchforge.settings.dependencies import DependencySetting
from torchforge.settings.remote_build import READ_ONLY_KEY
from torchforge.tools import git

PROVIDED_BY_WHEEL = DependencySetting("off", "the wheel, which has its own")
_SOURCE_BUILD_FINDING_KINDS = (
    "build-requirements-missing",
    "cmake-too-old",
    "lapack-not-found",
    "no-gpu",
    "run-time-requirements-missing",
    "unknown-option",
)
_OVERLAY_ONLY_VARIABLES = ("FORGE_BASE", "FORGE_CPU_VARIANT")


@dataclass(frozen=True, kw_only=True)
class WheelPlan(Plan):
    wheel: Wheel
    base: BaseCommit
    source_build_command: str
    """The shell command that replaces the wheel with a source build that has the same settings."""
    clang: Compiler | None
    """The Clang that compiles C++ in a -dev build. The selection's GCC links, and compiles everything else."""

    @property
    def configuration(self) -> Configuration:
        wheel = PrebuiltWheel(self.wheel.version, str(self.wheel.package_directory), self.base.commit, self.base.origin)
        return replace(super().configuration, wheel=wheel)


def create_wheel_plan(inputs: PlanInputs) -> WheelPlan:
    checkout = read_checkout(inputs.root)
    if checkout.package != torch_layout.PACKAGE or not git.resolve_commit(checkout.root, "HEAD"):
        cause = f"The wheel preset compares commits, and {checkout.root} is not a git clone of PyTorch."
        raise ForgeError("base-not-found", cause, fix="Clone PyTorch, or build from source with `--preset auto`.")
    install_command = _format_install_command(inputs, checkout)
    wheel = _find_installed_wheel(inputs, install_command)
    base = _find_base_commit(inputs, checkout, wheel, install_command)
    plan = run_checks(_resolve_toolchain(inputs, checkout, wheel), inputs.environ, COMPILER_CHECKS)
    plan, clang = select_overlay_clang(plan, wheel)
    findings = [finding for finding in plan.findings if finding.kind not in _SOURCE_BUILD_FINDING_KINDS]
    findings += check_settings(inputs.settings, plan)
    findings += _check_toolkit_version(plan.selection.toolkit, wheel)
    plan = select_linker(replace(plan, findings=tuple(sort_by_severity(findings))), inputs.environ)
    plan = replace(plan, findings=plan.settings.drop_skipped_findings(plan.findings))
    source_build_command = _format_source_build_command(inputs, plan)
    return WheelPlan(**vars(plan), wheel=wheel, base=base, clang=clang, source_build_command=source_build_command)


def _format_install_command(inputs: PlanInputs, checkout: Checkout) -> str:
    """Return the command that installs the wheel for `checkout`: a release with pip, or else a nightly."""
    release = find_base_release(checkout.root, checkout.version)
    if release:
        return format_pip_command(inputs.python, "install", f"torch=={release}")
    command = ["forge", "sync"]
    if inputs.request.flags.python:
        command += ["--python", str(inputs.python.executable)]
    return shlex.join(command)


def _format_source_build_command(inputs: PlanInputs, plan: Plan) -> str:
    """Return the command that switches to a source build, which cannot share the target Python with the wheel."""
    flags = inputs.request.flags
    preset_name = "-".join(["auto", *plan.name.split("-")[1:]])
    command = ["forge", "configure", "--preset", preset_name, "--python", str(inputs.python.executable)]
    for name, value in {**flags.roots, **flags.team}.items():
        if name != READ_ONLY_KEY:
            command.append(f"--{name.replace('_', '-')}={value}")
    if flags.team.get(READ_ONLY_KEY) == "on":
        command.append("--remote-cache-read-only")
    command += [f"-D{name}={value}" for name, value in flags.variables.items() if name not in _OVERLAY_ONLY_VARIABLES]
    command += [f"--skip-check={kind}" for kind in flags.skipped_checks]
    uninstall_command = format_pip_command(inputs.python, "uninstall", torch_layout.PACKAGE)
    return redact_secrets(f"{uninstall_command} && {shlex.join(command)} && forge build")


def _find_installed_wheel(inputs: PlanInputs, install_command: str) -> Wheel:
    python = inputs.python
    distribution = python.distributions.get(torch_layout.PACKAGE)
    if not distribution:
        cause = f"The target Python {python.executable} has no torch."
        raise ForgeError("wheel-missing", cause, fix=f"Run: {install_command}")
    wheel = read_wheel(distribution.metadata_directory.parent)
    if wheel is None:
        cause = f"The target Python {python.executable} has a torch that is not from a wheel."
        raise ForgeError("wheel-missing", cause, fix=f"Run: {install_command}")
    return wheel


def _find_base_commit(inputs: PlanInputs, checkout: Checkout, wheel: Wheel, install_command: str) -> BaseCommit:
    """Return the commit that `wheel` was built from, after verifying that their files are identical."""
    root = checkout.root
    base_option = inputs.settings.options.get("FORGE_BASE")
    if not base_option and parse_version(wheel.version)[:2] != checkout.version[:2]:
        cause = f"The target Python has torch {wheel.version}, and the checkout is {checkout.version_text}."
        raise ForgeError("wheel-is-not-base", cause, fix=f"Run: {install_command}")
    base = find_base_commit(root, wheel, base_option.value if base_option else "", install_command)
    comparison = run_cached_probe(
        f"wheel against {base.commit}",
        [wheel.record_file],
        lambda: {"differing": find_differing_files(root, wheel, base.commit)},
    )
    if comparison["differing"]:
        raise create_mismatch_error(wheel, base, comparison["differing"], install_command)
    return base


def _resolve_toolchain(inputs: PlanInputs, checkout: Checkout, wheel: Wheel) -> Plan:
    """Resolve the compilers and MKL's headers. A CUDA toolkit is optional unless a setting requests one."""
    cuda_setting = inputs.settings.dependencies["cuda"]
    is_cuda_explicit = cuda_setting.switch == "on" or cuda_setting.is_from_flag
    if not wheel.cuda_version:
        if is_cuda_explicit and cuda_setting.switch != "off":
            origin = cuda_setting.switch_origin or cuda_setting.origin
            cause = f"{origin} requests CUDA, but torch {wheel.version} has none."
            raise ForgeError("conflicting-settings", cause, fix="Install a CUDA wheel, or use `--preset wheel`.")
        return _resolve_with_cuda_setting(inputs, checkout, wheel, DependencySetting("off", "a wheel without it"))
    cuda_plan = _resolve_with_cuda_setting(inputs, checkout, wheel, cuda_setting)
    if is_cuda_explicit or not has_error(cuda_plan.findings):
        return cuda_plan
    # Edits to CPU code need no toolkit, and the build reports the CUDA sources that it omits.
    cuda_disabled = DependencySetting("off", "the lack of a fitting toolkit")
    cpu_plan = _resolve_with_cuda_setting(inputs, checkout, wheel, cuda_disabled)
    cuda_warnings = [
        replace(finding, severity="warning")
        for finding in cuda_plan.findings
        if finding.severity == "error" and finding not in cpu_plan.findings
    ]
    return replace(cpu_plan, findings=(*cpu_plan.findings, *cuda_warnings))


def _resolve_with_cuda_setting(
    inputs: PlanInputs, checkout: Checkout, wheel: Wheel, cuda_setting: DependencySetting
) -> Plan:
    dependencies = dict.fromkeys(inputs.settings.dependencies, PROVIDED_BY_WHEEL)
    dependencies |= {name: inputs.settings.dependencies[name] for name in OVERLAY_DEPENDENCIES}
    dependencies["cuda"] = cuda_setting
    settings = replace(inputs.settings, dependencies=dependencies)
    machine = inputs.survey_machine(create_checkout_query(checkout, settings))
    # The overlay uses the CUDA runtime library of the wheel, so the major versions must match.
    compatible_toolkits = tuple(
        _add_wheel_libraries(toolkit, wheel)
        for toolkit in machine.toolkits
        if toolkit.version[:1] == parse_version(wheel.cuda_version)[:1]
    )
    plan = resolve_plan(checkout, settings, replace(machine, toolkits=compatible_toolkits))
    if machine.toolkits and not compatible_toolkits and has_error(plan.findings):
        major_version = wheel.cuda_version.partition(".")[0]
        toolkit_names = ", ".join(map(str, machine.toolkits))
        cause = f"torch {wheel.version} needs a CUDA {major_version} toolkit, and there is only {toolkit_names}."
        finding = Finding("cuda-not-found", "error", cause, fix="Install one and select it with `--cuda DIR`.")
        return replace(plan, findings=(finding,))
    return plan


def _add_wheel_libraries(toolkit: Toolkit, wheel: Wheel) -> Toolkit:
    """Return `toolkit` with the CUDA libraries and headers that pip installed beside `wheel`."""
    for library_directory in glob_sorted(wheel.site_packages, "nvidia/*"):
        toolkit = add_missing_components(toolkit, library_directory)
    return toolkit


def _check_toolkit_version(toolkit: Toolkit | None, wheel: Wheel) -> Iterator[Finding]:
    if toolkit and toolkit.version[:2] != parse_version(wheel.cuda_version)[:2]:
        toolkit_version = format_version(toolkit.version[:2])
        cause = (
            f"CUDA {toolkit_version} compiles edited CUDA files, and the wheel was built with CUDA "
            f"{wheel.cuda_version}."
        )
        yield Finding("toolkit-differs-from-wheel", "note", cause, fix="Code that tests CUDA_VERSION may differ.")
