"""Inspects an installed CUDA toolkit through its nvcc and its headers."""

import os
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torchforge.common.files import read_text_if_readable
from torchforge.common.versions import Version, format_version, parse_version
from torchforge.discovery import layout
from torchforge.discovery.cache import run_cached_probe
from torchforge.discovery.cuda_releases import get_nearest_cuda_release
from torchforge.discovery.search_paths import SearchLocation, get_install_prefix
from torchforge.tools.process import run_captured

COMPONENT_HEADERS = {
    "cudart": "cuda_runtime_api.h",
    "cublas": "cublas_v2.h",
    "cublasLt": "cublasLt.h",
    "cufft": "cufft.h",
    "curand": "curand.h",
    "cusparse": "cusparse.h",
    "cusolver": "cusolverDn.h",
    "nvrtc": "nvrtc.h",
}
_CUB_HEADER = "cub/cub.cuh"
# conda and pip package each of these separately, so a toolkit that compiles a kernel can still lack them.
STANDALONE_HEADERS = (_CUB_HEADER, "cuda_profiler_api.h", "nvml.h")
_CUSOLVER_VERSION_MACROS = ("CUSOLVER_VER_MAJOR", "CUSOLVER_VER_MINOR", "CUSOLVER_VER_PATCH")


@dataclass(frozen=True)
class Toolkit:
    root: Path
    origin: str
    sdk_root: Path
    """The directory that contains `include/cuda.h`. In conda's layout it is below `targets/`."""
    nvcc: Path
    version: Version
    """Empty if nvcc does not run."""
    header_version: Version
    include_dirs: tuple[Path, ...]
    """The directory with the runtime's headers is first."""
    library_dirs: tuple[Path, ...]
    components: Mapping[str, Path]
    """The library of each component whose header is installed too."""
    targets: tuple[Version, ...]
    """The compute capabilities that its nvcc compiles for, sorted."""
    max_compiler_majors: Mapping[str, int]
    """By compiler family, the highest major version that nvcc accepts."""
    standalone_headers: frozenset[str] = frozenset()
    """The installed subset of STANDALONE_HEADERS."""
    cupti: Path | None = None
    has_driver_stub: bool = True
    cusolver_version: Version = ()
    """Empty without cuSOLVER's headers."""
    has_own_headers: bool = True
    """Whether the runtime's headers are beside nvcc, which CMake's compiler detection requires."""

    @property
    def is_from_pip(self) -> bool:
        return self.root.parent.name == "nvidia" and self.root.parent.parent.name.endswith("-packages")

    @property
    def has_only_versioned_libraries(self) -> bool:
        """Whether `-lcudart` fails. A wheel cannot contain symlinks, so pip's toolkit has only `libcudart.so.13`."""
        return "cudart" in self.components and ".so." in self.components["cudart"].name

    def __str__(self) -> str:
        return f"CUDA {format_version(self.version[:2])} at {self.root}"


def inspect_toolkit(location: SearchLocation, processor: str) -> Toolkit | None:
    """Return the toolkit at `location`, or None if there is no nvcc."""
    root = _find_toolkit_root(location.root, processor)
    if root is None:
        return None
    nvcc = root / "bin/nvcc"
    if root == Path("/usr/lib/nvidia-cuda-toolkit"):
        # Debian installs nvcc there, and the headers and libraries below /usr.
        root = Path("/usr")

    nvcc_output = run_cached_probe("nvcc", [nvcc], lambda: _query_nvcc(nvcc))
    version = parse_version(nvcc_output.get("version", ""))
    targets: tuple[Version, ...] = tuple(
        sorted({divmod(int(code), 10) for code in nvcc_output.get("targets", "").split()})
    )
    if version and not targets:
        # nvcc lists its targets only from 11.1 on.
        targets = get_nearest_cuda_release(version).targets

    include_dirs = layout.list_include_directories(root, processor)
    include_dirs.sort(key=lambda directory: not os.path.exists(directory / "cuda.h"))
    sdk_root = root
    if include_dirs and not os.path.exists(root / "include/cuda.h"):
        sdk_root = include_dirs[0].parent

    toolkit = Toolkit(
        root=root,
        origin=location.origin,
        sdk_root=sdk_root,
        nvcc=nvcc,
        version=version,
        header_version=(),
        include_dirs=tuple(include_dirs),
        library_dirs=(),
        components={},
        targets=targets,
        max_compiler_majors=_read_max_compiler_majors(include_dirs),
        has_own_headers=layout.find_header(include_dirs, "cuda.h") is not None,
    )
    toolkit = add_missing_components(toolkit, root, processor)
    math_libraries = _find_hpc_math_libraries(root.parent, format_version(version[:2]))
    if math_libraries:
        toolkit = add_missing_components(toolkit, math_libraries, processor)
    return toolkit


