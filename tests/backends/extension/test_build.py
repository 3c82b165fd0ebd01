"""Builds of extension projects against a stub of torch. test_real_torch.py uses the real one."""

import re
import shutil

import pytest
from extension_project import (
    copy_project,
    count_shared_cache_hits,
    create_extension,
    enable_remote_builds,
    get_site_packages,
)
from services import count_compiles_by_worker
from support import ExampleProject, create_venv, write_file, write_script

# The attributes that forge reads from a torch without CUDA.
TORCH_STUB = """
from types import SimpleNamespace
__version__ = "2.6.0"
version = SimpleNamespace(cuda=None)
__config__ = SimpleNamespace(show=str)
_C = SimpleNamespace(_GLIBCXX_USE_CXX11_ABI=True, _dispatch_get_all_op_names=list)
"""
# It saves its CXX in the file `compiler`.
PURE_PYTHON_SETUP_PY = """
import os, pathlib, setuptools
import torch
pathlib.Path("compiler").write_text(os.environ["CXX"])
setuptools.setup(name="my-ext", version="1", packages=["ext"])
"""
# It compiles like `torch.utils.cpp_extension`: with ninja, absolute paths and Python's default -g.
NINJA_SETUP_PY = """
import os, pathlib, subprocess, sys, setuptools
import torch
if "build_ext" in sys.argv:
    rule = f"{os.environ['CXX']} -MMD -MF $out.d -g -I{torch.__path__[0]}/include -I{sys.prefix}/include -c $in -o $out"
    os.makedirs("build/temp", exist_ok=True)
    edge = f"build {os.getcwd()}/build/temp/ops.o: compile {os.getcwd()}/ops.cpp"
    pathlib.Path("build/temp/build.ninja").write_text(f"rule compile\\n  command = {rule}\\n{edge}\\n")
    subprocess.run(["ninja"], cwd="build/temp", check=True)
setuptools.setup(name="my-ext", version="1", packages=["ext"])
"""
# It builds two extension modules of two sources each, as `BuildExtension` does: with one ninja run for each module.
TWO_MODULES_SETUP_PY = """
import os, pathlib, subprocess, setuptools
import torch
from setuptools.command.build_ext import build_ext

class BuildExtension(build_ext):
    def build_extensions(self):
        self.compiler.compile = self.run_ninja
        build_ext.build_extensions(self)

    def run_ninja(self, sources, **options):
        edges = [f"build {source}.o: compile {os.path.abspath(source)}\\n" for source in sources]
        rule = f"rule compile\\n  command = {os.environ['CXX']} -c $in -o $out\\n"
        os.makedirs("build", exist_ok=True)
        pathlib.Path("build/build.ninja").write_text(rule + "".join(edges))
        subprocess.run(["ninja", "-v", "-j1"], cwd="build", check=True)

modules = [setuptools.Extension(f"ext.{name}", [f"{name}1.cpp", f"{name}2.cpp"]) for name in "ab"]
setuptools.setup(name="my-ext", version="1", packages=["ext"], ext_modules=modules,
                 cmdclass={"build_ext": BuildExtension})
"""


@pytest.fixture
def project(tmp_path):
    """A project without native code, whose target Python has the stub."""
    stub_project = ExampleProject(tmp_path / "project", create_venv(tmp_path / "env"))
    write_file(get_site_packages(stub_project) / "torch-2.6.0.dist-info/METADATA")
    write_file(get_site_packages(stub_project) / "torch/__init__.py", TORCH_STUB)
    write_file(stub_project.root / "setup.py", PURE_PYTHON_SETUP_PY)
    write_file(stub_project.root / "ext/__init__.py", "ORIGIN = 'project'")
    return stub_project


def test_companion_version_mismatch_is_rejected_before_importing_torch(tmp_path):
    project = create_extension(tmp_path)
    write_file(project.root / "torchvision/__init__.py")
    write_file(project.root / "version.txt", "0.21.0a0\n")
    write_file(get_site_packages(project) / "torch-2.13.0.dist-info/METADATA")
    assert "Check out torchvision v0.28.0, or install torch 2.6." in project.expect_failure("build")


def test_build_requires_an_installed_torch(tmp_path):
    project = create_extension(tmp_path)
    (get_site_packages(project) / "test-environment.pth").unlink()
    assert "torch-not-installed" in project.expect_failure("build")


def test_only_the_built_package_may_be_imported(project):
    # A `src` directory without importable code must not become the import root.
    write_file(project.root / "src/ext/ops.cpp")
    assert project.run_forge("run", "python", "-I", "-c", "import ext; print(ext.ORIGIN)").stdout == "project\n"
    shadowing_module = write_file(get_site_packages(project) / "ext/__init__.py", "ORIGIN = 'site-packages'")
    assert str(shadowing_module) in project.expect_failure("build")


def test_force_cuda_is_an_error_if_torch_has_no_cuda(project):
    assert "has none" in project.expect_failure("build", FORCE_CUDA=1)


@pytest.mark.parametrize(
    ("arguments", "expected_status", "expected_kind"),
    [
        (["build", "--dtypes", "float"], 2, "usage"),
        (["build", "--dry-run"], 2, "usage"),
        (["configure"], 1, "not-a-checkout"),
        (["why"], 1, "not-for-wheel"),
    ],
)
def test_command_that_needs_a_cmake_build_is_rejected(project, arguments, expected_status, expected_kind):
    result = project.run_forge(*arguments, check=False)
    assert result.returncode == expected_status
    assert f"[{expected_kind}]" in result.stderr


def test_keep_going_reports_every_failing_source_of_every_module(project):
    write_file(project.root / "setup.py", TWO_MODULES_SETUP_PY)
    sources = ["a1.cpp", "a2.cpp", "b1.cpp", "b2.cpp"]
    for source in sources:
        write_file(project.root / source, f"int value = missing_{source[:2]};\n")
    diagnoses, _, summary = project.expect_failure("build", "--keep-going").partition("The build failed for 4 files.")
    assert all(f"missing_{source[:2]}" in diagnoses for source in sources)
    assert re.findall(r"\| (.+)", summary) == sources


def test_different_compiler_with_the_same_name_changes_the_command(project, tmp_path):
    compiler_commands = set()
    for name in ("first", "second"):
        compiler = write_script(tmp_path / name / "g++", f'exec {shutil.which("g++")} "$@"')
        project.run_forge("build", CXX=compiler)
        compiler_commands.add((project.root / "compiler").read_text())
    assert len(compiler_commands) == 2


@pytest.mark.slow
def test_extension_uses_the_farm_and_the_shared_cache(project, farm, runtime_directory, tmp_path):
    write_file(project.root / "setup.py", NINJA_SETUP_PY)
    write_file(project.root / "ops.cpp", "#include <stub.h>\nint get_value() { return VALUE; }\n")
    write_file(get_site_packages(project) / "torch/include/stub.h", "#define VALUE 42\n")
    variables = enable_remote_builds(project, farm, tmp_path)
    second_project = copy_project(project, tmp_path / "second")
    shutil.copytree(get_site_packages(project), get_site_packages(second_project), dirs_exist_ok=True)

    project.run_forge("build", CCACHE_DIR=tmp_path / "first-cache", **variables)
    assert count_shared_cache_hits(tmp_path / "first-cache") == 0
    assert sum(count_compiles_by_worker(runtime_directory).values()) == 1
    second_project.run_forge("build", CCACHE_DIR=tmp_path / "second-cache", **variables)
    assert count_shared_cache_hits(tmp_path / "second-cache") == 1
    assert sum(count_compiles_by_worker(runtime_directory).values()) == 1
