"""A toolkit that has only nvcc, combined with NVIDIA's pip packages in the target Python."""

from dataclasses import replace

import pytest
from fake_machine import FakeMachine, get_finding_kinds
from support import create_fake_library, create_fake_toolkit, create_shared_library, write_file

from torchforge.discovery.python import Distribution
from torchforge.presets.libraries import get_dependency_variables, get_toolkit_layout_variables


@pytest.fixture
def machine(tmp_path):
    machine = FakeMachine(tmp_path)
    write_file(machine.root / "version.txt", "2.14.0a0\n")
    return machine


def install_pip_packages(machine, directory_name, versions):
    """Install cuBLAS and CUPTI in `nvidia/<directory_name>`, and record the distributions in `versions`."""
    root = machine.directory / "site/nvidia" / directory_name
    for name, header in (("cublas", "cublas_v2.h"), ("cupti", "cupti.h")):
        write_file(root / "include" / header)
        create_shared_library(root / f"lib/lib{name}.so.1")
    distributions = {name: Distribution(version, root) for name, version in versions.items()}
    machine.python = replace(machine.python, distributions={**machine.python.distributions, **distributions})
    return root


@pytest.mark.parametrize(("version", "directory_name"), [("13.0.88", "cu13"), ("12.8.1", "cublas")])
def test_toolkit_takes_missing_libraries_of_its_release(machine, version, directory_name):
    toolkit_root = create_fake_toolkit(machine.usr_local / "cuda", version, without=["cublas"])
    install_pip_packages(machine, "cu13", {"nvidia-cuda-runtime": "13.0.96"})
    install_pip_packages(machine, "cublas", {"nvidia-cuda-runtime-cu12": "12.8.90"})
    create_fake_library(machine.directory / "site/nvidia/cudnn", "cudnn", "9.1.0")
    pip_root = machine.directory / "site/nvidia" / directory_name

    plan = machine.create_plan("auto-sm90")
    assert get_finding_kinds(plan) == []
    variables = get_dependency_variables(plan) | get_toolkit_layout_variables(plan, {})
    assert variables["CUDA_cublas_LIBRARY"] == str(pip_root / "lib/libcublas.so.1")
    assert variables["CUDA_cupti_LIBRARY"] == str(pip_root / "lib/libcupti.so.1")
    assert variables["CUDAToolkit_CUPTI_INCLUDE_DIR"] == str(pip_root / "include")
    assert variables["CUDA_CUDART"].startswith(str(toolkit_root))
    assert variables["CMAKE_CUDA_STANDARD_INCLUDE_DIRECTORIES"] == str(pip_root / "include")


@pytest.mark.parametrize(
    "versions", [{}, {"nvidia-cuda-runtime": "13.2.86"}, {"cuda-toolkit": "13.0.2", "nvidia-cuda-nvrtc": "13.2.86"}]
)
def test_packages_of_other_or_unknown_release_are_not_combined(machine, versions):
    create_fake_toolkit(machine.usr_local / "cuda", "13.0.88", without=["cublas"])
    install_pip_packages(machine, "cu13", versions)
    (error,) = [finding for finding in machine.create_plan("auto-sm90").findings if finding.severity == "error"]
    assert "lacks the headers or library of cublas" in error.evidence


def test_overlay_needs_no_library_in_toolkit(machine):
    toolkit_root = create_fake_toolkit(machine.usr_local / "cuda", "13.0.88", without=["cublas", "cufft"])
    assert machine.create_plan("wheel-sm90").selection.toolkit.root == toolkit_root


def test_only_overlay_accepts_runtime_headers_apart_from_nvcc(machine):
    """pip separates the two when the environment inherits the wheel from another."""
    runtime_root = create_fake_toolkit(install_pip_packages(machine, "cu13", {"cuda-toolkit": "13.0.2"}), "13.0.88")
    nvcc = write_file(machine.usr_local / "cuda/bin/nvcc")
    (runtime_root / "bin/nvcc").replace(nvcc)
    write_file(machine.usr_local / "cuda/include/crt/host_config.h")
    assert machine.create_plan("wheel-sm90").selection.toolkit.include_dirs[0] == runtime_root / "include"
    assert get_finding_kinds(machine.create_plan("auto-sm90")) == ["cuda-not-found"]
