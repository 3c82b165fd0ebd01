"""The install prefixes that are searched for toolkits and libraries, from the most explicit to the most generic."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from torchforge.common.files import glob_sorted
from torchforge.common.libraries import LIBRARY_SPECS
from torchforge.discovery.python import TargetPython
from torchforge.discovery.toolchains import SETUP_ORIGIN, list_installed_toolchains

# The origin to report for each glob below the system root.
_SYSTEM_PATTERNS = {
    "usr/local/cuda": "/usr/local/cuda",
    "usr/local/cuda-*": "/usr/local/cuda*",
    "opt/cuda*": "/opt",
    "opt/nvidia/hpc_sdk/Linux_*/*/cuda/[0-9]*": "HPC SDK",
    "opt/nvidia/hpc_sdk/Linux_*/*/comm_libs/[0-9]*/nccl": "HPC SDK",
    "opt/nvidia/hpc_sdk/Linux_*/*/comm_libs/[0-9]*/nvshmem": "HPC SDK",
    "opt/intel/oneapi/mkl/*": "oneAPI",
    "opt/intel/mkl": "Intel installer",
    "usr/local/magma": "/usr/local",
    "opt/OpenBLAS": "/opt",
    "usr/local": "/usr/local",
    "usr": "distribution",
}
# An environment module (EasyBuild, TACC) exports its prefix in one of these.
_MODULE_VARIABLES = frozenset({"EBROOTCUDA", "EBROOTCUDACORE", "TACC_CUDA_DIR"}).union(
    *(spec.module_variables for spec in LIBRARY_SPECS.values())
)
# The globs below the directory in each SDK's variable.
_SDK_PATTERNS = {
    "NVHPC_ROOT": ("cuda/[0-9]*", "comm_libs/[0-9]*/nccl", "comm_libs/[0-9]*/nvshmem"),
    "ONEAPI_ROOT": ("mkl/*",),
}
_PATH_LIST_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH")
_SEARCH_VARIABLES = _MODULE_VARIABLES | {*_SDK_PATTERNS, *_PATH_LIST_VARIABLES, "CUDA_VISIBLE_DEVICES", "FORGE_CMAKE"}


@dataclass(frozen=True)
class SearchLocation:
    root: Path
    origin: str
    include_dir: Path | None = None
    """Set only if the user specified it separately from `root`, as is `library_dir`."""
    library_dir: Path | None = None


def is_search_variable(variable: str) -> bool:
    """Return whether `variable` affects the results of discovery although it is not a setting."""
    return variable in _SEARCH_VARIABLES


def list_search_locations(
    environ: Mapping[str, str], python: TargetPython, prefix_path: Iterable[str] = (), system_root: Path = Path("/")
) -> list[SearchLocation]:
    """Return the existing locations in descending priority, with one entry for each real directory."""
    candidates = [
        *(SearchLocation(Path(prefix), "CMAKE_PREFIX_PATH") for prefix in prefix_path),
        *(SearchLocation(prefix, SETUP_ORIGIN) for prefix in list_installed_toolchains(environ)),
        *_iterate_conda_locations(python),
        *_iterate_module_locations(environ),
        *_iterate_sdk_locations(environ),
        *_iterate_wheel_locations(python),
        *_iterate_path_list_locations(environ, system_root),
        *_iterate_system_locations(system_root),
    ]
    locations_by_real_path: dict[str, SearchLocation] = {}
    for location in candidates:
        if location.root.is_absolute() and os.path.isdir(location.root):
            locations_by_real_path.setdefault(os.path.realpath(location.root), location)
    return list(locations_by_real_path.values())


def get_install_prefix(directory: Path) -> Path:
    """Return the prefix of the bin, include or library `directory`, or `directory` itself if it is none of those."""
    for candidate in (directory, *directory.parents[:2]):
        if candidate.name in ("bin", "include", "lib", "lib64"):
            prefix = candidate.parent
            if prefix.parent.name == "targets":
                return prefix.parents[1]
            return prefix
    return directory


def _iterate_conda_locations(python: TargetPython) -> Iterator[SearchLocation]:
    for prefix in (python.prefix, python.base_prefix):
        if os.path.isdir(prefix / "conda-meta"):
            yield SearchLocation(prefix, "conda prefix")
            yield SearchLocation(prefix / "pkgs/cuda-toolkit", "conda prefix")


def _iterate_module_locations(environ: Mapping[str, str]) -> Iterator[SearchLocation]:
    for variable in sorted(_MODULE_VARIABLES.intersection(environ)):
        prefix = Path(environ[variable])
        for root in (prefix, *_glob_descending(prefix, "mkl/*")):
            yield SearchLocation(root, f"module ({variable})")


def _iterate_sdk_locations(environ: Mapping[str, str]) -> Iterator[SearchLocation]:
    for variable, patterns in _SDK_PATTERNS.items():
        if not environ.get(variable):
            continue
        for pattern in patterns:
            for root in _glob_descending(Path(environ[variable]), pattern):
                yield SearchLocation(root, variable)


def _iterate_wheel_locations(python: TargetPython) -> Iterator[SearchLocation]:
    # Intel's wheels install into the prefix, and NVIDIA's into site-packages.
    is_system_python = python.prefix == python.base_prefix and python.prefix.parent == Path("/")
    if not is_system_python:
        yield SearchLocation(python.prefix, "pip wheel")
    for directory in python.search_path:
        for root in (*glob_sorted(directory, "nvidia/*"), directory / "cusparselt"):
            yield SearchLocation(root, "pip wheel")


def _iterate_path_list_locations(environ: Mapping[str, str], system_root: Path) -> Iterator[SearchLocation]:
    # These are on nearly every PATH, so they keep their low priority among the system locations.
    generic_prefixes = {Path("/"), system_root / "usr", system_root / "usr/local"}
    for variable in _PATH_LIST_VARIABLES:
        for entry in filter(None, environ.get(variable, "").split(os.pathsep)):
            prefix = get_install_prefix(Path(entry))
            if prefix not in generic_prefixes:
                yield SearchLocation(prefix, variable)


def _iterate_system_locations(system_root: Path) -> Iterator[SearchLocation]:
    for pattern, origin in _SYSTEM_PATTERNS.items():
        for root in _glob_descending(system_root, pattern):
            yield SearchLocation(root, origin)


def _glob_descending(directory: Path, pattern: str) -> list[Path]:
    """Return the matches in reverse lexical order, which usually puts the latest version first."""
    return glob_sorted(directory, pattern)[::-1]
