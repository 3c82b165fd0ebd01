import shutil

import pytest
from doctor_fixture import create_library, get_library_source
from support import create_shared_library


@pytest.fixture(scope="module")
def selected_nccl(tmp_path_factory):
    return create_library(tmp_path_factory.mktemp("new"), "nccl", "2.21.5")


@pytest.fixture(scope="module")
def old_nccl_headers(tmp_path_factory):
    return create_library(tmp_path_factory.mktemp("old"), "nccl", "2.18.1") / "include"


def test_other_header_version_on_user_include_path_is_error(doctor, selected_nccl, old_nccl_headers):
    def get_fix(*arguments, **variables):
        arguments = ("--nccl", selected_nccl, *arguments)
        return doctor.expect_single_finding("headers-shadowed", "error", *arguments, **variables)["fix"]

    assert "CPATH" in get_fix(CPATH=old_nccl_headers)
    assert "CMAKE_CXX_FLAGS" in get_fix("-D", f"CMAKE_CXX_FLAGS=-O2 -I '{old_nccl_headers}'")
    assert "NVCC_PREPEND_FLAGS" in get_fix(NVCC_PREPEND_FLAGS=f"--include-path={old_nccl_headers}")
    assert doctor.has_no_findings("--nccl", selected_nccl, CPATH=selected_nccl / "include")


def test_other_header_version_in_toolkit_is_warning(doctor, selected_nccl, old_nccl_headers):
    shutil.copy(old_nccl_headers / "nccl.h", doctor.copy_toolkit() / "include")
    doctor.expect_single_finding("headers-shadowed", "warning", "--nccl", selected_nccl)


def test_reports_other_library_build_first_on_loader_path(doctor):
    directory = doctor.directory / "system"
    create_shared_library(directory / "libcublas.so.12", get_library_source("cublas", "another build"))
    finding = doctor.expect_single_finding("cuda-libraries-shadowed", "warning", LD_LIBRARY_PATH=directory)
    assert str(directory) in finding["fix"]
    assert doctor.has_no_findings(LD_LIBRARY_PATH=f"{doctor.cuda}/lib:{directory}")
    shutil.copy(doctor.cuda / "lib/libcublas.so.12", directory)
    assert doctor.has_no_findings(LD_LIBRARY_PATH=directory)


def test_reports_driver_stub_on_loader_path(doctor):
    directory = doctor.copy_toolkit() / "lib/stubs"
    create_shared_library(directory / "libcuda.so", soname="libcuda.so.1")
    (directory / "libcuda.so.1").symlink_to("libcuda.so")
    finding = doctor.expect_single_finding("cuda-stub-loaded", "warning", LD_LIBRARY_PATH=directory)
    assert str(directory) in finding["fix"]
