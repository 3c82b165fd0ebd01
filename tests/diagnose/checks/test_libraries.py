"""Each test creates a problem with real files, checks that it is reported, and checks that the fix removes it."""

import platform
import shutil

import pytest
from doctor_fixture import create_library, create_mkl, create_static_library, create_toolkit, get_library_source
from support import create_shared_library, run_command, write_file, write_script

from torchforge.discovery.search_paths import SearchLocation
from torchforge.discovery.toolkits import inspect_toolkit

VERSIONS = {"cudnn": "8.9.7", "nccl": "2.21.5", "magma": "2.7.2"}
# It calls cuBLAS's identifying function without defining it, so a search for the name alone would match.
CUBLASLT_SOURCE = "void cublasCreate_v2(void); void cublasLtCreate(void) { cublasCreate_v2(); }"


def test_compatible_libraries_have_no_findings(doctor):
    arguments = ["--mkl", create_mkl(doctor.directory / "mkl")]
    for name, version in VERSIONS.items():
        arguments += [f"--{name}", create_library(doctor.directory / name, name, version)]
    assert doctor.has_no_findings(*arguments)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("cudnn", "library-for-other-cuda"), ("nccl", "library-for-other-cuda"), ("magma", "magma-for-other-cuda")],
)
def test_reports_shared_library_built_for_another_cuda(doctor, name, kind):
    old_root = create_library(doctor.directory / "old", name, VERSIONS[name], cuda="10.2")
    assert f"--{name} DIR" in doctor.expect_single_finding(kind, "error", f"--{name}", old_root)["fix"]
    assert doctor.has_no_findings(f"--{name}", create_library(doctor.directory / "new", name, VERSIONS[name]))


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("name", "file_name", "link_flags"),
    [("magma", "libmagma.a", ["-lib"]), ("cudnn", "libcudnn.so", ["-shared", "-cudart=static"])],
)
def test_reads_cuda_version_from_device_code(doctor, real_toolkit, name, file_name, link_flags):
    toolkit_root, preset_base = real_toolkit
    root = create_library(doctor.directory / name, name, VERSIONS[name])
    shutil.rmtree(root / "lib")
    (root / "lib").mkdir()
    source = write_file(root / "code.cu", f'__global__ void kernel() {{}} extern "C" {{ {get_library_source(name)} }}')
    nvcc = toolkit_root / "bin/nvcc"
    run_command(nvcc, "-arch=sm_90", "-Xcompiler=-fPIC", *link_flags, source, "-o", root / "lib" / file_name)
    major_version = int(preset_base[2:4])
    other_major_version = 11 if major_version > 11 else 12
    matching_toolkit = create_toolkit(doctor.directory / "matching-cuda", f"{major_version}.0.1")
    other_toolkit = create_toolkit(doctor.directory / "other-cuda", f"{other_major_version}.0.1")
    write_file(doctor.root / "version.txt", "2.12.0\n")
    arguments = (f"--{name}", root, "--skip-check", "cuda-too-old", "--skip-check", "cudnn-too-old")
    [finding] = doctor.get_findings(*arguments, CUDA_HOME=other_toolkit)
    assert finding["kind"].endswith("-for-other-cuda")
    assert "device code" in finding["evidence"]
    assert doctor.has_no_findings(*arguments, CUDA_HOME=matching_toolkit)


@pytest.mark.parametrize(("name", "other_version"), [("cudnn", "9.1.0"), ("nccl", "2.18.1")])
def test_reports_headers_and_library_from_different_installations(doctor, name, other_version):
    root = create_library(doctor.directory / "one", name, VERSIONS[name])
    other_root = create_library(doctor.directory / "two", name, other_version)
    prefix = name.upper()
    variables = {f"USE_{prefix}": "1", f"{prefix}_INCLUDE_DIR": root / "include"}
    variables[f"{prefix}_LIB_DIR"] = other_root / "lib"
    doctor.expect_single_finding(f"{name}-header-library-mismatch", "error", **variables)
    variables[f"{prefix}_LIB_DIR"] = root / "lib"
    assert doctor.has_no_findings(**variables)


def test_reports_mkl_headers_from_another_release(doctor):
    root = create_mkl(doctor.directory / "mkl", header_date=20230303)
    assert "20230303" in doctor.expect_single_finding("mkl-version-mismatch", "error", "--mkl", root)["evidence"]
    assert doctor.has_no_findings("--mkl", create_mkl(root))


