"""Checkouts at unusual paths, and checkouts that are copied or moved after a build."""

import pytest
from file_times import read_modification_times
from support import ExampleProject, create_venv, run_command

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    project = ExampleProject.from_example(tmp_path_factory.mktemp("original"))
    project.run_forge("configure", "--preset", "cpu")
    project.run_forge("build")
    return project


def test_copied_checkout_does_not_modify_original(original, tmp_path):
    copy_root = tmp_path / "copy"
    run_command("cp", "-a", original.root, copy_root)
    times_before = read_modification_times(original.root)
    assert "other-torch-installed" in ExampleProject(copy_root, original.python).expect_failure("build")

    copy = ExampleProject(copy_root, create_venv(tmp_path / "second"))
    copy.replace_text("aten/src/ATen/native/cpu/AddKernel.cpp", "+ right", "- right")
    copy.run_forge("configure")
    copy.run_forge("build")
    assert copy.evaluate_expression("_C.add([1], [2], False)") == [-1]
    copy.run_forge("clean", "--all")
    assert read_modification_times(original.root) == times_before
    assert original.evaluate_expression("_C.add([1], [2], False)") == [3]


def test_moved_checkout_is_reconfigured(original, tmp_path):
    # The fixture follows the move, so it stays usable for the other tests.
    original.root = original.root.rename(tmp_path / "moved")
    original.run_forge("build")
    assert original.evaluate_expression("tinytorch.__path__[0]") == str(tmp_path / "moved/tinytorch")


def test_path_with_spaces_dollar_and_accents_builds_incrementally(tmp_path):
    project = ExampleProject.from_example(tmp_path / "my $unset d\u00e9j\u00e0 vu")
    project.run_forge("build")
    project.replace_text("aten/src/ATen/native/native_functions.yaml", "- func: mul", "- func: mul\n- func: div")
    project.run_forge("build")
    assert project.evaluate_expression("hasattr(_C, 'div')")
    assert "up to date" in project.run_forge("build").stdout
    assert str(project.root) in run_command(project.python.with_name("tinytorchrun")).stdout


def test_path_with_semicolon_is_rejected(tmp_path):
    assert "';'" in ExampleProject.from_example(tmp_path, name="a;b").expect_failure("configure")
