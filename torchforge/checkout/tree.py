"""Reads what the build of a checkout requires. Features are detected from its files, not from its version number."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from torchforge.checkout.architectures import ArchitectureSyntax, read_architecture_syntax
from torchforge.checkout.build_system import BuildSystem
from torchforge.checkout.location import get_package_name
from torchforge.checkout.magma import MagmaUsage, read_magma_usage
from torchforge.checkout.packaging import PackagingMetadata, read_packaging
from torchforge.checkout.path_validation import check_path_characters
from torchforge.checkout.scikit_build import ScikitBuildSystem
from torchforge.checkout.setup_py import SetupPyBuildSystem
from torchforge.checkout.version_constraints import VersionConstraints, read_version_constraints
from torchforge.common.errors import ForgeError
from torchforge.common.files import glob_sorted, read_text_if_readable
from torchforge.common.libraries import CMAKE_IDENTIFIERS
from torchforge.common.versions import Version, parse_version

BUILD_FILES = (
    "CMakeLists.txt",
    "cmake/*.cmake",
    "cmake/public/*.cmake",
    "cmake/External/*.cmake",
    "cmake/Modules/*.cmake",
    "aten/CMakeLists.txt",
    "aten/src/ATen/CMakeLists.txt",
    "c10/CMakeLists.txt",
    "caffe2/CMakeLists.txt",
    "{package}/CMakeLists.txt",
)
# For each separately packaged header of the CUDA toolkit, the source file that may include it.
CUDA_HEADER_INCLUDERS = {
    "cub/cub.cuh": "aten/src/ATen/cuda/cub.cuh",
    "cuda_profiler_api.h": "torch/csrc/cuda/shared/cudart.cpp",
    "nvml.h": "c10/cuda/driver_api.h",
}


@dataclass(frozen=True)
class BundledNccl:
    is_available: bool
    """Whether NCCL's source is in the tree, is a submodule, or can be cloned at a pinned revision."""
    pinned_tag: str = ""
    """The tag to clone, in releases where `setup.py` clones NCCL and CMake does not."""


@dataclass(frozen=True)
class Checkout:
    root: Path
    package: str
    version_text: str
    packaging: PackagingMetadata
    version_constraints: VersionConstraints
    cmake_identifiers: frozenset[str]
    """Every identifier that occurs in the `BUILD_FILES`."""
    nccl_needs_distributed: bool
    """Whether `USE_NCCL` depends on `USE_DISTRIBUTED`."""
    bundled_nccl: BundledNccl
    input_files: tuple[Path, ...]
    """The files whose modification invalidates a plan for this checkout."""
    disabled_by_default: frozenset[str] = frozenset()
    """The dependencies whose CMake option defaults to OFF."""
    cuda_headers: tuple[str, ...] = ()
    """The separately packaged headers of the CUDA toolkit that the build includes."""
    architecture_syntax: ArchitectureSyntax = field(default_factory=ArchitectureSyntax)
    magma_usage: MagmaUsage = field(default_factory=MagmaUsage)

    @property
    def version(self) -> Version:
        return parse_version(self.version_text)

    @property
    def build_system(self) -> BuildSystem:
        if self.packaging.uses_scikit_build:
            return ScikitBuildSystem(self.root)
        identifiers = self.cmake_identifiers
        return SetupPyBuildSystem(
            root=self.root,
            package=self.package,
            version_text=self.version_text,
            packaging=self.packaging,
            uses_legacy_python_variables="NUMPY_INCLUDE_DIR" in identifiers or "Python_EXECUTABLE" not in identifiers,
        )

    @property
    def dependencies(self) -> tuple[str, ...]:
        """The names of the libraries that both forge and this tree support."""
        return tuple(name for name, switch in CMAKE_IDENTIFIERS.items() if switch in self.cmake_identifiers)

    def links_cuda_component(self, name: str) -> bool:
        """Return whether the build links the CUDA toolkit library `name`, such as `cublas`."""
        return name == "cudart" or name in self.cmake_identifiers or f"CUDA_{name}_LIBRARY" in self.cmake_identifiers


