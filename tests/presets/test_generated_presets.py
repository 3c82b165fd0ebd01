"""The presets that `forge configure` generates, end to end."""

import importlib.util
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
from file_times import read_modification_times
from support import REPOSITORY, ExampleProject, run_command

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def configured(tmp_path_factory):
    """A project after its first `forge configure --json -v`, with that command's output."""
    project = ExampleProject.from_example(tmp_path_factory.mktemp("configured"))
    result = project.run_forge("configure", "--json", "-v")
    return SimpleNamespace(project=project, document=json.loads(result.stdout), stderr=result.stderr)


def test_dry_run_writes_nothing(example):
    times_before = read_modification_times(example.root)
    assert example.run_forge_json("configure", "--dry-run")["cache_variables"]["USE_CUDA"] == "OFF"
    assert read_modification_times(example.root) == times_before


def test_json_output_describes_configuration(configured):
    document = configured.document
    assert document["preset"] == "auto"
    assert document["cuda_arch_list"] is None
    assert document["build_dir"] == str(configured.project.root / "build/auto")
    assert {"cuda", "cudnn", "nccl", "magma", "mkl"} <= document["dependencies"].keys()
    assert all(finding.keys() == {"kind", "severity", "cause", "evidence", "fix"} for finding in document["findings"])


def test_presets_conform_to_cmake_schema(configured):
    cmake_package = Path(importlib.util.find_spec("cmake").origin).parent
    schema = json.loads(next(cmake_package.rglob("presets/schema.json")).read_text())
    validator = jsonschema.Draft202012Validator(schema)
    presets = configured.project.read_presets()
    assert list(validator.iter_errors(presets)) == []
    assert not validator.is_valid(presets | {"buildPresets": [{"name": 1}]})


def test_second_configure_writes_nothing(configured):
    times_before = read_modification_times(configured.project.root)
    configured.project.run_forge("configure")
    assert read_modification_times(configured.project.root) == times_before


def test_verbose_output_has_runnable_cmake_command(configured):
    project = configured.project
    lines = configured.stderr.splitlines()
    (command,) = [line.removeprefix("+ ") for line in lines if line.startswith("+ ") and "--preset auto" in line]
    manifest = project.root / "build/auto/build.ninja"
    manifest.unlink()
    run_command("sh", "-c", command, cwd="/", env=project.get_environment())
    assert manifest.exists()


def test_build_leaves_git_status_clean(configured):
    configured.project.run_forge("build")
    assert configured.project.run_git("status", "--porcelain") == ""


def test_presets_build_and_test_without_forge(example):
    cmake = Path(shutil.which("cmake"))
    example.run_forge("configure", "--preset", "cpu", PYTORCH_BUILD_VERSION="7.7.7", USE_BOUNDS_CHECKS=0)
    shutil.rmtree(example.root / "build")
    environment = {"PATH": os.defpath, "CCACHE_DIR": os.environ["CCACHE_DIR"]}
    run_command(cmake, "--preset", "cpu", cwd=example.root, env=environment)
    run_command(cmake, "--build", "--preset", "cpu", cwd=example.root, env=environment)
    run_command(cmake.with_name("ctest"), "--preset", "cpu", "--no-tests=error", cwd=example.root, env=environment)
    code = "import tinytorch as t; print(t.__version__, (t.Tensor([1]) + t.Tensor([2, 3])).values)"
    assert run_command(example.python, "-c", code, cwd=example.root).stdout == "7.7.7 [3.0]\n"
    assert f"{REPOSITORY}/torchforge" not in (example.root / "build/cpu/build.ninja").read_text()
