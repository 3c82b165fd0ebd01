"""`forge wheel`, end to end, for each build system."""

import re
import sys
import zipfile
from types import SimpleNamespace

import pytest
from support import ExampleProject, create_shared_library, create_venv, run_command, write_file

pytestmark = pytest.mark.slow
EXAMPLES_BY_BUILD_SYSTEM = {
    "setup.py": ("tinytorch-mid-2026",),
    "scikit-build-core": ("tinytorch-scikit-build", "tinytorch-declarations"),
}


@pytest.fixture(scope="module", params=EXAMPLES_BY_BUILD_SYSTEM)
def packed(request, tmp_path_factory):
    """A project, its wheel and the output of `forge wheel`, run with ignored and untracked files in the package."""
    directory = tmp_path_factory.mktemp("packed")
    project = ExampleProject.from_example(directory, *EXAMPLES_BY_BUILD_SYSTEM[request.param])
    write_file(project.root / ".gitignore", "/build/\ncredentials.json\nlocal_*.py\n")
    project.commit_all()
    project.run_forge("configure", "--preset", "cpu", LDFLAGS=f"-Wl,-rpath,{project.root}/build/cpu/lib")
    package_directory = project.root / "tinytorch"
    create_shared_library(package_directory / "lib/libleft_over.so")
    for name in ("credentials.json", "local_keys.py"):
        write_file(package_directory / name)
    untracked_files = [write_file(package_directory / name) for name in ("left_over.txt", "new_module.py")]
    result = project.run_forge("wheel", "-o", "../out")
    for file in untracked_files:
        file.unlink()
    (wheel,) = (directory / "out").iterdir()
    return SimpleNamespace(project=project, wheel=wheel, result=result)


def test_output_lists_omitted_files_and_external_libraries(packed):
    assert "tinytorch/left_over.txt" in packed.result.stderr
    assert "libstdc++.so.6" in packed.result.stdout


def test_file_name_has_version_and_python_tag(packed):
    tag = f"cp{sys.version_info.major}{sys.version_info.minor}"
    assert packed.wheel.name.startswith(f"tinytorch-0.1.0a0+cpu-{tag}-{tag}-linux_")


def test_wheel_has_declared_files_and_new_modules_only(packed):
    with zipfile.ZipFile(packed.wheel) as archive:
        names = [
            name for name in archive.namelist() if re.search("left_over|credentials|local_|csrc|examples|new_", name)
        ]
    assert names == ["tinytorch/csrc/runtime/model.h", "tinytorch/new_module.py"]


def test_libraries_do_not_search_checkout(packed, tmp_path):
    with zipfile.ZipFile(packed.wheel) as archive:
        archive.extractall(tmp_path)
    dynamic_sections = [run_command("readelf", "-d", library).stdout for library in tmp_path.rglob("*.so")]
    assert dynamic_sections
    assert all("$ORIGIN" in section and str(packed.project.root) not in section for section in dynamic_sections)


def test_packing_preserves_checkout_and_editable_install(packed):
    assert packed.project.evaluate_expression("_C.add([1], [2], False)") == [3]
    assert packed.project.run_git("status", "--porcelain") == ""


@pytest.mark.parametrize("packed", ["setup.py"], indirect=True)
def test_explicit_version_is_applied_without_rebuilding(packed):
    stdout = packed.project.run_forge("wheel", PYTORCH_BUILD_VERSION="1.2.3+vendor", PYTORCH_BUILD_NUMBER=2).stdout
    assert "tinytorch-1.2.3.post2+vendor-" in stdout
    assert "Building" not in stdout
    assert packed.project.run_git("status", "--porcelain") == ""


@pytest.mark.parametrize("packed", ["setup.py"], indirect=True)
def test_invalid_version_is_rejected(packed):
    assert "not a version" in packed.project.expect_failure("wheel", PYTORCH_BUILD_VERSION="newest")


def test_installed_wheel_works_without_checkout(packed, tmp_path, request):
    project = packed.project
    moved_root = project.root.rename(tmp_path / "moved")
    request.addfinalizer(lambda: moved_root.rename(project.root))
    python = create_venv(tmp_path / "fresh")
    run_command(python, "-m", "pip", "install", "--no-index", "--no-compile", packed.wheel)
    entry_points = "__import__('importlib.metadata').metadata.entry_points(group='tinytorch.distributed.backends')"
    expression = f"[tinytorch.__version__, _C.mul([2], [4], False), list({entry_points}.names)]"
    assert project.evaluate_expression(expression, python) == ["0.1.0a0+cpu", [8], ["gloo"]]
    assert str(tmp_path / "fresh") in run_command(python.with_name("tinytorchrun"), cwd="/").stdout
