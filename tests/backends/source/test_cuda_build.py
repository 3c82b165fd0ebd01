"""Source builds of the example with a real CUDA toolkit."""

import shutil

import pytest
from shared_build import SharedBuild
from support import create_fake_library

pytestmark = [pytest.mark.slow, pytest.mark.nvcc]
CUDA_HOOKS = "aten/src/ATen/native/cuda/Hooks.cu"


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    """One checkout for all tests, so that a configure with unchanged settings skips CMake's compiler detection."""
    return SharedBuild.from_example(tmp_path_factory.mktemp("cuda"))


@pytest.fixture
def project(shared_project):
    shared_project.restore_sources("HEAD")
    return shared_project


@pytest.fixture
def cuda_arguments(real_toolkit):
    toolkit_root, preset_base = real_toolkit
    return ["--preset", f"{preset_base}-sm90", "--cuda", toolkit_root]


def get_cuda_info(project):
    return project.evaluate_expression("tinytorch.cuda_info()")


def test_kernels_compile_for_the_presets_architecture(project, cuda_arguments):
    assert project.run_forge_json("configure", *cuda_arguments, "--cudnn", "off")["cuda_arch_list"] == "9.0"
    project.run_forge("build")
    assert b"sm_90" in (project.root / "tinytorch/lib/libtinytorch_cuda.so").read_bytes()
    assert get_cuda_info(project)["runtime"] > 0


def test_edit_to_host_only_code_gets_no_stale_cache_hit(project, cuda_arguments):
    project.run_forge("configure", *cuda_arguments, "--cudnn", "off")
    project.run_forge("build")
    project.replace_text(CUDA_HOOKS, "= CUDART_VERSION", "= 4242")
    project.run_forge("build", CUDA_HOOKS, CCACHE_NODEPEND=1, CCACHE_NODIRECT=1)
    assert get_cuda_info(project)["runtime"] == 4242
    project.run_git("checkout", ".")
    assert "1 object, 1 from the cache" in project.run_forge("build").stdout
    assert get_cuda_info(project)["runtime"] != 4242


def test_cpu_preset_removes_the_cuda_library(project, cuda_arguments):
    library = project.root / "tinytorch/lib/libtinytorch_cuda.so"
    project.run_forge("configure", *cuda_arguments, "--cudnn", "off")
    project.run_forge("build")
    assert library.exists()
    project.run_forge("configure", "--preset", "cpu")
    project.run_forge("build")
    assert not library.exists()
    assert project.evaluate_expression("[tinytorch.cuda_info()['runtime'], tinytorch.version.cuda]") == [0, None]


def test_heavy_kernels_and_links_use_ninja_pools(project, cuda_arguments):
    shutil.copy(project.root / CUDA_HOOKS, project.root / "aten/src/ATen/native/cuda/GroupMM.cu")
    build_dir = project.run_forge_json("configure", *cuda_arguments, "--cudnn", "off")["build_dir"]
    edges = (project.root / build_dir / "build.ninja").read_text().split("\nbuild ")
    heavy_outputs = [edge.partition(":")[0].rpartition("/")[2] for edge in edges if "pool = forge_heavy" in edge]
    assert heavy_outputs == ["GroupMM.cu.o"]
    assert any(edge.startswith("lib/libtinytorch_cuda.so") and "pool = forge_link" in edge for edge in edges)


def test_architecture_added_by_cmake_fails_the_configure(project, cuda_arguments):
    project.replace_text("cmake/Dependencies.cmake", "IN LISTS TORCH_CUDA_ARCH_LIST", "8.0 9.0")
    assert "nvcc's flags select '80;90'" in project.expect_failure("configure", *cuda_arguments, "--cudnn", "off")


def test_changed_cudnn_root_takes_effect_without_unversioned_symlinks(project, cuda_arguments, real_toolkit, tmp_path):
    cuda_major_version = real_toolkit[1][2:4]
    for version in ("9.1.0", "9.2.0"):
        cudnn_root = create_fake_library(tmp_path / version, "cudnn", version, cuda_major_version, dev_link=False)
        configuration = project.run_forge_json("configure", *cuda_arguments, "--cudnn", cudnn_root)
        assert configuration["dependencies"]["cudnn"]["version"] == version
        project.run_forge("build")
        assert get_cuda_info(project)["cudnn"] == int(version.replace(".", ""))


def test_changed_nvcc_append_flags_get_no_stale_cache_hit(project, cuda_arguments):
    project.replace_text(CUDA_HOOKS, "= CUDART_VERSION", "= VALUE")
    for value in (1, 2):
        project.run_forge("configure", *cuda_arguments, "--cudnn", "off", "-D", f"NVCC_APPEND_FLAGS=-DVALUE={value}")
        project.run_forge("build")
        assert get_cuda_info(project)["runtime"] == value