def read_checkout(root: Path) -> Checkout:
    """Read the checkout at `root`. Raise ForgeError if it is not one, or if its path or metadata is unusable."""
    package = get_package_name(root)
    path_error = check_path_characters(root, "The checkout's", "Move the checkout to a path without that character.")
    if path_error:
        raise ForgeError.from_findings([path_error])
    build_files = list_build_files(root, package)
    cmake_code = read_cmake_code(build_files)
    version_text = read_text_if_readable(root / "version.txt").strip()
    version = parse_version(version_text)
    if not version:
        raise ForgeError(
            "not-a-checkout", f"{root / 'version.txt'} contains no version.", fix="Run `git checkout -- version.txt`."
        )
    packaging = read_packaging(root)
    constraints = read_version_constraints(root, package, version, cmake_code, packaging.min_python_version)
    magma_usage = read_magma_usage(root)
    if magma_usage.max_version:
        constraints = replace(constraints, max_versions=constraints.max_versions | {"magma": magma_usage.max_version})
    return Checkout(
        root=root,
        package=package,
        version_text=version_text,
        packaging=packaging,
        version_constraints=constraints,
        cmake_identifiers=frozenset(re.findall(r"\w+", cmake_code)),
        nccl_needs_distributed=bool(
            re.search(r"cmake_dependent_option\(\s*USE_NCCL\s[^)]*USE_DISTRIBUTED", cmake_code)
        ),
        bundled_nccl=_detect_bundled_nccl(root),
        input_files=(*build_files, root / "version.txt", root / "pyproject.toml", root / "setup.py"),
        disabled_by_default=_find_disabled_dependencies(cmake_code),
        architecture_syntax=read_architecture_syntax(root / "cmake"),
        magma_usage=magma_usage,
    )


def list_build_files(root: Path, package: str) -> list[Path]:
    """Return the existing files under `root` that match `BUILD_FILES`."""
    return [file for pattern in BUILD_FILES for file in glob_sorted(root, pattern.format(package=package))]


def read_cmake_code(files: Iterable[Path]) -> str:
    """Return the concatenated text of `files` without comment lines."""
    return re.sub(r"^[ \t]*#.*", "", "\n".join(map(read_text_if_readable, files)), flags=re.M)


def find_required_cuda_headers(root: Path) -> tuple[str, ...]:
    """Return the headers of `CUDA_HEADER_INCLUDERS` that a full source build of the tree at `root` includes."""
    return tuple(
        header
        for header, includer in CUDA_HEADER_INCLUDERS.items()
        if f"<{header}>" in read_text_if_readable(root / includer)
    )


def _find_disabled_dependencies(cmake_code: str) -> frozenset[str]:
    return frozenset(
        name
        for name, switch in CMAKE_IDENTIFIERS.items()
        if re.search(rf'option\(\s*{switch}\s+"[^"]*"\s+OFF', cmake_code)
    )


def _detect_bundled_nccl(root: Path) -> BundledNccl:
    has_source = any(os.path.exists(root / "third_party/nccl" / name) for name in ("Makefile", "nccl/Makefile"))
    is_submodule = "third_party/nccl" in read_text_if_readable(root / ".gitmodules")
    is_cloned_by_cmake = "nccl" in read_text_if_readable(root / "cmake/PreBuildSteps.cmake")
    if has_source or is_submodule or is_cloned_by_cmake:
        return BundledNccl(is_available=True)
    pin_directory = root / ".ci/docker/ci_commit_pins"
    pin = read_text_if_readable(pin_directory / "nccl.txt") or read_text_if_readable(pin_directory / "nccl-cu12.txt")
    tag = pin.strip()
    return BundledNccl(is_available=bool(tag), pinned_tag=tag)
