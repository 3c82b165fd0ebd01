"""`forge doctor` in a project that builds against a stub of an installed torch."""

import pytest
from support import ExampleProject, create_shared_library, write_file

TORCH_STUB = """
from types import SimpleNamespace
__version__ = "2.6.0"
version = SimpleNamespace(cuda="12.1")
__config__ = SimpleNamespace(show=str)
_C = SimpleNamespace(_GLIBCXX_USE_CXX11_ABI=True)
"""
CPP_EXTENSION_STUB = """
import os
CUDA_GCC_VERSIONS = {"12.1": ((6, 0, 0), (int(os.getenv("FIRST_REJECTED_GCC", 99)), 0))}
def _is_binary_build(): return True
def _get_cuda_arch_flags(): ["8.0", "9.0"].index(os.environ["TORCH_CUDA_ARCH_LIST"])
"""


@pytest.fixture
def project(doctor):
    """The `doctor` fixture with a CUDA extension project as its root."""
    write_file(doctor.site_packages / "torch-2.6.0.dist-info/METADATA")
    write_file(doctor.site_packages / "torch/__init__.py", TORCH_STUB)
    write_file(doctor.site_packages / "torch/utils/cpp_extension.py", CPP_EXTENSION_STUB)
    write_file(doctor.site_packages / "torch/include/ATen/ATen.h")
    toolkit = doctor.copy_toolkit()
    for name, header in {"cusparse": "cusparse.h", "cusolver": "cusolverDn.h"}.items():
        write_file(toolkit / "include" / header)
        create_shared_library(toolkit / f"lib/lib{name}.so")
    doctor.root = doctor.directory / "project"
    write_file(doctor.root / "setup.py", "from torch.utils import cpp_extension\n")
    write_file(doctor.root / "pyproject.toml", '[build-system]\nrequires = ["setuptools[core]", "torch", "ninja"]\n')
    write_file(doctor.root / "csrc/kernel.cu", "#include <ATen/ATen.h>\n#ifdef OLD\n#include <TH/TH.h>\n#endif\n")
    return doctor


def test_runs_checks_of_source_build(project):
    assert project.has_no_findings()
    project.expect_single_finding("compiler-flag-unknown", "error", CFLAGS="-fno-such-thing")
    other_header = write_file(project.directory / "other/cuda.h", "#define CUDA_VERSION 11080\n")
    project.expect_single_finding("headers-shadowed", "error", CPATH=other_header.parent)
    foreign_library = create_shared_library(project.directory / "libtorch/libc10.so")
    library_path = f"{project.site_packages}/torch/lib:{foreign_library.parent}"
    project.expect_single_finding("foreign-libtorch-on-path", "warning", LD_LIBRARY_PATH=library_path)
    write_file(project.cuda / "include/crt/host_config.h", "#if __GNUC__ > 5\n#error too new\n#endif\n")
    project.expect_single_finding("host-compiler-too-new", "error", CXX="g++")


def test_queries_supported_architectures_and_compilers_from_installed_torch(project):
    finding = project.expect_single_finding("gpu-arch-unknown-to-pytorch", "error", TORCH_CUDA_ARCH_LIST="8.9")
    assert "8.0, 9.0" in finding["evidence"]
    project.variables |= {"CXX": "g++", "FIRST_REJECTED_GCC": 7}
    assert "below 7.0" in project.expect_single_finding("torch-compiler-bound-too-strict", "error")["cause"]
    assert project.has_no_findings(TORCH_DONT_CHECK_COMPILER_ABI=1)


def test_reports_missing_requirements_submodules_and_headers(project):
    write_file(project.root / "csrc/old.cu", "#include <THC/THC.h>\n")
    write_file(project.root / ".gitmodules", '[submodule "cutlass"]\n\tpath = csrc/cutlass\n')
    write_file(project.root / "pyproject.toml", '[build-system]\nrequires = ["not-installed"]\n')
    ExampleProject(project.root, None).run_git("init", "-q")
    assert {finding["kind"]: finding["evidence"] for finding in project.get_findings()} == {
        "build-requirements-missing": "",
        "submodules-missing": "csrc/cutlass",
        "torch-header-missing": "THC/THC.h (csrc/old.cu)",
        "build-isolation-hides-torch": "",
    }
