"""forge as users install it: in a separate environment, from a wheel or a git URL, without its source tree."""

import shutil
import sys
from pathlib import Path

import pytest
from support import REPOSITORY, ExampleProject, create_venv, run_command

pytestmark = pytest.mark.slow


def create_source_repository(root):
    """Create a git repository in `root` with the files that forge's distribution consists of."""
    for name in ("torchforge", "cmake", "presets"):
        shutil.copytree(REPOSITORY / name, root / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, root)
    repository = ExampleProject(root, None)
    repository.run_git("init", "-q")
    repository.commit_all()
    return root


def install_forge(directory, requirement, *options):
    """Install `requirement` into a new virtual environment in `directory`, and return its interpreter."""
    python = create_venv(directory)
    offline_options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run_command(python, "-m", "pip", "install", *offline_options, *options, requirement)
    # The dependencies come from the test environment, and so do their programs.
    for name in ("cmake", "ninja"):
        python.with_name(name).symlink_to(Path(sys.executable).with_name(name))
    return python


def read_installed_files(python):
    package = next(python.parents[1].glob("lib/*/site-packages/torchforge"))
    files = [file for file in package.rglob("*") if file.is_file() and file.suffix != ".pyc"]
    return {file.relative_to(package): file.read_bytes() for file in files}


@pytest.fixture(scope="module")
def interpreters(tmp_path_factory):
    """The interpreter of an environment for each installation method. The source tree has been deleted."""
    directory = tmp_path_factory.mktemp("installed")
    source_root = create_source_repository(directory / "source")
    run_command(sys.executable, "-m", "build", "--no-isolation", "--outdir", directory / "dist", source_root)
    interpreters = {
        "wheel": install_forge(directory / "from-wheel", next(directory.glob("dist/*.whl"))),
        "git": install_forge(directory / "from-git", f"git+{source_root.as_uri()}", "--no-compile"),
    }
    shutil.rmtree(source_root)
    return interpreters


@pytest.mark.parametrize("method", ["wheel", "git"])
def test_installed_forge_runs_from_its_environment(interpreters, method):
    python = interpreters[method]
    location = run_command(python, "-c", "import torchforge; print(torchforge.__file__)", cwd="/").stdout
    assert location.startswith(str(python.parents[1]))
    assert "configure" in run_command(python.with_name("forge"), "--help", cwd="/").stdout


def test_git_url_installs_same_files_as_wheel(interpreters):
    assert read_installed_files(interpreters["git"]) == read_installed_files(interpreters["wheel"])


def test_installed_forge_builds_and_tests_example(interpreters, example):
    command = [interpreters["wheel"].with_name("forge"), "-C", example.root]
    run_command(*command, "configure", "--preset", "cpu", "--python", example.python, cwd="/")
    assert "3 passed" in run_command(*command, "test", "-k", "autograd", cwd="/").stdout
