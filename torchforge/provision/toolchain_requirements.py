"""Determines the toolchain parts that a plan lacks, and the conda-forge specs that the checkout can use for them.

A part is a tool or a library that `forge setup` installs as a unit, such as `cuda`, `cudnn`, `compiler` or `mold`.
`cuda` is the whole toolkit, and `nvcc` is the subset of it that an overlay on a wheel needs.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from torchforge.common.libraries import BLAS_LIBRARY_NAMES, CUDA_LIBRARY_NAMES, LIBRARY_SPECS
from torchforge.common.versions import Version, exceeds_series, format_version, parse_version
from torchforge.discovery.cuda_releases import get_nearest_cuda_release, load_cuda_releases
from torchforge.discovery.toolchains import CONDA_SUBDIRS, find_cuda_program
from torchforge.provision.cuda_selection import MIN_PACKAGED_CUDA_VERSION, get_requested_architectures
from torchforge.resolve.constraints import check_compiler
from torchforge.resolve.dev_compiler import get_clang_package_specs, should_install_clang
from torchforge.resolve.linking import is_linker_predetermined
from torchforge.resolve.plan import Plan
from torchforge.resolve.selection import get_unused_reason

_TOOLKIT_PACKAGES = ("cuda-nvcc", "cuda-cudart-dev")
_TOOLKIT_LIBRARY_PACKAGES = ("cuda-libraries-dev", "cuda-nvtx", "cuda-nvml-dev")
CUDA_TOOLS = ("cuobjdump", "nvdisasm")
# A part that is neither here nor in LIBRARY_SPECS has a package of the same name.
_PACKAGE_BY_PART = {
    "cuobjdump": "cuda-cuobjdump",
    "cupti": "cuda-cupti-dev",
    "nvdisasm": "cuda-nvdisasm",
}
_CUDA_PARTS = frozenset({"cuda", "nvcc", *CUDA_LIBRARY_NAMES, *_PACKAGE_BY_PART})


@dataclass(frozen=True)
class ToolchainRequirements:
    subdir: str
    """The conda platform, such as `linux-64`."""
    cuda_version: Version
    """Empty for a build without CUDA."""
    parts: tuple[str, ...]

    @property
    def name(self) -> str:
        if not self.cuda_version:
            return "cpu"
        return f"cu{self.cuda_version[0]}{self.cuda_version[1]}"


def get_toolchain_requirements(plan: Plan, cuda_version: Version) -> ToolchainRequirements:
    """Return the parts that `plan` lacks, except those that the user specified or disabled."""
    parts = []
    if cuda_version:
        parts += _list_missing_cuda_parts(plan, cuda_version)
    blas = _find_missing_blas(plan, cuda_version)
    if blas:
        parts.append(blas)
    needs_host_compiler = "cuda" in parts or ("nvcc" in parts and not _has_host_compiler(plan, cuda_version))
    if not plan.settings.compilers and (needs_host_compiler or plan.selection.compiler is None):
        parts.append("compiler")
    if should_install_clang(plan):
        parts.append("clang")
    if plan.machine.tools.ccache is None:
        parts.append("ccache")
    if not plan.linker_flags and not is_linker_predetermined(plan):
        parts.append("mold")
    return ToolchainRequirements(CONDA_SUBDIRS[plan.machine.host.processor], cuda_version, tuple(sorted(parts)))


def is_optional_part(plan: Plan, part: str) -> bool:
    """Return whether the build can proceed without `part`."""
    return part in CUDA_TOOLS or (part in CUDA_LIBRARY_NAMES and not plan.settings.dependencies[part].switch)


def get_base_specs(requirements: ToolchainRequirements, parts: Iterable[str]) -> list[str]:
    """Return the spec that pins the CUDA version, if one of `parts` depends on it."""
    if requirements.cuda_version and _CUDA_PARTS.intersection(parts):
        return [f"cuda-version {format_version(requirements.cuda_version)}.*"]
    return []


def get_package_alternatives(plan: Plan, requirements: ToolchainRequirements, part: str) -> list[list[str]]:
    """Return lists of specs in descending preference, each of which provides `part`."""
    if part == "cuda":
        return [_list_toolkit_packages(plan)]
    if part == "nvcc":
        return [list(_TOOLKIT_PACKAGES)]
    if part == "clang":
        return [get_clang_package_specs(plan)]
    if part == "compiler":
        return [[_get_gcc_spec(plan, requirements)]]
    min_version = plan.checkout.version_constraints.min_versions.get(part, ())
    upper_bounds = [_get_next_series(plan.checkout.version_constraints.max_versions.get(part, ()))]
    if part not in LIBRARY_SPECS:
        return [[_format_spec(_PACKAGE_BY_PART.get(part, part), min_version, upper_bounds)]]
    upper_bounds += _list_versions_without_gpu_support(plan, part)
    return [
        [_format_spec(package, min_version, upper_bounds) for package in packages]
        for packages in LIBRARY_SPECS[part].conda_alternatives
    ]


def _list_missing_cuda_parts(plan: Plan, cuda_version: Version) -> list[str]:
    parts = [
        name
        for name in CUDA_LIBRARY_NAMES
        if _is_dependency_missing(plan, name, cuda_version) and _is_library_installable(plan, name)
    ]
    toolkit = plan.selection.toolkit
    is_toolkit_missing = toolkit is None and _is_dependency_missing(plan, "cuda", cuda_version)
    if is_toolkit_missing and plan.requirements_override is not None:
        parts.append("nvcc")
    elif is_toolkit_missing:
        parts.append("cuda")
        if "USE_KINETO" in plan.checkout.cmake_identifiers and plan.settings.is_enabled("USE_KINETO", default=True):
            parts.append("cupti")
    if cuda_version >= MIN_PACKAGED_CUDA_VERSION:
        toolkit_root = toolkit.root if toolkit else None
        for tool in CUDA_TOOLS:
            if is_toolkit_missing or not find_cuda_program(tool, toolkit_root, os.environ):
                parts.append(tool)
    return parts


def _has_host_compiler(plan: Plan, cuda_version: Version) -> bool:
    """Return whether the machine has a GCC that both the checkout and nvcc of `cuda_version` accept."""
    max_version = parse_version(get_nearest_cuda_release(cuda_version).max_gcc)
    return any(
        compiler.family == "gcc"
        and not exceeds_series(compiler.version, max_version)
        and not any(check_compiler(compiler, plan.checkout))
        for compiler in plan.machine.compilers
    )


def _find_missing_blas(plan: Plan, cuda_version: Version) -> str | None:
    """Return the BLAS to install, or None if the plan has one or excludes all of them."""
    if any(name in plan.selection.libraries for name in BLAS_LIBRARY_NAMES):
        return None
    for name in BLAS_LIBRARY_NAMES:
        is_available = name != "mkl" or plan.machine.host.processor == "x86_64"
        if is_available and _is_dependency_missing(plan, name, cuda_version):
            return name
    return None


def _is_dependency_missing(plan: Plan, name: str, cuda_version: Version) -> bool:
    """Return whether the build would use the dependency `name`, lacks it, and may get it from any location."""
    setting = plan.settings.dependencies[name]
    if setting.has_explicit_path or setting.excludes_installation:
        return False
    if name not in plan.checkout.dependencies or name in plan.selection.libraries:
        return False
    toolkit = plan.selection.toolkit or get_nearest_cuda_release(cuda_version)
    return not get_unused_reason(name, plan.checkout, plan.settings, toolkit.cusolver_version)


def _is_library_installable(plan: Plan, name: str) -> bool:
    """Return whether the library `name` has its own package, in a version that supports the requested GPUs."""
    if LIBRARY_SPECS[name].is_part_of_toolkit:
        return False
    # The empty version means that no version supports them.
    return () not in _list_versions_without_gpu_support(plan, name)


def _list_versions_without_gpu_support(plan: Plan, name: str) -> list[Version]:
    """Return each version from which the library `name` does not support one of the requested architectures."""
    capabilities = [architecture.capability for architecture in get_requested_architectures(plan)]
    return [
        requirement.library_version
        for requirement in LIBRARY_SPECS[name].capability_requirements
        if any(capability < requirement.min_capability for capability in capabilities)
    ]


def _list_toolkit_packages(plan: Plan) -> list[str]:
    packages = list(_TOOLKIT_PACKAGES)
    if not plan.checkout.links_cuda_component("cublas"):
        return packages
    packages += _TOOLKIT_LIBRARY_PACKAGES
    # NVTX became a submodule in PyTorch 2.5.
    uses_bundled_nvtx = "nvtx3_dir" in plan.checkout.cmake_identifiers and not plan.settings.is_enabled(
        "USE_SYSTEM_NVTX"
    )
    if not uses_bundled_nvtx:
        packages.append("cuda-nvtx-dev")
    return packages


def _get_gcc_spec(plan: Plan, requirements: ToolchainRequirements) -> str:
    upper_bounds = []
    release = load_cuda_releases().get(requirements.cuda_version)
    if release:
        upper_bounds.append(_get_next_series(parse_version(release.max_gcc)))
    return _format_spec(
        f"gxx_{requirements.subdir}", plan.checkout.version_constraints.min_versions.get("gcc", ()), upper_bounds
    )


def _get_next_series(series: Version) -> Version:
    """Return (2, 10) for (2, 9), and () for ()."""
    if not series:
        return ()
    return (*series[:-1], series[-1] + 1)


def _format_spec(package: str, min_version: Version, upper_bounds: Iterable[Version]) -> str:
    """Return the conda spec for `package` from `min_version` to below `upper_bounds`. An empty version is no bound."""
    bounds = []
    if min_version:
        bounds.append(f">={format_version(min_version)}")
    upper_bound = min(filter(None, upper_bounds), default=None)
    if upper_bound:
        bounds.append(f"<{format_version(upper_bound)}")
    return f"{package} {','.join(bounds)}".strip()
