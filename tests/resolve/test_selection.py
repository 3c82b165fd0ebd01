"""The selection of libraries and compilers for a toolkit."""

import pytest
from fake_machine import create_unversioned_library, get_finding_kinds
from support import create_fake_library, create_fake_toolkit, write_file

from torchforge.presets.cmake_inputs import create_source_inputs


def test_header_and_library_never_come_from_different_installations(machine):
    create_fake_toolkit(machine.usr_local / "cuda")
    create_fake_library(machine.usr_local, "nccl", "2.18.1", "12.1", lib="elsewhere")
    create_fake_library(machine.directory / "usr", "nccl", "2.18.1", "12.1", include="elsewhere")
    assert "nccl" not in machine.create_plan().selection.libraries


@pytest.mark.parametrize(
    ("name", "version", "cuda_version", "kind"),
    [
        ("nccl", "2.14.3", "10.2", "library-for-other-cuda"),
        ("magma", "2.5.4", "10.2", "magma-for-other-cuda"),
        ("cudnn", "7.6.5", "12.1", "cudnn-too-old"),
    ],
)
def test_incompatible_explicit_root_does_not_fall_back(machine, name, version, cuda_version, kind):
    create_fake_library(create_fake_toolkit(machine.usr_local / "cuda"), name, "8.9.7", "12.1")
    roots = {name: create_fake_library(machine.directory / "incompatible", name, version, cuda_version)}
    plan = machine.create_plan(roots=roots)
    assert get_finding_kinds(plan) == [kind]
    assert f"--{name}" in plan.findings[0].evidence
    assert name in machine.create_plan(roots=roots, skipped_checks=(kind,)).selection.libraries


def test_explicit_header_and_library_must_have_same_version(machine):
    create_fake_toolkit(machine.usr_local / "cuda")
    older = create_fake_library(machine.directory / "older", "nccl", "2.18.1", "12.1")
    newer = create_fake_library(machine.directory / "newer", "nccl", "2.21.5", "12.1")
    plan = machine.create_plan(NCCL_INCLUDE_DIR=older / "include", NCCL_LIB_DIR=newer / "lib")
    assert get_finding_kinds(plan) == ["nccl-header-library-mismatch"]


def test_missing_optional_library_is_disabled_with_warning(machine):
    create_fake_toolkit(machine.usr_local / "cuda")
    plan = machine.create_plan()
    assert get_finding_kinds(plan, "warning").count("optional-library-off") == 3
    assert plan.configuration.to_json()["dependencies"]["magma"] is None
    assert create_source_inputs(plan).variables["USE_MAGMA"] == "OFF"


def test_missing_requested_library_is_an_error(machine):
    create_fake_toolkit(machine.usr_local / "cuda")
    assert get_finding_kinds(machine.create_plan(USE_CUDNN=1)) == ["library-not-found"]
    assert get_finding_kinds(machine.create_plan(BLAS="MKL")) == ["library-not-found"]


def test_nccl_falls_back_to_bundled_copy_unless_system_copy_is_requested(machine):
    create_fake_toolkit(machine.usr_local / "cuda")
    write_file(machine.root / ".ci/docker/ci_commit_pins/nccl-cu12.txt", "v2.26.2-1\n")
    variables = create_source_inputs(machine.create_plan()).variables
    assert variables["USE_NCCL"] == "ON"
    assert variables["USE_SYSTEM_NCCL"] == "OFF"
    assert variables["FORGE_NCCL_TAG"] == "v2.26.2-1"
    assert get_finding_kinds(machine.create_plan(USE_SYSTEM_NCCL=1)) == ["library-not-found"]


def test_missing_blas_falls_back_to_eigen_with_warning(machine):
    plan = machine.create_plan("cpu")
    assert create_source_inputs(plan).variables["BLAS"] == "Eigen"
    assert "lapack-not-found" in get_finding_kinds(plan, "warning")


def test_selects_installed_or_requested_blas(machine):
    create_fake_library(machine.directory / "usr", "openblas", "0.3.21")
    assert create_source_inputs(machine.create_plan("cpu")).variables["BLAS"] == "OpenBLAS"
    mkl = create_fake_library(machine.directory / "env", "mkl", "2024.2", dev_link=False)
    variables = create_source_inputs(machine.create_plan("cpu", BLAS="MKL")).variables
    assert variables["MKL_LIBRARIES_mkl_core_LIBRARY"] == str(mkl / "lib/libmkl_core.so.2")


