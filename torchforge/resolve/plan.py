"""The result of resolving: everything that the presets will contain, with the reasons."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torchforge.checkout.tree import Checkout
from torchforge.common.errors import Finding
from torchforge.common.libraries import DEPENDENCY_NAMES
from torchforge.common.versions import format_version
from torchforge.discovery.compilers import Compiler
from torchforge.discovery.libraries import Library
from torchforge.discovery.machine import Machine
from torchforge.discovery.toolkits import Toolkit
from torchforge.resolve.configuration import (
    Configuration,
    FarmConfiguration,
    RemoteCacheConfiguration,
    SelectedComponent,
)
from torchforge.settings.architectures import Architecture, format_architectures
from torchforge.settings.model import Settings
from torchforge.settings.service_addresses import strip_attributes


@dataclass(frozen=True)
class RejectedCandidate:
    dependency: str
    """The name of a dependency, or `compiler`."""
    root: Path
    """The root of a toolkit or library, or the executable of a compiler."""
    origin: str
    reason: str


@dataclass(frozen=True)
class Selection:
    """A set of mutually compatible tools and libraries."""

    compiler: Compiler | None
    toolkit: Toolkit | None
    cuda_host_compiler: Compiler | None
    architectures: tuple[Architecture, ...]
    architectures_origin: str
    libraries: Mapping[str, Library]
    uses_bundled_nccl: bool
    disabled_reasons: Mapping[str, str]
    """For each dependency that the checkout supports and the build does not use, the reason."""


@dataclass(frozen=True)
class Plan:
    """A resolved build. If `findings` contains an error, the plan is partial and must not be built."""

    checkout: Checkout
    settings: Settings
    machine: Machine
    selection: Selection
    jobs: int
    rejected_candidates: tuple[RejectedCandidate, ...]
    findings: tuple[Finding, ...]
    linker_flags: tuple[str, ...] = ()
    """Empty for the compiler's default linker."""
    requirements_override: tuple[str, ...] | None = None
    """For a build of only part of the checkout: the requirements that `forge setup` installs instead of all."""
    submodules_override: tuple[str, ...] | None = None
    """For a build of only part of the checkout: the submodules that `forge setup` fetches instead of all."""

    @property
    def name(self) -> str:
        return self.settings.preset.name

    @property
    def build_dir(self) -> Path:
        return self.checkout.root / "build" / self.settings.preset.cmake_name

    @property
    def build_type(self) -> str:
        setting = self.settings.options.get("CMAKE_BUILD_TYPE")
        if setting and setting.value:
            return setting.value
        return "Release"

    @property
    def local_jobs(self) -> int:
        """The maximum number of concurrent compilers on this machine. With a farm, most jobs wait for a worker."""
        if self.settings.remote_build.farm:
            return min(self.jobs, self.machine.host.default_jobs)
        return self.jobs

    @property
    def configuration(self) -> Configuration:
        python = self.machine.python
        return Configuration(
            preset=self.name,
            root=self.checkout.root,
            package=self.checkout.package,
            version=self.checkout.version_text,
            generation=self.checkout.build_system.name,
            build_dir=self.build_dir,
            build_type=self.build_type,
            jobs=self.jobs,
            jobs_origin=self._get_jobs_origin(),
            linker=self._get_linker_name(),
            python=SelectedComponent(format_version(python.version), python.executable, python.origin),
            compiler=_describe_compiler(self.selection.compiler),
            cuda_host_compiler=_describe_compiler(self.selection.cuda_host_compiler),
            cuda_arch_list=format_architectures(self.selection.architectures) or None,
            cuda_arch_origin=self.selection.architectures_origin or None,
            dependencies=self._describe_dependencies(),
            disabled_reasons=dict(self.selection.disabled_reasons),
            remote_cache=self._describe_remote_cache(),
            farm=self._describe_farm(),
            ninja_program=str(self.machine.tools.ninja.path),
            skipped_checks=tuple(sorted(self.settings.skipped_checks)),
        )

    def _get_jobs_origin(self) -> str:
        if self.settings.jobs:
            return "settings"
        if self.settings.remote_build.farm:
            return "farm"
        return "cores and memory"

    def _get_linker_name(self) -> str:
        if not self.linker_flags:
            return "default"
        # The first flag is -fuse-ld=NAME.
        return self.linker_flags[0].partition("=")[2]

    def _describe_dependencies(self) -> dict[str, SelectedComponent | None]:
        installations: dict[str, Toolkit | Library | None] = {
            **self.selection.libraries,
            "cuda": self.selection.toolkit,
        }
        dependencies = {name: _describe_installation(installations.get(name)) for name in DEPENDENCY_NAMES}
        if self.selection.uses_bundled_nccl:
            dependencies["nccl"] = SelectedComponent(None, self.checkout.root / "third_party/nccl", "bundled")
        return dependencies

    def _describe_remote_cache(self) -> RemoteCacheConfiguration | None:
        remote_build = self.settings.remote_build
        cache = remote_build.remote_cache
        if cache is None:
            return None
        return RemoteCacheConfiguration(strip_attributes(cache.value), remote_build.is_read_only, cache.origin)

    def _describe_farm(self) -> FarmConfiguration | None:
        farm = self.settings.remote_build.farm
        if farm is None:
            return None
        sccache_version = None
        if self.machine.tools.sccache:
            sccache_version = format_version(self.machine.tools.sccache.version)
        return FarmConfiguration(farm.value, sccache_version, farm.origin)


def _describe_installation(installation: Toolkit | Library | None) -> SelectedComponent | None:
    if installation is None:
        return None
    return SelectedComponent(format_version(installation.version) or None, installation.root, installation.origin)


def _describe_compiler(compiler: Compiler | None) -> SelectedComponent | None:
    if compiler is None:
        return None
    return SelectedComponent(str(compiler), compiler.cxx, compiler.origin)