def test_reports_files_of_two_cuda_versions_in_one_toolkit(doctor):
    link = doctor.copy_toolkit() / "lib/libcublas.so"
    link.symlink_to(create_shared_library(doctor.directory / "old/libcublas.so.11", get_library_source("cublas")))
    assert "CUDA 11" in doctor.expect_single_finding("mixed-cuda-toolkits", "error")["cause"]
    link.unlink()
    header = write_file(doctor.cuda / "include/cuda_runtime_api.h", "#define CUDART_VERSION 11080\n")
    assert "CUDA 11.8" in doctor.expect_single_finding("mixed-cuda-toolkits", "error")["cause"]
    write_file(header, "#define CUDART_VERSION 12010\n")
    assert doctor.has_no_findings()


def test_reports_missing_or_wrong_static_library(doctor):
    doctor.declare_options("CAFFE2_STATIC_LINK_CUDA")
    library_directory = doctor.copy_toolkit() / "lib"
    for name in ("cudart", "cufft"):
        create_static_library(library_directory / f"lib{name}_static.a", get_library_source(name))
    finding = doctor.expect_single_finding("library-symlink-wrong", "error", USE_CUDA_STATIC_LINK=1)
    assert "libcublas_static.a" in finding["cause"]

    cublas = library_directory / "libcublas_static.a"
    cublas.symlink_to(create_static_library(library_directory / "libcublasLt_static.a", CUBLASLT_SOURCE))
    finding = doctor.expect_single_finding("library-symlink-wrong", "error", USE_CUDA_STATIC_LINK=1)
    assert "libcublasLt_static.a" in finding["evidence"]
    # A dynamic build does not use the archive.
    doctor.expect_single_finding("library-symlink-wrong", "warning")

    create_static_library(cublas, get_library_source("cublas"))
    assert doctor.has_no_findings(USE_CUDA_STATIC_LINK=1)


@pytest.mark.parametrize(
    ("target_source", "kind"),
    [
        (None, "library-symlink-wrong"),
        (CUBLASLT_SOURCE, "library-symlink-wrong"),
        (get_library_source("cublas", "You are running using the stub version of cublas"), "cuda-stub-loaded"),
    ],
    ids=["dangling", "another library", "stub"],
)
def test_reports_symlink_to_wrong_shared_library(doctor, target_source, kind):
    link = doctor.copy_toolkit() / "lib/libcublas.so"
    target = doctor.directory / "other.so"
    if target_source:
        create_shared_library(target, target_source, "libcublas.so.12")
    link.symlink_to(target)
    assert str(link) in doctor.expect_single_finding(kind, "error")["cause"]
    link.unlink()
    link.symlink_to("libcublas.so.12")
    assert doctor.has_no_findings()


@pytest.mark.skipif(platform.machine() == "aarch64", reason="aarch64 is not another processor here")
def test_reports_library_for_another_processor(doctor, cross_compilers):
    cc, _ = cross_compilers
    library = doctor.copy_toolkit() / "lib/libcufft.so.12"
    run_command(cc, "-shared", "-xc", "-", "-o", library, input=get_library_source("cufft"))
    assert "aarch64" in doctor.expect_single_finding("library-for-other-processor", "error")["cause"]
    create_shared_library(library, get_library_source("cufft"))
    assert doctor.has_no_findings()


def test_reports_library_whose_dependency_is_not_found(doctor):
    dependency = create_shared_library(doctor.directory / "other directory/libhelper.so.3")
    cublas = doctor.cuda / "lib/libcublas.so.12"
    root = create_library(doctor.directory / "my magma", "magma", "2.7.2", needs=[dependency, cublas])
    finding = doctor.expect_single_finding("shared-library-not-found", "warning", "--magma", root)
    assert "needs libhelper.so.3, which" in finding["cause"]
    assert doctor.has_no_findings("--magma", root, LD_LIBRARY_PATH=dependency.parent)


@pytest.mark.nvcc
def test_finds_toolkit_root_through_wrapper_script(real_toolkit, tmp_path):
    root, _ = real_toolkit
    write_script(tmp_path / "bin/nvcc", f'exec {root}/bin/nvcc "$@"')
    assert inspect_toolkit(SearchLocation(tmp_path, "PATH"), platform.machine()).root.resolve() == root.resolve()
