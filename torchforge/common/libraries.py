"""The catalog of libraries that PyTorch can use.

One `LibrarySpec` gives a library its flag, its `forge.toml` key, its environment variables, its search, its CMake
variables and its conda-forge packages.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

# A no-op build imports this module.
if TYPE_CHECKING:
    from torchforge.common.errors import Severity
    from torchforge.common.versions import Version


class CapabilityRequirement(NamedTuple):
    """From `library_version` on, a library requires a GPU of `min_capability` or higher."""

    library_version: Version
    """Empty if the requirement applies to every version."""
    min_capability: Version


class LibrarySpec(NamedTuple):
    """Everything that forge knows about one library: a CUDA library, or a BLAS if `blas_name` is set."""

    name: str
    """The name of its flag, of its `forge.toml` key and of its entry in `--json` output."""
    title: str
    """The name in messages and tables."""

    # The files of an installation.
    header: str
    components: tuple[str, ...]
    """The required library files, without the `lib` prefix and the suffix. The first is the main library."""
    version_headers: tuple[str, ...]
    version_macros: tuple[str, ...] = ()
    """Major first. If empty, the version is parsed from a `*_VERSION` string in the first version header."""
    optional_components: tuple[str, ...] = ()
    subdirectories: tuple[str, ...] = ()
    """Where distributions install it below an include or library directory."""
    device_code_pattern: str = ""
    """A glob for the file that contains the device code, if the main library only loads that file."""
    capability_requirements: tuple[CapabilityRequirement, ...] = ()
    is_part_of_toolkit: bool = False
    """If true, only the selected toolkit is searched, and the device code, which may be years older, is ignored."""

    # The variables that specify an installation, each list in descending priority.
    root_variables: tuple[str, ...] = ()
    include_variables: tuple[str, ...] = ()
    library_variables: tuple[str, ...] = ()
    """Each holds a library directory or a library file."""
    module_variables: tuple[str, ...] = ()
    """Environment modules (EasyBuild, TACC) export their prefix in these. They only add search locations."""

    # PyTorch's CMake.
    cmake_switch: str = ""
    """The option that enables a CUDA library."""
    blas_name: str = ""
    """The value of the `BLAS` variable that selects a BLAS."""
    static_switch: str = ""
    """The option that links it statically."""
    cmake_include_variable: str = ""
    """The cache variable in which PyTorch's search stores the include directory."""
    cmake_library_variables: tuple[str, ...] = ()
    """The cache variable in which PyTorch's search stores each of `components`."""

    # The finding for a CUDA library that is not installed.
    missing_severity: Severity = "note"
    missing_consequence: str = ""

    conda_alternatives: tuple[tuple[str, ...], ...] = ()
    """Sets of conda-forge packages, each of which provides the library, with the current packaging first."""


