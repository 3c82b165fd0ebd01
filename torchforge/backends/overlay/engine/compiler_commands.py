"""The compiler command of each unit, with the flags that the wheel was built with."""

from __future__ import annotations

import posixpath
import re
from functools import cached_property
from pathlib import Path

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.analysis.changes import REMOVED
from torchforge.backends.overlay.engine.build_context import NO_VARIANT
from torchforge.backends.overlay.engine.compile_plan import CompilePlan, CompileUnit
from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.backends.overlay.engine.definitions import select_macros
from torchforge.backends.overlay.engine.link.shared_variables import get_code_model_flags
from torchforge.runtime.files import write_if_changed
from torchforge.runtime.launcher.invocation import FAST_DEVICE_CODE_FLAG

_CUDA_ARCHITECTURE = re.compile(r"([0-9]+)\.([0-9][af]?)(\+PTX)?")


def get_slice_path(config: OverlayConfig, path: str) -> Path:
    return config.work_directory / "parts" / path


def get_base_copy_path(config: OverlayConfig, path: str) -> Path:
    """Return where the base commit's version of `path` is written for a base-version unit."""
    return config.work_directory / "base" / path


def get_openmp_header_path(config: OverlayConfig) -> Path:
    """Return where `support/omp.h` is written for Clang."""
    return config.work_directory / "openmp/omp.h"


def is_clang_candidate(config: OverlayConfig, unit: CompileUnit) -> bool:
    """Return whether the preset has a Clang beside its GCC, and `unit` is C++."""
    return bool(config.get_value("FORGE_CLANG")) and not unit.path.endswith((".c", ".cu"))


