"""Builds a small extension against the real torch of the interpreter in FORGE_WHEEL_PYTHON."""

import os
import sysconfig
import zipfile

import pytest
from extension_project import (
    copy_project,
    count_shared_cache_hits,
    create_extension,
    enable_remote_builds,
    get_site_packages,
)
from services import count_compiles_by_worker
from support import run_command, write_file

from torchforge.discovery.binaries import read_binary_info

pytestmark = pytest.mark.real_tree
PRINT_QUOTIENT = "import halves, torch; print(torch.ops.halves.divide(12))"


@pytest.fixture
def wheel_python(host_environment):
    """The interpreter that has a stock torch wheel. Its version may differ from that of forge's interpreter."""
    if "FORGE_WHEEL_PYTHON" not in host_environment:
        pytest.skip("set FORGE_WHEEL_PYTHON to a Python that has torch")
    return host_environment["FORGE_WHEEL_PYTHON"]


def test_extension_builds_runs_tests_and_packs_a_wheel(wheel_python, tmp_path):
    project = create_extension(tmp_path, wheel_python)
    result = project.run_forge("test", "-k", "divide")
    assert "1 passed" in result.stdout
    assert "1 native module and 1 operator load" in result.stderr
    assert "libjpeg-dev" in result.stderr

    project.replace_text("csrc/divisor.h", "2", "3")
    assert project.run_forge("run", "python", "-c", PRINT_QUOTIENT).stdout == "4\n"
    assert run_command(project.python, "-c", PRINT_QUOTIENT, cwd="/").stdout == "4\n"

    cache_tag = run_command(project.python, "-c", "import sys; print(sys.implementation.cache_tag)").stdout.strip()
    write_file(project.root / f"build/lib.{sysconfig.get_platform()}-{cache_tag}/halves/deleted.py")
    document = project.run_forge_json("wheel")
    with zipfile.ZipFile(document["wheel"]) as wheel:
        assert "halves/deleted.py" not in wheel.namelist()
    assert os.path.basename(document["wheel"]).startswith("halves-1.0-cp")
    assert "libtorch_cpu.so" in document["outside_libraries"]


@pytest.mark.thorough
def test_cuda_extension_uses_the_farm_and_the_shared_cache(
    wheel_python, host_environment, farm, runtime_directory, tmp_path
):
    if "CUDA_HOME" not in host_environment:
        pytest.skip("set CUDA_HOME to a toolkit for that torch")
    project = create_extension(tmp_path, wheel_python)
    project.replace_text("setup.py", "CppExtension", "CUDAExtension")
    project.replace_text("setup.py", '"csrc/ops.cpp"', '"csrc/ops.cpp", "csrc/kernel.cu"')
    kernel_source = '#include "divisor.h"\n__global__ void divide(int* x) { *x /= DIVISOR; }\n'
    write_file(project.root / "csrc/kernel.cu", kernel_source)
    variables = enable_remote_builds(project, farm, tmp_path)
    variables |= {"CUDA_HOME": host_environment["CUDA_HOME"], "TORCH_CUDA_ARCH_LIST": "9.0", "MAX_JOBS": 1}
    assert "[farm-" not in project.run_forge("build", CCACHE_DIR=tmp_path / "first-cache", **variables).stderr
    remote_compile_count = sum(count_compiles_by_worker(runtime_directory).values())
    assert remote_compile_count >= 2

    # The second user has torch at another path too.
    second_project = copy_project(project, tmp_path / "second", wheel_python)
    second_site_packages = get_site_packages(second_project)
    wheel_site_packages = (get_site_packages(project) / "test-environment.pth").read_text().strip()
    (second_site_packages / "torch").symlink_to(f"{wheel_site_packages}/torch")
    (second_site_packages / "nvidia").symlink_to((second_site_packages / "torch").resolve().with_name("nvidia"))
    variables["CCACHE_DIR"] = tmp_path / "second-cache"
    second_project.run_forge("build", **variables)
    assert count_shared_cache_hits(variables["CCACHE_DIR"]) == 2
    assert sum(count_compiles_by_worker(runtime_directory).values()) == remote_compile_count
    native_module = next(second_project.root.glob("halves/_ops*.so"))
    assert read_binary_info(native_module).cuda_evidence == "its device code says so"
    assert "code=sm_90" in (second_project.root / ".forge/build.log").read_text()
    second_project.replace_text("csrc/divisor.h", "2", "3")
    assert second_project.run_forge("run", "python", "-c", PRINT_QUOTIENT, **variables).stdout == "4\n"
