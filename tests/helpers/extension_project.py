"""A small project that is built on torch, and helpers for building it with a farm and a shared cache."""

import re
import shutil

from services import TOKEN
from support import ExampleProject, create_venv, run_command, write_file

_SETUP_PY = """
import warnings
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

warnings.warn("Building halves without JPEG support")
setup(name="halves", version="1.0", packages=["halves"], cmdclass={"build_ext": BuildExtension},
      ext_modules=[CppExtension("halves._ops", ["csrc/ops.cpp"])])
"""
_OPS_CPP = """
#include <torch/library.h>
#include "divisor.h"
TORCH_LIBRARY(halves, m) { m.def("divide(int value) -> int", [](int64_t value) { return value / DIVISOR; }); }
"""
_FILES = {
    "setup.py": _SETUP_PY,
    "csrc/ops.cpp": _OPS_CPP,
    "csrc/divisor.h": "#define DIVISOR 2\n",
    "halves/__init__.py": (
        "import glob, torch\ntorch.ops.load_library(*glob.glob(glob.escape(__path__[0]) + '/_ops*.so'))\n"
    ),
    "test/test_divide.py": "import halves, torch\ndef test_divide(): assert torch.ops.halves.divide(12) == 6\n",
}


def create_extension(directory, base_python=None):
    """Create the project `halves`, with a target Python that sees the packages of `base_python`."""
    project = ExampleProject(directory / "halves", create_venv(directory / "env", base_python))
    for name, text in _FILES.items():
        write_file(project.root / name, text)
    return project


def copy_project(project, directory, base_python=None):
    """Copy the sources of `project` into `directory`, with a new target Python, as another user would have them."""
    copied_project = ExampleProject(directory / "checkout", create_venv(directory / "env", base_python))
    shutil.copytree(project.root, copied_project.root, ignore=shutil.ignore_patterns("build", ".forge", "*.so"))
    return copied_project


def get_site_packages(project):
    return next(project.python.parents[1].glob("lib/*/site-packages"))


def enable_remote_builds(project, farm, directory):
    """Select `farm` and a shared cache under `directory` in forge.toml, and return the variables that a build needs."""
    cache_directory = directory / "shared"
    cache_directory.mkdir()
    settings = f'farm = "{farm.url}"\nremote_cache = "{cache_directory}"\n[variables]\nFORGE_FARM_PATIENCE = 600\n'
    write_file(project.root / "forge.toml", settings)
    return {"FORGE_FARM_TOKEN": TOKEN}


def count_shared_cache_hits(local_cache_directory):
    statistics = run_command("ccache", "-d", local_cache_directory, "--print-stats").stdout
    return int(re.search(r"remote_storage_hit\t([0-9]+)", statistics)[1])
