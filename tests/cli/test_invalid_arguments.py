import pytest
from support import FORGE, ExampleProject, run_command

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return ExampleProject.from_example(tmp_path_factory.mktemp("unconfigured"))


@pytest.mark.parametrize(
    ("arguments", "expected_status", "expected_message"),
    [
        (["configure", "--preset", "cpu-degub"], 1, "'cpu-debug'"),
        (["configure", "--python", "/no/python"], 1, "python-not-found"),
        (["configure", "--python", "/bin/true"], 1, "does not run as a Python"),
        (["configure", "--preset", "cu121-sm90", "--cuda", "/no/cuda"], 1, "contains no CUDA toolkit"),
        (["configure", "-D", "CMAKE_INSTALL_PREFIX=/x"], 1, "cannot be set"),
        (["configure", "-D", "USE_CUDA"], 2, "VAR=VALUE"),
        (["-C", "/", "build"], 1, "not inside a PyTorch checkout"),
        (["biuld"], 2, "'build'"),
        (["build", "-j", "0"], 2, "positive integer"),
        (["run"], 2, "needs a command"),
    ],
)
def test_invalid_arguments_fail_without_writing(project, arguments, expected_status, expected_message):
    result = run_command(*FORGE, *arguments, cwd=project.root, env=project.get_environment(), check=False)
    assert result.returncode == expected_status
    assert expected_message in result.stderr
    assert "Traceback" not in result.stderr
    assert project.run_git("status", "--porcelain", "--ignored") == ""