_SPECS = (
    LibrarySpec(
        name="cudnn",
        title="cuDNN",
        header="cudnn.h",
        components=("cudnn",),
        version_headers=("cudnn_version.h", "cudnn.h"),
        version_macros=("CUDNN_MAJOR", "CUDNN_MINOR", "CUDNN_PATCHLEVEL"),
        device_code_pattern="libcudnn_ops*.so*",
        capability_requirements=(CapabilityRequirement(library_version=(9, 11), min_capability=(7, 5)),),
        root_variables=("CUDNN_ROOT", "CUDNN_ROOT_DIR", "CUDNN_HOME", "CUDNN_PATH"),
        include_variables=("CUDNN_INCLUDE_DIR", "CUDNN_INCLUDE_PATH"),
        library_variables=("CUDNN_LIB_DIR", "CUDNN_LIBRARY", "CUDNN_LIBRARY_PATH"),
        module_variables=("EBROOTCUDNN", "TACC_CUDNN_DIR"),
        cmake_switch="USE_CUDNN",
        static_switch="USE_STATIC_CUDNN",
        cmake_include_variable="CUDNN_INCLUDE_PATH",
        cmake_library_variables=("CUDNN_LIBRARY_PATH",),
        missing_severity="warning",
        missing_consequence="convolutions on the GPU will be slow",
        conda_alternatives=(("cudnn",),),
    ),
    LibrarySpec(
        name="nccl",
        title="NCCL",
        header="nccl.h",
        components=("nccl",),
        version_headers=("nccl.h",),
        version_macros=("NCCL_MAJOR", "NCCL_MINOR", "NCCL_PATCH"),
        root_variables=("NCCL_ROOT", "NCCL_ROOT_DIR", "NCCL_HOME"),
        include_variables=("NCCL_INCLUDE_DIR", "NCCL_INCLUDE_DIRS"),
        library_variables=("NCCL_LIB_DIR", "NCCL_LIBRARIES"),
        module_variables=("EBROOTNCCL", "TACC_NCCL_DIR"),
        cmake_switch="USE_NCCL",
        static_switch="USE_STATIC_NCCL",
        cmake_include_variable="NCCL_INCLUDE_DIRS",
        cmake_library_variables=("NCCL_LIBRARIES",),
        missing_severity="warning",
        missing_consequence="there will be no NCCL backend for torch.distributed",
        conda_alternatives=(("nccl",),),
    ),
    LibrarySpec(
        name="magma",
        title="MAGMA",
        header="magma.h",
        components=("magma",),
        version_headers=("magma_types.h",),
        version_macros=("MAGMA_VERSION_MAJOR", "MAGMA_VERSION_MINOR", "MAGMA_VERSION_MICRO"),
        subdirectories=("magma",),
        root_variables=("MAGMA_HOME", "MAGMA_ROOT"),
        include_variables=("MAGMA_INCLUDE_DIR",),
        library_variables=("MAGMA_LIBRARIES",),
        module_variables=("EBROOTMAGMA",),
        cmake_switch="USE_MAGMA",
        cmake_include_variable="MAGMA_INCLUDE_DIR",
        cmake_library_variables=("MAGMA_LIBRARIES",),
        missing_severity="warning",
        missing_consequence="some linear algebra on the GPU will be missing",
        conda_alternatives=(("libmagma-devel",), ("magma",)),
    ),
    LibrarySpec(
        name="cusparselt",
        title="cuSPARSELt",
        header="cusparseLt.h",
        components=("cusparseLt",),
        version_headers=("cusparseLt.h",),
        version_macros=("CUSPARSELT_VER_MAJOR", "CUSPARSELT_VER_MINOR", "CUSPARSELT_VER_PATCH"),
        root_variables=("CUSPARSELT_ROOT", "CUSPARSELT_ROOT_DIR"),
        include_variables=("CUSPARSELT_INCLUDE_DIR", "CUSPARSELT_INCLUDE_PATH"),
        library_variables=("CUSPARSELT_LIBRARY", "CUSPARSELT_LIBRARY_PATH"),
        module_variables=("EBROOTCUSPARSELT",),
        cmake_switch="USE_CUSPARSELT",
        cmake_include_variable="CUSPARSELT_INCLUDE_PATH",
        cmake_library_variables=("CUSPARSELT_LIBRARY_PATH",),
        missing_consequence="semi-structured sparse tensors will lack their fastest kernels",
        conda_alternatives=(("cusparselt-dev",), ("cusparselt <0.7.1",)),
    ),
    LibrarySpec(
        name="cudss",
        title="cuDSS",
        header="cudss.h",
        components=("cudss",),
        version_headers=("cudss.h",),
        version_macros=("CUDSS_VERSION_MAJOR", "CUDSS_VERSION_MINOR", "CUDSS_VERSION_PATCH"),
        root_variables=("CUDSS_ROOT", "CUDSS_ROOT_DIR"),
        include_variables=("CUDSS_INCLUDE_DIR", "CUDSS_INCLUDE_PATH"),
        library_variables=("CUDSS_LIBRARY", "CUDSS_LIBRARY_PATH"),
        module_variables=("EBROOTCUDSS",),
        cmake_switch="USE_CUDSS",
        cmake_include_variable="CUDSS_INCLUDE_PATH",
        cmake_library_variables=("CUDSS_LIBRARY_PATH",),
        missing_consequence="torch.sparse.spsolve will be missing",
        conda_alternatives=(("libcudss-dev",),),
    ),
    LibrarySpec(
        name="cufile",
        title="cuFile",
        header="cufile.h",
        components=("cufile",),
        version_headers=("cufile.h",),
        is_part_of_toolkit=True,
        cmake_switch="USE_CUFILE",
        cmake_library_variables=("CUDA_cuFile_LIBRARY",),
        missing_consequence="torch.cuda.gds will be missing",
    ),
    LibrarySpec(
        name="nvshmem",
        title="NVSHMEM",
        header="nvshmem.h",
        components=("nvshmem_host", "nvshmem_device"),
        version_headers=("non_abi/nvshmem_version.h", "nvshmem_version.h"),
        version_macros=("NVSHMEM_VENDOR_MAJOR_VERSION", "NVSHMEM_VENDOR_MINOR_VERSION", "NVSHMEM_VENDOR_PATCH_VERSION"),
        subdirectories=("nvshmem",),
        capability_requirements=(CapabilityRequirement(library_version=(), min_capability=(7, 0)),),
        root_variables=("NVSHMEM_HOME",),
        module_variables=("EBROOTNVSHMEM",),
        cmake_switch="USE_NVSHMEM",
        cmake_include_variable="NVSHMEM_INCLUDE_DIR",
        cmake_library_variables=("NVSHMEM_HOST_LIB", "NVSHMEM_DEVICE_LIB"),
        missing_consequence="symmetric memory will have no NVSHMEM backend",
        conda_alternatives=(("libnvshmem-dev", "libnvshmem-static"),),
    ),
    # FindMKL derives the names of its library variables from the files, so `presets/libraries.py` computes them.
    LibrarySpec(
        name="mkl",
        title="MKL",
        header="mkl_cblas.h",
        components=("mkl_core", "mkl_intel_lp64"),
        version_headers=("mkl_version.h",),
        version_macros=("__INTEL_MKL__", "__INTEL_MKL_UPDATE__"),
        optional_components=("mkl_gnu_thread", "mkl_intel_thread", "mkl_sequential", "mkl_tbb_thread"),
        subdirectories=("mkl",),
        root_variables=("MKLROOT", "MKL_ROOT", "INTEL_MKL_DIR"),
        module_variables=("EBROOTIMKL", "TACC_MKL_DIR"),
        blas_name="MKL",
        static_switch="USE_STATIC_MKL",
        cmake_include_variable="MKL_INCLUDE_DIR",
        conda_alternatives=(("mkl-devel",),),
    ),
    LibrarySpec(
        name="openblas",
        title="OpenBLAS",
        header="openblas_config.h",
        components=("openblas",),
        version_headers=("openblas_config.h",),
        subdirectories=("openblas", "openblas-openmp", "openblas-pthread"),
        root_variables=("OpenBLAS_HOME", "OpenBLAS_ROOT"),
        module_variables=("EBROOTOPENBLAS",),
        blas_name="OpenBLAS",
        cmake_include_variable="OpenBLAS_INCLUDE_DIR",
        cmake_library_variables=("OpenBLAS_LIB",),
        conda_alternatives=(("openblas",),),
    ),
)

LIBRARY_SPECS = {spec.name: spec for spec in _SPECS}
CUDA_LIBRARY_NAMES = tuple(spec.name for spec in _SPECS if not spec.blas_name)
BLAS_LIBRARY_NAMES = tuple(spec.name for spec in _SPECS if spec.blas_name)

DEPENDENCY_NAMES = ("cuda", *LIBRARY_SPECS)
"""The CUDA toolkit and the libraries."""
DEPENDENCY_TITLES = {"cuda": "CUDA"} | {spec.name: spec.title for spec in _SPECS}
CMAKE_SWITCHES = {"cuda": "USE_CUDA"} | {spec.name: spec.cmake_switch for spec in _SPECS if spec.cmake_switch}
CMAKE_IDENTIFIERS = CMAKE_SWITCHES | {spec.name: spec.blas_name for spec in _SPECS if spec.blas_name}
"""For each dependency, the identifier that occurs in the CMake code of a checkout that can use it."""