class CommandFactory:
    def __init__(self, plan: CompilePlan) -> None:
        self._plan = plan
        self._config = plan.config
        self._baseline = plan.context.baseline

    def get_source_path(self, unit: CompileUnit) -> Path:
        if unit.is_base_version:
            return get_base_copy_path(self._config, unit.path)
        if unit.bundle_primary:
            return get_slice_path(self._config, f"{unit.bundle_primary}.bundle.cpp")
        if unit.path in self._plan.slices or self._plan.source_reasons.get(unit.path) == REMOVED:
            return get_slice_path(self._config, unit.path)
        return self._plan.context.tree.get_location(unit.path)

    def create_command(self, unit: CompileUnit, *, allow_clang: bool = True) -> list[str]:
        """Return the command without a launcher or an output. Its last argument is the source.

        With `allow_clang` false, the command does not use FORGE_CLANG.
        """
        compiler, *flags = self._create_common_arguments(unit, uses_base_macros=unit.is_base_version)
        if allow_clang and is_clang_candidate(self._config, unit):
            compiler = self._config.get_value("FORGE_CLANG")
            # `incremental` replaces single sections. All units have the flags, so that they share precompiled headers.
            flags = ["-ffunction-sections", "-fdata-sections", *self._convert_flags_for_clang(flags)]
        elif self._config.get_value("FORGE_COMPILER_FAMILY") == "clang" and not unit.path.endswith((".c", ".cu")):
            flags = self._convert_flags_for_clang(flags)
        return [compiler, *flags, *self._prepare_dtype_flags(unit), "-c", str(self.get_source_path(unit))]

    def create_preprocessor_commands(self, path: str, in_base: bool) -> list[list[str]]:
        """Return the compiler and flags for each library of `path` and each variant that can run.

        They never use FORGE_CLANG, because the code that a skipped source keeps is what GCC compiled into the wheel.
        """
        plan = self._plan
        libraries = plan.analysis.library_selector.find_all_for_existing_source(path)
        libraries = [library for library in libraries if not plan.analysis.is_toolkit_missing(path, library)]
        variants = plan.context.runnable_variants if torch_layout.KERNEL_SOURCE.match(path) else (NO_VARIANT,)
        units = [CompileUnit(path, library, variant) for library in libraries for variant in variants]
        return [self._create_common_arguments(unit, uses_base_macros=in_base) for unit in units]

    def _convert_flags_for_clang(self, flags: list[str]) -> list[str]:
        openmp_directory = get_openmp_header_path(self._config).parent
        return [*self._config.get_list("FORGE_CLANG_FLAGS"), "-isystem", str(openmp_directory), *flags]

    def _create_common_arguments(self, unit: CompileUnit, *, uses_base_macros: bool) -> list[str]:
        config = self._config
        target_name = self._plan.context.membership.get_target(unit.path, unit.library)
        target = self._baseline.cmake_model["targets"][target_name]
        if unit.path.endswith(".c"):
            compiler = [config.get_value("CMAKE_C_COMPILER")]
            target_options = target["c_options"]
        else:
            compiler = [config.get_value("CMAKE_CXX_COMPILER")]
            target_options = target["cxx_options"]
        flags = [option for option in target_options if option.startswith("-std=")]
        flags += self._get_macro_flags(unit, target_name, uses_base_macros)
        flags += self._get_include_flags(unit)
        if unit.path.endswith(".cu"):
            compiler = [config.get_value("FORGE_NVCC"), f"-ccbin={config.get_value('CMAKE_CUDA_HOST_COMPILER')}"]
            flags += self._get_cuda_flags(unit)
        else:
            flags += self._get_cpu_flags(unit, target_options)
        if unit.is_base_version:
            # The copy is in another directory than the unedited headers that it includes with quotes.
            flags.append(f"-I{config.root / posixpath.dirname(unit.path)}")
        return [*compiler, *flags]

    def _get_macro_flags(self, unit: CompileUnit, target_name: str, uses_base_macros: bool) -> list[str]:
        macros = self._wheel_macros | select_macros(self._baseline.cmake_model["definitions"], target_name, unit.path)
        if not uses_base_macros:
            macros |= select_macros(self._plan.analysis.scope.changes.macros, target_name, unit.path)
        return [f"-D{definition}" for _, definition in sorted(macros.items()) if definition]

    def _get_include_flags(self, unit: CompileUnit) -> list[str]:
        header_search = self._plan.analysis.header_search
        flags = []
        if unit.is_base_version:
            flags += [f"-I{get_base_copy_path(self._config, path)}" for path in header_search.first_party_includes]
        return flags + header_search.include_flags

    def _get_cuda_flags(self, unit: CompileUnit) -> list[str]:
        flags = [*self._baseline.cmake_model["cuda_options"], *self._get_gencode_flags(unit.path)]
        flags += [f"-Xcompiler={flag}" for flag in self._get_host_flags(unit)]
        if unit.path in self._config.get_list("FORGE_DEVICE_DEBUG"):
            flags.append("-G")
        elif self._allows_fast_device_code(unit):
            flags.append(FAST_DEVICE_CODE_FLAG)
        else:
            flags.append("-lineinfo")
        flags += [flag for flag in self._user_flags if flag.startswith(("-D", "-U"))]
        return flags + self._config.get_arguments("CMAKE_CUDA_FLAGS")

    def _allows_fast_device_code(self, unit: CompileUnit) -> bool:
        config = self._config
        needs_line_information = unit.path in config.get_list("FORGE_DEBUG_INFO")
        return config.get_value("FORGE_DEV") == "ON" and not (needs_line_information or config.is_optimized(unit.path))

    def _get_cpu_flags(self, unit: CompileUnit, target_options: list[str]) -> list[str]:
        flags = [*self._get_host_flags(unit), "-fopenmp"]
        flags += [option for option in target_options if not option.startswith("-std=")]
        if unit.variant:
            flags += [f"-DCPU_CAPABILITY={unit.variant}", f"-DCPU_CAPABILITY_{unit.variant}"]
            flags += torch_layout.VARIANT_FLAGS[unit.variant]
        if not unit.is_base_version:
            flags += self._config.get_list("FORGE_SANITIZER_FLAGS")
        if unit.path.endswith(".c"):
            return flags + [flag for flag in self._user_flags if flag.startswith(("-D", "-U", "-I"))]
        return flags + self._user_flags

    def _get_host_flags(self, unit: CompileUnit) -> list[str]:
        """Return the flags that the host compiler gets both directly and through nvcc."""
        flags = ["-fPIC", "-Wno-psabi", *self._code_model_flags]
        if not unit.path.endswith(".c"):
            flags += self._wheel_codegen_flags
        return flags + self._get_optimization_flags(unit)

    def _get_optimization_flags(self, unit: CompileUnit) -> list[str]:
        config = self._config
        if unit.is_base_version or unit.path.endswith(torch_layout.UNOPTIMIZED_SOURCES):
            return ["-O0", "-w"]
        if not config.is_optimized(unit.path):
            flags = ["-O0"]
        elif unit.variant:
            flags = ["-O3"]
        else:
            flags = ["-O2"]
        is_debug_build = config.get_value("CMAKE_BUILD_TYPE") in ("Debug", "RelWithDebInfo")
        if is_debug_build or unit.path in config.get_list("FORGE_DEBUG_INFO"):
            flags.append("-g")
        else:
            flags.append("-g1")
        if unit.path in self._plan.context.tree.generated_files:
            flags.append("-Wno-return-type")
        return flags

    def _get_gencode_flags(self, path: str) -> list[str]:
        extra_architectures = self._baseline.cmake_model["extra_architectures"].get(posixpath.basename(path), ())
        flags = []
        for major, minor, ptx_suffix in _CUDA_ARCHITECTURE.findall(self._config.get_value("TORCH_CUDA_ARCH_LIST")):
            architecture = f"{major}{minor}"
            flags.append(f"-gencode=arch=compute_{architecture},code=sm_{architecture}")
            # Some kernels use instructions that only the architecture-specific target, such as sm_90a, has.
            if f"{architecture}a" in extra_architectures:
                flags.append(f"-gencode=arch=compute_{architecture}a,code=sm_{architecture}a")
            if ptx_suffix:
                flags.append(f"-gencode=arch=compute_{architecture},code=compute_{architecture}")
        return flags

    def _prepare_dtype_flags(self, unit: CompileUnit) -> list[str]:
        """Write the header that restricts `unit` to the dtypes of `--dtypes`, and return the flags that include it."""
        dtypes = self._get_selected_dtypes(unit.path)
        if not dtypes:
            return []
        header = self._config.work_directory / "narrow" / f"{'-'.join(dtypes)}.h"
        macros = "".join(f"#define {dtype}_FORGE_KEPT ~,~\n#define k{dtype}_FORGE_KEPT ~,~\n" for dtype in dtypes)
        write_if_changed(header, macros + (self._config.root / ".forge/cmake/narrow.h").read_text(encoding="utf-8"))
        return ["-include", str(header)]

    def _get_selected_dtypes(self, path: str) -> list[str]:
        for entry in self._config.get_list("FORGE_NARROW"):
            entry_path, _, dtypes = entry.rpartition("=")
            if entry_path == path:
                return dtypes.split(",")
        return []

    @cached_property
    def _wheel_macros(self) -> dict[str, str]:
        """The definitions that the wheel records, each as `NAME` or `NAME=VALUE`, by name."""
        baseline = self._baseline
        definitions = [flag.removeprefix("-D") for flag in baseline.compiler_flags if flag.startswith("-D")]
        definitions += [f"HAVE_{variant}_CPU_DEFINITION" for variant in baseline.variants if variant != "DEFAULT"]
        return {definition.partition("=")[0]: definition for definition in definitions}

    @cached_property
    def _wheel_codegen_flags(self) -> list[str]:
        flags = [flag for flag in self._baseline.compiler_flags if flag.startswith("-f")]
        if self._config.get_value("FORGE_COMPILER_FAMILY") == "clang":
            return [flag for flag in flags if "abi-version" not in flag]
        return flags

    @cached_property
    def _code_model_flags(self) -> list[str]:
        return get_code_model_flags(self._config)

    @cached_property
    def _user_flags(self) -> list[str]:
        return self._config.get_arguments("CMAKE_CXX_FLAGS")
