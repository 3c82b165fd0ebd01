"""Runs the code that supports the target Python under Python 3.9, the oldest that PyTorch 2.6 accepts.

FORGE_OLDEST_PYTHON names that interpreter. `.ci/run` installs one from conda-forge.
"""

import tomllib
from pathlib import Path

import pytest
from support import REPOSITORY, ExampleProject, create_venv, run_command

# A script is compiled, since importing it would run it or need torch.
CHECK_MODULES = """
import importlib, pathlib, sys
for path in sys.argv[1:]:
    if "target_scripts" in path or "/support/" in path:
        compile(pathlib.Path(path).read_text(), path, "exec")
    else:
        importlib.import_module(path.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
"""


@pytest.fixture(scope="module")
def oldest_python(host_environment):
    if "FORGE_OLDEST_PYTHON" not in host_environment:
        pytest.skip("FORGE_OLDEST_PYTHON is not set")
    python = Path(host_environment["FORGE_OLDEST_PYTHON"])
    assert run_command(python, "--version").stdout.startswith("Python 3.9.")
    return python


def list_pinned_modules():
    """Return the modules that ruff holds to Python 3.9."""
    pins = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["ruff"]["per-file-target-version"]
    paths = []
    for pattern, version in pins.items():
        if version == "py39":
            prefix, _, alternatives = pattern.removesuffix("}").partition("{")
            paths += [path for ending in alternatives.split(",") for path in REPOSITORY.glob(prefix + ending)]
    return sorted(str(path.relative_to(REPOSITORY)) for path in paths if path.suffix == ".py")


def test_pinned_modules_load_with_only_the_standard_library(oldest_python):
    modules = list_pinned_modules()
    assert "torchforge/backends/overlay/engine/driver.py" in modules
    run_command(oldest_python, "-B", "-S", "-c", CHECK_MODULES, *modules, cwd=REPOSITORY)


@pytest.mark.slow
def test_source_build_applies_an_edit(oldest_python, tmp_path):
    example = ExampleProject.from_example(tmp_path)
    example.python = create_venv(tmp_path / "oldest", oldest_python)
    example.run_forge("configure", "--preset", "cpu")
    example.run_forge("build")
    example.replace_text("aten/src/ATen/native/cpu/AddKernel.cpp", "left[i] + right[i]", "left[i] * right[i]")
    example.run_forge("build")
    assert example.evaluate_expression("_C.add([2.0], [3.0], False)") == [6.0]
