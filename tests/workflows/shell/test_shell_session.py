"""`forge shell` on the built example."""

import shutil
import sys

import pytest
from shared_build import ADD_KERNEL, create_session_build_fixture
from support import FORGE, run_command, write_file

pytestmark = pytest.mark.slow
project = create_session_build_fixture(is_up_to_date=False)

RUN_IN_TERMINAL = "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))"


@pytest.fixture
def shell_environment(project):
    return project.get_environment(**project.run_forge_json("shell")["environment"])


def test_import_builds_first_and_fails_with_the_build(project, shell_environment):
    command = [project.python, "-c", "from tinytorch import _C; print(_C.add([1], [2], False))"]
    project.replace_text(ADD_KERNEL, "+ right", "- right")
    assert run_command(*command, env=shell_environment, cwd="/").stdout == "[-1.0]\n"
    project.replace_text(ADD_KERNEL, "- right", "- wrong")
    result = run_command(*command, env=shell_environment, cwd="/", check=False)
    assert result.stdout == ""
    assert "will not let tinytorch run without your edits" in result.stderr


def test_import_builds_first_without_any_shell_variable(project, shell_environment):
    project.replace_text(ADD_KERNEL, "+ right", "- right")
    python = shutil.which("python", path=shell_environment["PATH"])
    code = "from tinytorch import _C; print(_C.add([1], [2], False))"
    assert run_command(python, "-I", "-c", code, env=project.get_environment(), cwd="/").stdout == "[-1.0]\n"


def test_import_in_another_python_is_rejected(shell_environment):
    result = run_command(sys.executable, "-c", "import tinytorch", env=shell_environment, cwd="/", check=False)
    assert "the checkout is built for" in result.stderr


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_shell_variables_override_the_users_startup_files(project, shell, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    for name in (".bashrc", ".zshrc", "fish/config.fish"):
        write_file(tmp_path / name, "export PATH=/usr/bin:/bin\nexport USER_VARIABLE=kept\nexport PS1='> '\n")
    # Without this directory, an interactive fish parses every manual page on the machine.
    (tmp_path / "fish/generated_completions").mkdir()
    path_with_shell_characters = "/it's a \\ $(directory)"
    home_variables = dict.fromkeys(["HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"], tmp_path)
    environment = project.get_environment(
        SHELL=shell, PYTHONPATH=path_with_shell_characters, TERM="dumb", **home_variables
    )
    output_path = tmp_path / "output"
    shell_input = f"sh -c 'command -v python; printenv USER_VARIABLE PYTHONPATH' > {output_path}; exit 3\n"
    command = [sys.executable, "-c", RUN_IN_TERMINAL, *FORGE, "shell"]
    result = run_command(*command, cwd=project.root, env=environment, input=shell_input, check=False)
    python, user_variable, python_path = output_path.read_text().splitlines()
    assert result.returncode == 3
    assert run_command(python, "-c", "import sys; print(sys.prefix)").stdout == f"{project.python.parents[1]}\n"
    assert user_variable == "kept"
    assert python_path.endswith(f"/site-packages:{path_with_shell_characters}")
    assert "(forge cpu)" in result.stdout
    assignments = run_command(*FORGE, "shell", "--print", cwd=project.root, env=environment).stdout
    assert run_command(shell, "-c", f"{assignments}\nprintenv PYTHONPATH", env=environment).stdout == f"{python_path}\n"
