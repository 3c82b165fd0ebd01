"""The settings and requirements that a tree's build backend declares."""

import os
import shutil
import sys
import venv

import pytest
from support import REPOSITORY, write_file

from torchforge.backends.planning import create_request, create_source_plan, read_plan_inputs
from torchforge.presets.cmake_inputs import create_source_inputs
from torchforge.settings.layer import FLAGS_SOURCE, SettingsLayer


def copy_example(directory, *overlays):
    for name in ("tinytorch", *overlays):
        shutil.copytree(REPOSITORY / "examples" / name, directory, dirs_exist_ok=True)
    return directory


def create_plan(root, defines=(), python=sys.executable, **environment):
    flags = SettingsLayer(FLAGS_SOURCE, preset="cpu", python=str(python), variables=dict(defines))
    request = create_request(root, flags, environment)
    return create_source_plan(read_plan_inputs(root, request, {**os.environ, **environment}))


@pytest.fixture
def root(tmp_path):
    return copy_example(tmp_path, "tinytorch-scikit-build", "tinytorch-declarations")


def test_declared_overrides_and_requirements_are_applied(root):
    plan = create_plan(root, {"TINY_SMALL": "1"}, TINY_CHECKED="0", TINY_EXTRA_REQUIREMENTS="absent-one>=2")
    variables = create_source_inputs(plan).variables
    assert variables["CMAKE_BUILD_TYPE"] == "MinSizeRel"
    assert variables["USE_BOUNDS_CHECKS"] == "OFF"
    assert plan.checkout.packaging.run_requirements == ("absent-one>=2",)
    assert "wheel" in plan.checkout.packaging.build_requirements


def test_user_settings_override_declared_settings(root):
    variables = create_source_inputs(create_plan(root, {"TINY_SMALL": "1"}, DEBUG="1", USE_BOUNDS_CHECKS="0")).variables
    assert variables["CMAKE_BUILD_TYPE"] == "Debug"
    assert variables["USE_BOUNDS_CHECKS"] == "OFF"


def test_backend_failure_becomes_a_finding(root):
    write_file(root / "tools/metadata/dependencies.py", "import absent_module\n")
    (finding,) = (finding for finding in create_plan(root).findings if finding.kind == "registration-failed")
    assert "absent_module" in finding.evidence


def test_interpreter_variables_are_dropped_when_forges_python_is_queried(tmp_path):
    root = copy_example(tmp_path / "tree", "tinytorch-scikit-build")
    # This environment has no scikit-build-core.
    venv.create(tmp_path / "env", symlinks=True)
    variables = create_source_inputs(create_plan(root, python=tmp_path / "env/bin/python")).variables
    assert variables["SKBUILD_PROJECT_NAME"] == "tinytorch"
    assert [name for name in variables if name.upper().startswith("PYTHON")] == ["Python_EXECUTABLE"]
