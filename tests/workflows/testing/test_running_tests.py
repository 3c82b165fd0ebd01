"""`forge test` on the built example."""

import json
import signal

import pytest
from shared_build import ADD_KERNEL, create_session_build_fixture
from support import run_command, write_file

pytestmark = pytest.mark.slow
project = create_session_build_fixture(is_up_to_date=False)
reconfigurable_project = create_session_build_fixture(is_up_to_date=False, may_reconfigure=True)
VERIFIED_TESTS_SOURCE = """
import os, pytest
from tinytorch import Tensor
is_changed = (Tensor([1]) + Tensor([2])).values == [-1]
def test_crashes_on_base(): is_changed or os._exit(3)
@pytest.mark.parametrize("expected", [True, is_changed], ids="ab")
def test_fails_on_base(expected): assert expected
def test_unaffected(): ...
def test_skipped(): pytest.skip()
"""


def read_until(process, text):
    assert any(text in line for line in process.stdout)


def test_missing_test_requirements_are_reported_before_the_build(project, tmp_path):
    write_file(project.root / "requirements.txt", "expecttest>=0.2\nlintrunner\n")
    project.replace_text(ADD_KERNEL, "+ right", "does not compile")
    assert "pip install 'expecttest>=0.2'\n" in project.expect_failure("test")
    (tmp_path / "expecttest-0.3.0.dist-info").mkdir()
    assert "pip install" not in project.expect_failure("test", PYTHONPATH=tmp_path)


def test_selection_imports_only_the_selected_files(project):
    write_file(project.root / "test/test_unrelated.py", "raise SystemExit('imported')")
    assert "3 passed" in project.run_forge("test", "-k", "autograd").stdout
    result = project.run_forge("test", "test_autograd.py::test_product_rule", cwd=project.root / "test")
    assert "1 passed" in result.stdout


def test_arguments_after_double_dash_are_passed_to_pytest(project):
    result = project.run_forge("test", "-k", "mul and not cuda", "--", "--collect-only", "-q")
    assert result.stdout.splitlines()[0] == "test/test_binary_ops.py::test_mul[cpu]"


def test_keyword_without_matches_is_an_error(project):
    assert "no-test-matches" in project.expect_failure("test", "-k", "nothing_like_it")
    result = project.run_forge("test", "test/test_autograd.py", "-k", "nothing_like_it", check=False)
    assert result.returncode == pytest.ExitCode.NO_TESTS_COLLECTED
    assert "No test ran" in result.stderr


def test_conftest_that_is_incompatible_with_pytest_is_reported(project):
    write_file(project.root / "test/conftest.py", "from _pytest.terminal import _removed_in_this_release")
    stderr = project.expect_failure("test", "-k", "autograd")
    assert "does not load under pytest" in stderr
    assert "pip install" in stderr


def test_file_with_a_custom_handler_uses_pytorchs_runner(project):
    runner = project.root / "test/run_test.py"
    handlers = 'CUSTOM_HANDLERS = {\n    "test_autograd": None,\n}\n'
    write_file(runner, f"import sys, tinytorch\n{handlers}print(*sys.argv[1:])\n")
    assert project.run_forge("test", "-k", "product").stdout == "--include test_autograd --verbose -k product\n"
    write_file(runner, f'{handlers}packages = [\n    "pytest-flakefinder",\n]\n')
    assert "pip install pytest-flakefinder" in project.expect_failure("test", "-k", "product")


def test_changed_runs_the_tests_of_edited_files(project):
    assert "Nothing has changed" in project.expect_failure("test", "--changed")
    project.replace_text("aten/src/ATen/native/cpu/MulKernel.cpp", "* right[i]", "* right[i] + 1")
    result = project.run_forge("test", "--changed", "--json", check=False)
    document = json.loads(result.stdout)
    failed_test = "test/test_binary_ops.py::test_mul[cpu]"
    assert document["failures"] == [{"test": failed_test, "reproduce": f"forge test '{failed_test}'"}]
    assert result.returncode == 1
    assert f"FAILED {failed_test}" in result.stderr
    assert [run["paths"] for run in document["runs"]] == [["test/test_binary_ops.py"]]


def test_verify_compares_edited_tests_with_the_base(project):
    assert "No test function has changed" in project.expect_failure("test", "--verify")
    project.replace_text(ADD_KERNEL, "+ right", "- right")
    write_file(project.root / "test/test_new.py", VERIFIED_TESTS_SOURCE)
    status_before = project.run_git("status", "--porcelain")
    document = project.run_forge_json("test", "--verify")
    assert document["verdicts"] == {
        "test/test_new.py::test_crashes_on_base": "fixed",
        "test/test_new.py::test_fails_on_base": "fixed",
        "test/test_new.py::test_unaffected": "already passing",
        "test/test_new.py::test_skipped": "skipped",
    }
    assert project.run_git("status", "--porcelain") == status_before


def test_dry_run_needs_no_build_and_writes_nothing(example):
    arguments = ["test", "--for", "tinytorch/autograd.py", "--dry-run"]
    assert example.run_forge_json(*arguments)["test_files"][0] == "test/test_autograd.py"
    assert "named like autograd.py" in example.run_forge(*arguments).stdout
    assert example.run_forge("test", "--for", "a", "--changed", check=False).returncode == 2
    assert example.run_git("status", "--porcelain", "--ignored") == ""


def test_watch_runs_again_after_a_save(project):
    with project.start_forge("test", "--watch", "-k", "test_add") as process:
        try:
            read_until(process, "1 passed")
            read_until(process, "Waiting for a save")
            project.replace_text(ADD_KERNEL, "+ right", "- right")
            read_until(process, "1 failed")
            read_until(process, "Waiting for a save")
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate()
    assert process.returncode == 128 + signal.SIGINT


def test_cpp_tests_require_build_test(project):
    assert "BUILD_TEST=1" in project.expect_failure("test", "--cpp")


def test_cpp_tests_build_and_run_without_the_python_module(reconfigurable_project):
    project = reconfigurable_project
    shell_environment = project.get_environment(**project.run_forge_json("shell")["environment"])
    project.run_forge("configure", "--preset", "cpu-tests")
    # The change of preset also invalidates a `forge shell` that was opened before it.
    import_result = run_command(project.python, "-c", "import tinytorch", env=shell_environment, check=False)
    assert "shell-outdated" in import_result.stderr
    stderr = project.run_forge("test", "--cpp", "aten/src/ATen/test/dispatch_test.cpp").stderr
    assert "1 passed, 0 failed" in stderr
    assert "Module.cpp" not in stderr
    assert "1 passed, 0 failed" in project.run_forge("test", "--cpp", "-k", "dispatch").stderr
    assert "no-test-matches" in project.expect_failure("test", "--cpp", "dispatch_test", "-k", "other")
    assert "Did you mean 'dispatch_test'" in project.expect_failure("test", "--cpp", "dispatch_tset")
    project.replace_text(ADD_KERNEL, "+ right", "- right")
    assert "0 passed, 1 failed" in project.expect_failure("test", "--cpp", "dispatch_test")
    project.run_forge("clean")
