import os
from types import SimpleNamespace

import pytest

from torchforge.workflows.shell import environment
from torchforge.workflows.shell.environment import compute_shell_changes, restore_outer_environment
from torchforge.workflows.shell.syntax import format_changes

OUTER_ENVIRONMENT = {"PATH": "/bin", "LD_PRELOAD": "other.so"}
BUILD_ENVIRONMENT = {"PATH": "/env/bin:/bin", "CUDA_HOME": "/cuda", "TORCH_CUDA_ARCH_LIST": "9.0"}
CONFIGURATION = SimpleNamespace(
    preset="wheel", package="torch", build_dir="/build", python=SimpleNamespace(path="/env/bin/python")
)


@pytest.fixture(autouse=True)
def _outer_environment(monkeypatch):
    monkeypatch.setattr(environment, "_restored_variables", set())
    # Replacing `os.environ` itself would expose the variables that pytest sets during a test.
    monkeypatch.setattr(environment, "os", SimpleNamespace(environ=OUTER_ENVIRONMENT, pathsep=os.pathsep))
    monkeypatch.setattr(environment, "activate_shell_python", lambda _, variables: variables | {"PYTHONPATH": "/hooks"})


def compute_changes(build_environment):
    backend = SimpleNamespace(
        root="/checkout",
        configuration=CONFIGURATION,
        get_child_environment=build_environment.copy,
        get_import_settings=lambda: SimpleNamespace(packages=["torch"]),
    )
    return compute_shell_changes(backend)


def create_shell_environment():
    return {name: value for name, value in compute_changes(BUILD_ENVIRONMENT).items() if value is not None}


def test_restoring_keeps_changes_made_inside_shell():
    shell_environment = create_shell_environment() | {"PATH": "/added:/env/bin:/bin", "TORCH_CUDA_ARCH_LIST": "8.0"}
    restore_outer_environment(shell_environment)
    assert shell_environment == OUTER_ENVIRONMENT | {"PATH": "/added:/bin", "TORCH_CUDA_ARCH_LIST": "8.0"}


def test_dotenv_format_empties_unset_variables():
    text = format_changes("dotenv", compute_changes(BUILD_ENVIRONMENT), CONFIGURATION)
    assert "CUDA_HOME='/cuda'\nLD_PRELOAD=''\n" in text


def test_nested_shell_unsets_variables_of_previous_build():
    restore_outer_environment(create_shell_environment())
    assert "unset CUDA_HOME;" in format_changes("sh", compute_changes(OUTER_ENVIRONMENT), CONFIGURATION)
