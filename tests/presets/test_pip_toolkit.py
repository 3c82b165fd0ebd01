"""A build with a CUDA toolkit in the layout of NVIDIA's pip packages."""

import shutil
from types import SimpleNamespace

import pytest
from support import ExampleProject, run_command

pytestmark = [pytest.mark.slow, pytest.mark.nvcc]


def create_pip_layout(toolkit_root, root):
    """Mirror a real toolkit in `root`, with only versioned library names in `lib` and without the driver stub."""
    (root / "bin").mkdir(parents=True)
    (root / "lib").mkdir()
    shutil.copy(toolkit_root / "bin/nvcc", root / "bin")
    sdk_root = next(toolkit_root.glob("targets/*"), toolkit_root)
    (root / "nvvm").symlink_to(toolkit_root / "nvvm")
    (root / "include").symlink_to(sdk_root / "include")
    for program in toolkit_root.glob("bin/*"):
        if program.name != "nvcc":
            (root / "bin" / program.name).symlink_to(program)
    for pattern in ("lib/libcudart.so.[0-9][0-9]", "lib/libcuda*.a"):
        for library in sdk_root.glob(pattern):
            (root / "lib" / library.name).symlink_to(library)
    return root


@pytest.fixture(scope="module")
def pip_build(tmp_path_factory, real_toolkit):
    """A project for which CMake has run twice: in `forge configure`, and in the first `forge build`."""
    directory = tmp_path_factory.mktemp("pip-toolkit")
    toolkit_root, preset_base = real_toolkit
    cuda_root = create_pip_layout(toolkit_root, directory / "site-packages/nvidia/cu13")
    project = ExampleProject.from_example(directory, "tinytorch-mid-2026")
    project.run_forge("configure", "--preset", f"{preset_base}-sm90", "--cuda", cuda_root)
    stub = project.root / f"build/{preset_base}-sm90/forge/cuda/libcuda.so"
    stub_mtime_ns = stub.stat().st_mtime_ns
    project.replace_text("CMakeLists.txt", "enable_testing()", "enable_testing() # CMake runs again.")
    stderr = project.run_forge("build").stderr
    return SimpleNamespace(project=project, cuda_root=cuda_root, stub=stub, stub_mtime_ns=stub_mtime_ns, stderr=stderr)


def test_driver_stub_has_soname_and_symbols(pip_build):
    assert "libcuda.so.1" in run_command("readelf", "-d", pip_build.stub).stdout
    assert {"cuInit", "cuMemAlloc_v2"} <= set(run_command("nm", "-D", pip_build.stub).stdout.split())


def test_second_configure_keeps_driver_stub(pip_build):
    assert pip_build.stub.stat().st_mtime_ns == pip_build.stub_mtime_ns


def test_build_warns_of_overridden_operator(pip_build):
    assert "operator-overridden" in pip_build.stderr


def test_libraries_load_from_toolkit_and_not_from_stub_directory(pip_build):
    project = pip_build.project
    assert project.evaluate_expression("_C.add([1], [2], False)") == [3]
    dynamic_sections = run_command("readelf", "-d", *project.root.glob("tinytorch/lib/*.so")).stdout
    assert f"{pip_build.cuda_root}/lib" in dynamic_sections
    assert str(pip_build.stub.parent) not in dynamic_sections
