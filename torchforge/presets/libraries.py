"""Converts the selected toolkit and libraries to the variables that the checkout's CMake code reads.

Where PyTorch searches for a library, the cache variable for the search's result is set, so that no search runs.
"""

from collections.abc import Mapping

from torchforge.common.libraries import BLAS_LIBRARY_NAMES, CMAKE_SWITCHES
from torchforge.discovery.layout import find_header
from torchforge.discovery.libraries import Library
from torchforge.discovery.toolkits import Toolkit
from torchforge.resolve.plan import Plan
from torchforge.settings.architectures import format_architectures


def get_dependency_variables(plan: Plan) -> dict[str, str]:
    """Return the cache variables that enable and locate the selected dependencies and disable the others."""
    selection = plan.selection
    supported_names = plan.checkout.dependencies
    enabled_names = set(selection.libraries)
    if selection.toolkit:
        enabled_names.add("cuda")
    if selection.uses_bundled_nccl:
        enabled_names.add("nccl")

    variables = {}
    for name, switch in CMAKE_SWITCHES.items():
        if name in supported_names:
            variables[switch] = _format_boolean(name in enabled_names)
    if selection.toolkit:
        variables |= _get_toolkit_variables(plan, selection.toolkit)
    if "nccl" in enabled_names:
        variables["USE_SYSTEM_NCCL"] = _format_boolean(not selection.uses_bundled_nccl)
    for library in selection.libraries.values():
        variables |= _get_library_variables(library)

    if "BLAS" not in variables and any(name in supported_names for name in BLAS_LIBRARY_NAMES):
        variables["BLAS"] = _get_fallback_blas(plan)
    if variables.get("BLAS", "MKL") != "MKL":
        variables["CMAKE_DISABLE_FIND_PACKAGE_MKL"] = "ON"
    if variables.get("BLAS") == "Eigen":
        # Otherwise PyTorch would link any BLAS that it finds.
        variables["CMAKE_DISABLE_FIND_PACKAGE_BLAS"] = "ON"
    return variables


def get_toolkit_layout_variables(plan: Plan, variables: Mapping[str, str]) -> dict[str, str]:
    """Return the additions to `variables` for a toolkit whose layout differs from the one that PyTorch assumes.

    cmake/Cuda.cmake reads those that start with FORGE_.
    """
    toolkit = plan.selection.toolkit
    if toolkit is None or not toolkit.include_dirs:
        return {}
    additions = {}
    if toolkit.has_only_versioned_libraries:
        additions["FORGE_CUDA_LIBRARY_DIR"] = str(toolkit.components["cudart"].parent)
    # CMake finds neither a versioned file name nor a file outside the toolkit.
    if toolkit.cupti and (".so." in toolkit.cupti.name or not toolkit.cupti.is_relative_to(toolkit.root)):
        additions["CUDA_cupti_LIBRARY"] = str(toolkit.cupti)
        cupti_header = find_header(toolkit.include_dirs, "cupti.h")
        if cupti_header and not cupti_header.is_relative_to(toolkit.root):
            additions["CUDAToolkit_CUPTI_INCLUDE_DIR"] = str(cupti_header.parent)
    if not toolkit.has_driver_stub and "cuda_driver" in plan.checkout.cmake_identifiers:
        additions["FORGE_CUDA_DRIVER_HEADER"] = str(toolkit.include_dirs[0] / "cuda.h")

    # PyTorch adds only the directory inside the toolkit to the include path.
    include_dirs = list(toolkit.include_dirs)
    for library in plan.selection.libraries.values():
        if library.spec.is_part_of_toolkit and library.include_dir:
            include_dirs.append(library.include_dir)
    external_directories = [str(path) for path in dict.fromkeys(include_dirs) if not path.is_relative_to(toolkit.root)]
    if external_directories:
        for name in ("CMAKE_CXX_STANDARD_INCLUDE_DIRECTORIES", "CMAKE_CUDA_STANDARD_INCLUDE_DIRECTORIES"):
            additions[name] = ";".join(filter(None, [variables.get(name), *external_directories]))
    return additions


def _format_boolean(value: bool) -> str:
    return "ON" if value else "OFF"


def _get_fallback_blas(plan: Plan) -> str:
    """Return the user's BLAS if it is one that forge does not resolve, and otherwise Eigen."""
    requested = plan.settings.options.get("BLAS")
    if requested and requested.value.lower() not in (*BLAS_LIBRARY_NAMES, "eigen"):
        return requested.value
    return "Eigen"


def _get_toolkit_variables(plan: Plan, toolkit: Toolkit) -> dict[str, str]:
    variables = {
        "CMAKE_CUDA_COMPILER": str(toolkit.nvcc),
        "CUDA_NVCC_EXECUTABLE": str(toolkit.nvcc),
        "CUDA_TOOLKIT_ROOT_DIR": str(toolkit.sdk_root),
        "TORCH_CUDA_ARCH_LIST": format_architectures(plan.selection.architectures),
    }
    if plan.selection.cuda_host_compiler:
        variables["CMAKE_CUDA_HOST_COMPILER"] = str(plan.selection.cuda_host_compiler.cxx)
    for name, file in toolkit.components.items():
        if plan.checkout.links_cuda_component(name):
            variables[f"CUDA_{name}_LIBRARY"] = str(file)
    if "cudart" in toolkit.components:
        variables["CUDA_CUDART"] = str(toolkit.components["cudart"])
        variables["CUDA_CUDART_LIBRARY"] = str(toolkit.components["cudart"])
    return variables


def _get_library_variables(library: Library) -> dict[str, str]:
    spec = library.spec
    variables = {}
    if spec.blas_name:
        variables["BLAS"] = spec.blas_name
    if spec.cmake_include_variable:
        variables[spec.cmake_include_variable] = str(library.include_dir)
    if library.name == "mkl":
        return variables | _get_mkl_variables(library)
    for variable, component in zip(spec.cmake_library_variables, spec.components, strict=True):
        variables[variable] = str(library.files[component])
    return variables


def _get_mkl_variables(mkl: Library) -> dict[str, str]:
    is_static = mkl.main_file.suffix == ".a"
    variables = {"INTEL_MKL_DIR": str(mkl.root)}
    for component, file in mkl.files.items():
        # FindMKL names each variable after its search term, which is the file name in a static build.
        search_term = file.name if is_static else component
        variables[f"MKL_LIBRARIES_{search_term}_LIBRARY"] = str(file)
    if is_static:
        variables["USE_STATIC_MKL"] = "ON"
    return variables
