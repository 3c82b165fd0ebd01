import json
import os
import platform
import shutil
from pathlib import Path
from typing import NamedTuple

import mini_torch
import pytest
from support import ExampleProject, run_command


class MiniWheel(NamedTuple):
    checkout: Path
    objects: dict
    python: Path
    """The interpreter that has the wheel installed."""


class OverlayProject(ExampleProject):
    def call_operators(self, *names, **variables):
        """Return the result of each operator for the argument 3, under `forge run`."""
        code = f"import json, torch; print(json.dumps([torch.call(name, 3) for name in {names!r}]))"
        return json.loads(self.run_forge("run", "python", "-c", code, **variables).stdout)

    def evaluate_with_torch(self, expression):
        code = f"import json, torch; print(json.dumps({expression}))"
        return json.loads(self.run_forge("run", "python", "-c", code).stdout)

    def run_with_import_hook(self, code="import torch"):
        """Run `code` with the overlay's import hook but without forge, so that nothing is rebuilt."""
        environment = {**os.environ, "PYTHONPATH": str(self.root / "build/wheel/python")}
        return run_command(self.python, "-c", code, cwd="/", env=environment, check=False)

    def get_overlaid_sources(self):
        """Return the reason for each source of the last build, by path."""
        return json.loads((self.root / "build/wheel/overlay/manifest.json").read_text())["sources"]


def copy_checkout(mini_wheel, directory):
    root = shutil.copytree(mini_wheel.checkout, directory.resolve() / "my checkout")
    return OverlayProject(root, mini_wheel.python)


@pytest.fixture(scope="session")
def mini_wheel(tmp_path_factory):
    if platform.machine() != "x86_64":
        pytest.skip("native code can be overlaid on x86-64 only")
    directory = tmp_path_factory.mktemp("mini")
    checkout = mini_torch.create_checkout(directory / "checkout").root
    objects = mini_torch.build_objects(checkout, directory)
    return MiniWheel(checkout, objects, mini_torch.install_wheel(directory / "env", checkout, objects))


@pytest.fixture
def clone(mini_wheel, tmp_path):
    """A private checkout that is not configured."""
    return copy_checkout(mini_wheel, tmp_path)


@pytest.fixture(scope="session")
def configured(mini_wheel, tmp_path_factory):
    project = copy_checkout(mini_wheel, tmp_path_factory.mktemp("shared"))
    project.run_git("status")
    project.run_forge("configure", "--preset", "wheel")
    return project


@pytest.fixture
def mini(configured):
    """The shared checkout without edits, but with earlier tests' outputs. To change settings, use `clone`."""
    configured.run_git("reset", "--hard", "v2.6.0")
    configured.run_git("clean", "-fd")
    return configured
