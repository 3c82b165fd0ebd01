from fake_machine import FakeMachine, create_unversioned_library, get_finding_kinds
from support import create_fake_library, create_fake_toolkit, run_command

from torchforge.presets.cmake_inputs import create_source_inputs


def test_links_mkl_statically_if_it_has_only_archives(tmp_path):
    machine = FakeMachine.from_recent_example(tmp_path)
    mkl = create_fake_library(tmp_path / "env", "mkl", "2025.1", dev_link=False)
    for library in sorted((mkl / "lib").iterdir()):
        run_command("ar", "rc", library.with_name(library.name.replace(".so.2", ".a")), library)
        library.unlink()
    variables = create_source_inputs(machine.create_plan("cpu", BLAS="MKL")).variables
    assert variables["USE_STATIC_MKL"] == "ON"
    assert variables["MKL_LIBRARIES_libmkl_core.a_LIBRARY"] == str(mkl / "lib/libmkl_core.a")
    assert get_finding_kinds(machine.create_plan("cpu", BLAS="MKL", USE_STATIC_MKL=0)) == ["library-not-found"]


def test_adds_math_libraries_of_hpc_sdk(tmp_path):
    sdk = tmp_path / "nvhpc/24.5"
    toolkit_root = create_fake_toolkit(sdk / "cuda/12.1", without=["cublas"])
    math_root = create_unversioned_library(sdk / "math_libs/12.1", "cublas_v2.h", "libcublas.so")
    for name in ("bin", "include", "lib"):
        (sdk / "cuda" / name).symlink_to(f"12.1/{name}")
    plan = FakeMachine.from_recent_example(tmp_path).create_plan(CUDA_HOME=sdk / "cuda")
    assert get_finding_kinds(plan) == []
    assert plan.selection.toolkit.root == toolkit_root
    variables = create_source_inputs(plan).variables
    assert variables["CUDA_cublas_LIBRARY"] == str(math_root / "lib/libcublas.so")
    assert variables["CMAKE_CUDA_STANDARD_INCLUDE_DIRECTORIES"] == str(math_root / "include")