def add_missing_components(toolkit: Toolkit, root: Path, processor: str = platform.machine()) -> Toolkit:
    """Return `toolkit` with the components that it lacks taken from the prefix `root`, which needs no nvcc."""
    include_dirs = list(dict.fromkeys([*toolkit.include_dirs, *layout.list_include_directories(root, processor)]))
    if not toolkit.header_version:
        include_dirs.sort(key=lambda directory: not os.path.exists(directory / "cuda.h"))
    if not layout.find_header(include_dirs, _CUB_HEADER):
        # From CUDA 13 on, CUB and Thrust are in `cccl`. nvcc searches only its own, and other compilers none.
        cccl_directories = [directory / "cccl" for directory in include_dirs]
        include_dirs += [directory for directory in cccl_directories if os.path.isfile(directory / _CUB_HEADER)][:1]
    library_dirs = tuple(dict.fromkeys([*toolkit.library_dirs, *layout.list_library_directories(root, processor)]))
    components = {}
    for name, header in COMPONENT_HEADERS.items():
        if layout.find_header(include_dirs, header):
            library = layout.find_library(library_dirs, name)
            if library:
                components[name] = library
    standalone_headers = [name for name in STANDALONE_HEADERS if layout.find_header(include_dirs, name)]
    return replace(
        toolkit,
        cusolver_version=_read_cusolver_version(include_dirs),
        header_version=_read_cuda_header_version(include_dirs),
        include_dirs=tuple(include_dirs),
        library_dirs=library_dirs,
        components=components | dict(toolkit.components),
        standalone_headers=frozenset(standalone_headers),
        cupti=layout.find_library(library_dirs, "cupti"),
        has_driver_stub=any(os.path.exists(directory / "stubs/libcuda.so") for directory in library_dirs),
    )


def _find_toolkit_root(directory: Path, processor: str) -> Path | None:
    """Return the prefix of the real nvcc for `directory`, which is a prefix or a `bin` directory."""
    root = directory.parent if directory.name == "bin" else get_install_prefix(directory / "bin")
    nvcc = root / "bin/nvcc"
    if not os.path.isfile(nvcc):
        return None
    has_headers = layout.find_header(layout.list_include_directories(root, processor), "cuda.h") is not None
    # The HPC SDK's `cuda` directory contains only symlinks into the directory of its default version.
    is_hpc_sdk_alias = _find_hpc_math_libraries(root, version="") is not None
    if has_headers and not is_hpc_sdk_alias:
        return root
    return get_install_prefix(_find_real_nvcc_directory(nvcc))


def _find_hpc_math_libraries(cuda_directory: Path, version: str) -> Path | None:
    """Return the HPC SDK's `math_libs/<version>`, which has cuBLAS and the other math libraries of `cuda/<version>`."""
    math_directory = cuda_directory.parent / "math_libs" / version
    if cuda_directory.name == "cuda" and os.path.isdir(math_directory):
        return math_directory
    return None


def _find_real_nvcc_directory(nvcc: Path) -> Path:
    """Return the directory of the executable that the symlink or wrapper script `nvcc` runs."""
    if nvcc.is_symlink() or nvcc.parent.is_symlink():
        return nvcc.resolve().parent
    dry_run_output = run_cached_probe(
        "nvcc steps", [nvcc], lambda: run_captured([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull]).output
    )
    match = re.search(r"^#\$ _HERE_=(/.*)", dry_run_output, re.M)
    if match and os.path.isfile(Path(match[1], "nvcc")):
        return Path(match[1])
    return nvcc.parent


def _query_nvcc(nvcc: Path) -> dict[str, str]:
    """Return the `version` and the space-separated `targets` of `nvcc`, or {} if it does not run."""
    version_match = re.search(r"release [0-9.]+, V([0-9.]+)", run_captured([nvcc, "--version"]).stdout)
    if version_match is None:
        return {}
    targets = re.findall(r"^sm_([0-9]+)", run_captured([nvcc, "--list-gpu-code"]).stdout, re.M)
    return {"version": version_match[1], "targets": " ".join(targets)}


def _read_cuda_header_version(include_dirs: Sequence[Path]) -> Version:
    if not include_dirs:
        return ()
    macro_values = layout.read_header_version([include_dirs[0] / "cuda.h"], ["CUDA_VERSION"])
    if not macro_values:
        return ()
    # CUDA_VERSION is 1000 * major + 10 * minor.
    major, remainder = divmod(macro_values[0], 1000)
    return major, remainder // 10


def _read_cusolver_version(include_dirs: Sequence[Path]) -> Version:
    header = layout.find_header(include_dirs, "cusolver_common.h")
    if header is None:
        return ()
    return layout.read_header_version([header], _CUSOLVER_VERSION_MACROS)


def _read_max_compiler_majors(include_dirs: Sequence[Path]) -> dict[str, int]:
    header = layout.find_header(include_dirs, "crt/host_config.h")
    if header is None:
        return {}
    text = read_text_if_readable(header)
    max_majors = {}
    gcc_check = re.search(r"gcc versions later than ([0-9]+)|__GNUC__ > ([0-9]+)[^\n]*\s+#error", text)
    if gcc_check:
        max_majors["gcc"] = int(gcc_check[1] or gcc_check[2])
    rejected_clang_majors = re.findall(r"__clang_major__ >= +([0-9]+)[^\n]*\s+#error", text)
    if rejected_clang_majors:
        # The check for upstream Clang follows the checks for its vendor variants.
        max_majors["clang"] = int(rejected_clang_majors[-1]) - 1
    return max_majors
