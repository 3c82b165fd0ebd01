"""`--dry-run` and `--compile-only` in a checkout that is configured and has never been installed."""

import shutil

import pytest
from shared_build import ADD_KERNEL, parse_build_steps
from support import ExampleProject, write_file

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    configured_project = ExampleProject.from_example(tmp_path_factory.mktemp("configured"))
    configured_project.run_forge("configure", "--preset", "cpu")
    return configured_project


@pytest.fixture(scope="module", autouse=True)
def first_compile(project):
    """The result of the first build in `project`, which compiles a source that is relative to its directory."""
    return project.run_forge("build", "--compile-only", "AddKernel.cpp", cwd=(project.root / ADD_KERNEL).parent)


@pytest.fixture
def foreign_module(project):
    """The `__init__.py` of another tinytorch in the target Python."""
    site_packages = next(project.python.parents[1].glob("lib/*/site-packages"))
    module = write_file(site_packages / "tinytorch/__init__.py", "foreign = 1\n")
    metadata = write_file(site_packages / "tinytorch-0.0.1.dist-info/METADATA")
    yield module
    shutil.rmtree(module.parent)
    shutil.rmtree(metadata.parent)


def test_dry_run_lists_pending_steps(project):
    assert "MulKernel" in project.run_forge("build", "--dry-run").stdout


def test_compile_only_builds_one_object_and_installs_nothing(project, first_compile):
    step_names = [step.rpartition("/")[2] for step in parse_build_steps(first_compile)]
    assert step_names == ["Generating Operators.h", "AddKernel.cpp.DEFAULT.cpp.o"]
    assert not (project.root / "tinytorch/lib").exists()


def test_misspelled_target_gets_a_suggestion(project):
    assert "'tinytorch_cpu'" in project.expect_failure("build", "tinytorch_cp")


def test_cuda_source_in_a_cpu_build_suggests_a_cuda_preset(project):
    assert "CUDA preset" in project.expect_failure("build", "aten/src/ATen/native/cuda/Hooks.cu")


def test_foreign_install_blocks_only_the_installing_build(project, foreign_module):
    assert "warning: The target Python already has another" in project.run_forge("configure").stderr
    assert "pip uninstall tinytorch" in project.expect_failure("build")
    assert foreign_module.read_text() == "foreign = 1\n"
    project.run_forge("build", "--compile-only", ADD_KERNEL)