def test_selects_compiler_that_nvcc_accepts(machine):
    create_fake_toolkit(machine.usr_local / "cuda", max_gcc=10)
    assert get_finding_kinds(machine.create_plan()) == ["host-compiler-too-new"]
    accepted_gcc = machine.create_fake_gcc(10)
    assert machine.create_plan().selection.compiler.cxx == accepted_gcc


def test_explicit_compiler_that_nvcc_rejects_requires_separate_host_compiler(machine):
    create_fake_toolkit(machine.usr_local / "cuda", max_gcc=10)
    accepted_gcc = machine.create_fake_gcc(10)
    assert get_finding_kinds(machine.create_plan(CXX="g++")) == ["host-compiler-too-new"]
    plan = machine.create_plan(CXX="g++", CUDAHOSTCXX=accepted_gcc)
    assert get_finding_kinds(plan) == []
    assert plan.selection.compiler.cxx.name == "g++"
    assert plan.selection.cuda_host_compiler.cxx == accepted_gcc


def test_selects_cusparselt_from_wheel(recent_machine):
    create_fake_toolkit(recent_machine.usr_local / "cuda")
    root = recent_machine.directory / "site/nvidia/cusparselt"
    create_unversioned_library(root, "cusparseLt.h", "libcusparseLt.so.0")
    variables = create_source_inputs(recent_machine.create_plan()).variables
    assert variables["USE_CUSPARSELT"] == "ON"
    assert variables["CUSPARSELT_LIBRARY_PATH"] == str(root / "lib/libcusparseLt.so.0")


def test_selects_nvshmem_only_for_distributed_build(recent_machine):
    create_fake_toolkit(recent_machine.usr_local / "cuda")
    root = recent_machine.directory / "site/nvidia/nvshmem"
    create_unversioned_library(root, "nvshmem.h", "libnvshmem_host.so.3", "libnvshmem_device.a")
    variables = create_source_inputs(recent_machine.create_plan()).variables
    assert variables["USE_NVSHMEM"] == "ON"
    assert variables["NVSHMEM_DEVICE_LIB"] == str(root / "lib/libnvshmem_device.a")
    plan = recent_machine.create_plan(USE_DISTRIBUTED=0)
    assert plan.configuration.disabled_reasons["nvshmem"] == "USE_DISTRIBUTED is off"


def test_rejects_cudss_for_other_cuda_version(recent_machine):
    create_fake_toolkit(recent_machine.usr_local / "cuda")
    root = create_unversioned_library(recent_machine.directory / "usr", "cudss.h", "libcudss.so", cuda_major=11)
    plan = recent_machine.create_plan()
    assert create_source_inputs(plan).variables["USE_CUDSS"] == "OFF"
    assert plan.configuration.disabled_reasons["cudss"] == "no installation is compatible"
    assert get_finding_kinds(recent_machine.create_plan(CUDSS_ROOT=root)) == ["library-for-other-cuda"]


def test_selects_cufile_of_toolkit_only_on_request(recent_machine):
    toolkit_root = create_fake_toolkit(recent_machine.usr_local / "cuda")
    create_unversioned_library(toolkit_root, "cufile.h", "libcufile.so.0", cuda_major=11)
    plan = recent_machine.create_plan()
    assert create_source_inputs(plan).variables["USE_CUFILE"] == "OFF"
    assert plan.configuration.disabled_reasons["cufile"] == "off by default in this checkout"
    variables = create_source_inputs(recent_machine.create_plan(USE_CUFILE=1)).variables
    assert variables["CUDA_cuFile_LIBRARY"] == str(toolkit_root / "lib/libcufile.so.0")


def test_rejects_cudnn_without_support_for_gpu(recent_machine):
    def select_cudnn_version(capability):
        return recent_machine.create_plan("auto", gpus=[capability]).selection.libraries["cudnn"].version

    create_fake_toolkit(recent_machine.usr_local / "cuda")
    newer_cudnn = create_fake_library(recent_machine.directory / "site/nvidia/cudnn", "cudnn", "9.11.0", "12.9")
    create_fake_library(recent_machine.directory / "usr", "cudnn", "9.10.2", "12.9")
    assert select_cudnn_version((7, 0)) == (9, 10, 2)
    assert select_cudnn_version((7, 5)) == (9, 11, 0)
    plan = recent_machine.create_plan("cu121", TORCH_CUDA_ARCH_LIST="7.0;9.0", CUDNN_ROOT=newer_cudnn)
    assert get_finding_kinds(plan) == ["gpu-arch-dropped-by-library"]
