"""Discovery of toolkits and libraries in each install layout."""

import os

import pytest
from fake_machine import create_fake_python
from support import create_fake_library, create_fake_toolkit, create_shared_library, write_file

from torchforge.common.versions import parse_version
from torchforge.discovery.gpus import GpuProbeResult
from torchforge.discovery.host import read_host
from torchforge.discovery.machine import SearchQuery, discover_machine
from torchforge.discovery.search_paths import SearchLocation
from torchforge.discovery.toolkits import inspect_toolkit

PROCESSOR = read_host().processor
CUDA_TARGET = {"x86_64": "x86_64-linux", "aarch64": "sbsa-linux"}[PROCESSOR]


def discover_installations(system_root, name, **variables):
    """Return the installations of the dependency `name` on a machine with `system_root` as its root directory."""
    query = SearchQuery({"cuda", name}, gpus=GpuProbeResult())
    machine = discover_machine(query, create_fake_python(system_root), {"PATH": os.defpath, **variables}, system_root)
    if name == "cuda":
        return machine.toolkits
    return machine.libraries[name]


@pytest.mark.parametrize("sdk_path", ["", f"targets/{CUDA_TARGET}"], ids=["flat", "targets"])
def test_finds_toolkit_in_conda_layout(tmp_path, sdk_path):
    prefix = create_fake_toolkit(tmp_path / "env", sdk_subdirectory=sdk_path)
    (prefix / "conda-meta").mkdir()
    (toolkit,) = discover_installations(tmp_path, "cuda")
    assert (toolkit.root, toolkit.origin, toolkit.version) == (prefix, "conda prefix", (12, 1, 105))
    toolkit = inspect_toolkit(SearchLocation(prefix / sdk_path, ""), PROCESSOR)
    assert toolkit.sdk_root == prefix / sdk_path
    assert toolkit.nvcc == prefix / "bin/nvcc"


def test_lists_each_toolkit_once_in_priority_order(tmp_path):
    create_fake_toolkit(tmp_path / "usr/local/cuda-11.8", "11.8.1")
    default_symlink = tmp_path / "usr/local/cuda"
    default_symlink.symlink_to("cuda-11.8")
    versioned = create_fake_toolkit(tmp_path / "usr/local/cuda-12.4", "12.4.1")
    on_path = create_fake_toolkit(tmp_path / "custom", "12.1.1")
    module = create_fake_toolkit(tmp_path / "modules/CUDA", "12.6.1")
    toolkits = discover_installations(tmp_path, "cuda", PATH=f"{on_path}/bin:{os.defpath}", EBROOTCUDA=str(module))
    assert [toolkit.root for toolkit in toolkits] == [module, on_path, default_symlink, versioned]


def test_finds_libraries_in_sibling_directories_of_hpc_sdk(tmp_path):
    sdk = tmp_path / f"opt/nvidia/hpc_sdk/Linux_{PROCESSOR}/24.5"
    create_fake_toolkit(sdk / "cuda/12.4", "12.4.1", without=["cublas"])
    write_file(sdk / "math_libs/12.4/include/cublas_v2.h")
    cublas = create_shared_library(sdk / "math_libs/12.4/lib64/libcublas.so")
    create_fake_library(sdk / "comm_libs/12.4/nccl", "nccl", "2.18.5", "12.4")
    assert inspect_toolkit(SearchLocation(sdk / "cuda/12.4", ""), PROCESSOR).components["cublas"] == cublas
    (nccl,) = discover_installations(tmp_path, "nccl")
    assert (nccl.origin, nccl.version) == ("HPC SDK", (2, 18, 5))


@pytest.mark.parametrize(
    ("name", "version", "root", "origin", "layout"),
    [
        ("cudnn", "9.1.0", "site/nvidia/cudnn", "pip wheel", {"dev_link": False}),
        ("mkl", "2024.2", "env", "pip wheel", {"dev_link": False}),
        ("mkl", "2024.2", "opt/intel/oneapi/mkl/2024.2", "oneAPI", {"lib": "lib/intel64"}),
        ("mkl", "2024.2", "usr", "distribution", {"lib": f"lib/{PROCESSOR}-linux-gnu", "include": "include/mkl"}),
        ("nccl", "9.1.0", "usr", "distribution", {"lib": "lib64"}),
        ("magma", "9.1.0", "usr/local/magma", "/usr/local", {}),
        ("openblas", "9.1.0", "usr", "distribution", {"include": f"include/{PROCESSOR}-linux-gnu/openblas-pthread"}),
    ],
)
def test_finds_library_in_layout(tmp_path, name, version, root, origin, layout):
    create_fake_library(tmp_path / root, name, version, "12.1", **layout)
    (library,) = discover_installations(tmp_path, name)
    assert (library.root, library.origin, library.version) == (tmp_path / root, origin, parse_version(version))
    assert library.main_file.exists()


def test_reads_toolkit_from_target_directory_of_processor(tmp_path):
    location = SearchLocation(create_fake_toolkit(tmp_path, sdk_subdirectory="targets/sbsa-linux"), "")
    assert "cublas" in inspect_toolkit(location, "aarch64").components
    assert inspect_toolkit(location, "x86_64").components == {}
