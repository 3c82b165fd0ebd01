import pytest
from support import create_shared_library, run_command, write_file

from torchforge.discovery.binaries import read_binary_info


def test_reads_cuda_version_from_linked_runtime(tmp_path):
    cudart = create_shared_library(tmp_path / "libcudart.so.10.2")
    library = create_shared_library(tmp_path / "libmagma.so", needs=[cudart])
    assert read_binary_info(library).cuda_version == (10,)


def test_reads_versions_from_nccl_banner(tmp_path):
    library = create_shared_library(tmp_path / "libnccl.so", 'const char v[] = "NCCL version 2.14.3+cuda11.8";')
    info = read_binary_info(library)
    assert info.cuda_version == (11, 8)
    assert info.nccl_version == (2, 14, 3)
    assert read_binary_info(library) == info, "the cached result differs"


def test_library_without_cuda_has_no_cuda_version(tmp_path):
    assert read_binary_info(create_shared_library(tmp_path / "libplain.so")).cuda_version == ()


def test_text_file_is_not_a_binary(tmp_path):
    assert read_binary_info(write_file(tmp_path / "libtext.so", "not a library")) is None


@pytest.mark.nvcc
@pytest.mark.parametrize("output_flag", ["-shared", "-lib"])
def test_reads_cuda_version_from_device_code(tmp_path, real_toolkit, output_flag):
    root, preset_base = real_toolkit
    source = write_file(tmp_path / "k.cu", "__global__ void k(float* x) { *x = 1; }")
    run_command(root / "bin/nvcc", "-arch=sm_90", output_flag, "-Xcompiler=-fPIC", source, "-o", tmp_path / "library")
    info = read_binary_info(tmp_path / "library")
    assert info.cuda_version[0] == int(preset_base[2:4])
    assert info.cuda_evidence == "its device code says so"
