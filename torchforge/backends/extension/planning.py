"""Plans the build of an extension: selects the compiler, toolkit and architectures that match the installed torch."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from torchforge.backends.extension.checks import get_extension_checks
from torchforge.backends.extension.installed_torch import InstalledTorch, inspect_installed_torch
from torchforge.backends.extension.project import check_companion_version, find_companion_package, has_cuda_sources
from torchforge.backends.planning import PlanInputs
from torchforge.checkout.architectures import read_architecture_syntax
from torchforge.checkout.packaging import PackagingMetadata, parse_requirement_name
from torchforge.checkout.tree import BundledNccl, Checkout
from torchforge.checkout.version_constraints import read_version_constraints
from torchforge.common.errors import Finding, ForgeError, has_error
from torchforge.common.files import read_text_if_readable
from torchforge.common.versions import format_version, parse_version
from torchforge.diagnose import catalog
from torchforge.diagnose.checks import run_checks
from torchforge.diagnose.checks.environment import read_build_requirements
from torchforge.discovery.compilers import Compiler
from torchforge.discovery.machine import Machine
from torchforge.discovery.toolkits import Toolkit
from torchforge.resolve import targets
from torchforge.resolve.configuration import Configuration
from torchforge.resolve.environment import check_requirements, format_pip_command
from torchforge.resolve.plan import Plan, Selection
from torchforge.resolve.resolver import expand_architecture_names
from torchforge.resolve.search_query import create_search_query
from torchforge.runtime.workspace import get_forge_directory
from torchforge.settings.architectures import Architecture, ArchitectureList, parse_architectures
from torchforge.settings.model import Settings

# forge provides these tools, does not use them, or checks them separately.
_IGNORED_BUILD_REQUIREMENTS = ("build", "cmake", "ninja", "pip", "setuptools", "wheel")
# The headers of torch include the headers of these libraries.
_REQUIRED_TOOLKIT_COMPONENTS = frozenset({"cublas", "cusparse", "cusolver"})
# The kernels of an extension include all headers of torch, and are compiled for several architectures.
_BYTES_PER_CUDA_JOB = 5 * 2**30


@dataclass(frozen=True, kw_only=True)
class ExtensionPlan(Plan):
    """`checkout` has the version of the installed torch, because its version constraints apply to the extension."""

    torch: InstalledTorch

    @property
    def build_dir(self) -> Path:
        return get_forge_directory(self.checkout.root)

    @property
    def configuration(self) -> Configuration:
        project_version = read_text_if_readable(self.checkout.root / "version.txt").strip()
        version = f"{project_version} on torch {self.torch.version}".strip()
        return replace(super().configuration, version=version, generation="setup.py")


def create_extension_plan(inputs: PlanInputs) -> ExtensionPlan:
    settings = inputs.settings
    findings = _check_installed_packages(inputs)
    torch = inspect_installed_torch(inputs.python, inputs.root)
    should_use_cuda = _should_use_cuda(inputs.root, settings, torch)
    machine = inputs.survey_machine(create_search_query(["cuda"] if should_use_cuda else [], settings))
    toolkit = None
    if should_use_cuda:
        toolkit = _select_toolkit(machine, torch.cuda_version)
        findings += _check_toolkit(settings, machine, torch.cuda_version, toolkit)

    architecture_syntax = read_architecture_syntax(torch.package_directory / "share/cmake/Caffe2")
    settings = expand_architecture_names(settings, architecture_syntax)
    requested_architectures = settings.architectures or _get_default_architectures(torch)
    architectures: tuple[Architecture, ...] = ()
    architectures_origin = ""
    if toolkit and requested_architectures:
        architectures, architecture_findings = targets.select_explicit_targets(requested_architectures, toolkit)
        findings += architecture_findings
        if architectures:
            architectures_origin = requested_architectures.origin

    compiler = _select_compiler(machine, torch, toolkit)
    findings += _check_compiler_version(compiler, torch, toolkit)
    cuda_host_compiler = None
    if toolkit:
        # `torch.utils.cpp_extension` passes CC to nvcc as the host compiler.
        cuda_host_compiler = replace(compiler, cxx=compiler.cc)
    selection = Selection(
        compiler=compiler,
        toolkit=toolkit,
        cuda_host_compiler=cuda_host_compiler,
        architectures=architectures,
        architectures_origin=architectures_origin,
        libraries={},
        uses_bundled_nccl=False,
        disabled_reasons={},
    )
    plan = ExtensionPlan(
        checkout=_create_checkout(inputs.root, torch, should_use_cuda=should_use_cuda),
        settings=settings,
        machine=machine,
        selection=selection,
        jobs=settings.jobs or _compute_default_job_count(machine, toolkit),
        rejected_candidates=(),
        findings=(*settings.findings, *findings),
        torch=torch,
    )
    checked_plan = run_checks(plan, inputs.environ, get_extension_checks(torch), torch.package_directory)
    return replace(plan, settings=checked_plan.settings, findings=settings.drop_skipped_findings(checked_plan.findings))


def _check_installed_packages(inputs: PlanInputs) -> list[Finding]:
    """Return the findings that need no `import torch`, which is slow. Raise ForgeError if there is an error."""
    python = inputs.python
    torch_distribution = python.distributions.get("torch")
    if torch_distribution is None:
        fix = f"Activate the environment that has it, or run: {format_pip_command(python, 'install', 'torch')}"
        raise ForgeError("torch-not-installed", f"{python.executable} has no torch to build against.", fix=fix)
    requirements = [
        requirement
        for requirement in read_build_requirements(inputs.root)
        if parse_requirement_name(requirement) not in _IGNORED_BUILD_REQUIREMENTS
    ]
    findings = [
        *check_companion_version(inputs.root, torch_distribution.version),
        *check_requirements(python, ["setuptools"], "build", "error"),
        *check_requirements(python, requirements, "build", "warning"),
    ]
    active_findings = inputs.settings.drop_skipped_findings([*inputs.settings.findings, *findings])
    if has_error(active_findings):
        raise ForgeError.from_findings(active_findings)
    return findings


def _should_use_cuda(root: Path, settings: Settings, torch: InstalledTorch) -> bool:
    """Follow USE_CUDA and FORCE_CUDA, or else use CUDA if `torch` has it and the project has .cu files."""
    cuda_switch = settings.dependencies["cuda"].switch
    force_cuda = os.environ.get("FORCE_CUDA")
    if cuda_switch == "off" or force_cuda == "0":
        return False
    if cuda_switch == "on" or force_cuda == "1":
        if not torch.cuda_version:
            cause = f"FORCE_CUDA or USE_CUDA requests CUDA, but torch {torch.version} has none."
            raise ForgeError("conflicting-settings", cause, fix="Install a torch with CUDA, or unset that variable.")
        return True
    return bool(torch.cuda_version) and has_cuda_sources(root)


def _create_checkout(root: Path, torch: InstalledTorch, *, should_use_cuda: bool) -> Checkout:
    """Describe the extension at `root` as a checkout, so that the checks of a source build apply to it."""
    packaging = PackagingMetadata(
        uses_scikit_build=False,
        min_python_version=(),
        build_requirements=("setuptools",),
        run_requirements=(),
        test_requirements=("pytest",),
        entry_points={},
    )
    return Checkout(
        root=root,
        package=find_companion_package(root) or root.name,
        version_text=torch.version,
        packaging=packaging,
        version_constraints=read_version_constraints(root, "torch", parse_version(torch.version), "", ()),
        cmake_identifiers=frozenset(["USE_CUDA"] if should_use_cuda else []),
        nccl_needs_distributed=False,
        bundled_nccl=BundledNccl(is_available=False),
        input_files=(),
    )


def _get_default_architectures(torch: InstalledTorch) -> ArchitectureList | None:
    """Return the architectures that `torch` was compiled for, without those with a suffix such as `9.0a`."""
    architectures = parse_architectures(torch.architecture_flags, "the installed torch")
    if architectures is None:
        return None
    # torch uses a suffixed architecture for only a few kernels, and older versions of its builder reject it.
    return replace(architectures, entries=tuple(entry for entry in architectures.entries if not entry.suffix))


def _compute_default_job_count(machine: Machine, toolkit: Toolkit | None) -> int:
    host = machine.host
    if machine.farm and machine.farm.is_usable:
        return host.get_job_count(machine.farm.cores)
    if toolkit:
        return min(host.default_jobs, max(1, host.memory // _BYTES_PER_CUDA_JOB))
    return host.default_jobs


def _select_toolkit(machine: Machine, torch_cuda_version: str) -> Toolkit | None:
    """Return a complete toolkit with the major version of `torch_cuda_version`, preferring its minor version too."""
    required_version = parse_version(torch_cuda_version)[:2]
    candidates = [
        toolkit
        for toolkit in machine.toolkits
        if _REQUIRED_TOOLKIT_COMPONENTS.issubset(toolkit.components) and toolkit.version[:1] == required_version[:1]
    ]
    return max(candidates, key=lambda toolkit: toolkit.version[:2] == required_version, default=None)


def _check_toolkit(
    settings: Settings, machine: Machine, torch_cuda_version: str, toolkit: Toolkit | None
) -> Iterator[Finding]:
    """Report a `toolkit` that is None or has another minor version than `torch_cuda_version`."""
    torch_description = f"torch was built with CUDA {torch_cuda_version}"
    if toolkit is not None:
        if format_version(toolkit.version[:2]) != torch_cuda_version:
            yield Finding("mixed-cuda-toolkits", "note", f"{torch_description}; {toolkit} has the same major version.")
        return
    cause = f"{torch_description}, and no complete CUDA {torch_cuda_version.partition('.')[0]} toolkit was found."
    evidence = "\n".join(f"{candidate} is not compatible." for candidate in machine.toolkits)
    fix = f"Install CUDA {torch_cuda_version} and set CUDA_HOME to it, or set USE_CUDA=0."
    cuda_setting = settings.dependencies["cuda"]
    is_requested = cuda_setting.switch or cuda_setting.has_explicit_path or os.environ.get("FORCE_CUDA") == "1"
    if is_requested or settings.architectures or machine.gpus.gpus:
        yield Finding("cuda-not-found", "error", cause, evidence, fix)
    else:
        cause += " No GPU is visible either, so the CUDA kernels are omitted."
        yield Finding("cuda-not-found", "warning", cause, evidence, fix)


def _select_compiler(machine: Machine, torch: InstalledTorch, toolkit: Toolkit | None) -> Compiler:
    """Return a compiler that `toolkit` accepts. Prefer one that `torch` accepts, then one of the family of torch's."""
    max_major_versions = toolkit.max_compiler_majors if toolkit else {}
    candidates = [
        compiler
        for compiler in machine.compilers
        if compiler.version[0] <= max_major_versions.get(compiler.family, compiler.version[0])
    ]
    if candidates:
        return max(
            candidates,
            key=lambda compiler: (
                not _check_compiler_version(compiler, torch, toolkit),
                compiler.family == torch.compiler_family,
            ),
        )
    if machine.compilers:
        kind = "host-compiler-too-new"
        family = machine.compilers[0].family
    else:
        kind = "compiler-not-found"
        family = torch.compiler_family
    cause = "No C++ compiler was found"
    if toolkit:
        cause += f" that {toolkit} accepts"
    suggested_compiler = f"{family} {max_major_versions.get(family, '')}".strip()
    raise ForgeError(
        kind,
        f"{cause}.",
        evidence=", ".join(f"{compiler} at {compiler.cxx}" for compiler in machine.compilers),
        fix=f"Install {suggested_compiler}, and check CC and CXX if you set them.",
    )


def _check_compiler_version(compiler: Compiler, torch: InstalledTorch, toolkit: Toolkit | None) -> list[Finding]:
    """Check `compiler` against the table in `torch.utils.cpp_extension`, which can be stricter than `toolkit`."""
    if toolkit is None:
        return []
    cuda_version = format_version(toolkit.version[:2])
    version_range = torch.compiler_version_ranges.get(compiler.family, {}).get(cuda_version)
    if version_range is None:
        return []
    min_version, exclusive_max_version = map(tuple, version_range)
    if min_version <= compiler.version < exclusive_max_version:
        return []
    finding = catalog.create_finding(
        "torch-compiler-bound-too-strict",
        compiler=compiler,
        cuda=cuda_version,
        oldest=format_version(min_version),
        refused=format_version(exclusive_max_version),
        family=compiler.family,
        version=torch.version,
    )
    return [finding]
