"""The audit, on a package of real shared libraries that the real loader resolves."""

import os
import platform
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from doctor_fixture import get_kinds_and_severities, get_library_source
from support import create_shared_library, run_command, write_file

from torchforge.common.libraries import DEPENDENCY_NAMES
from torchforge.diagnose.audit import audit_build, compute_linkage_digest
from torchforge.resolve.configuration import SelectedComponent

PACKAGE_SOURCE = """import ctypes, pathlib, types
ctypes.CDLL(str(pathlib.Path(__file__).with_name("_C.abi3.so")))
version = types.SimpleNamespace(cuda="12.1")
cuda = types.SimpleNamespace(has_magma=False)
_C = types.SimpleNamespace(has_mkl=False, _has_cudnn=False, _cuda_getArchFlags=lambda: "sm_80 sm_90a compute_90")
"""


class FakeTorchPackage:
    """A package whose `_C` module links `lib/libtorch_cuda.so`, which links the configured toolkit's libcudart."""

    def __init__(self, parent_directory):
        self.root = parent_directory / "my checkout"
        self.cuda = parent_directory / "cuda"
        self.directory = write_file(self.root / "torch/__init__.py", PACKAGE_SOURCE).parent
        self.cudart = create_shared_library(self.cuda / "lib/libcudart.so.12", get_library_source("cudart"))
        create_shared_library(
            self.directory / "_C.abi3.so",
            "void Py_IncRef(void*); void f(void) { Py_IncRef(0); }",
            needs=[self.link_library(), "-Wl,-rpath,$ORIGIN/lib"],
        )
        self.configuration = SimpleNamespace(
            package="torch",
            package_directory=self.directory,
            python=SelectedComponent(platform.python_version(), Path(sys.executable), "test"),
            cuda_arch_list="8.0;9.0a+PTX",
            dependencies=dict.fromkeys(DEPENDENCY_NAMES) | {"cuda": SelectedComponent("12.1.105", self.cuda, "test")},
        )

    def link_library(self, *dependencies, source="int unused;", name="libtorch_cuda.so"):
        libraries = [self.cudart, *dependencies]
        runpath_flags = [f"-Wl,-rpath,{library.parent}" for library in libraries]
        link_arguments = [*libraries, *runpath_flags, "-Wl,--enable-new-dtags"]
        return create_shared_library(self.directory / "lib" / name, source, needs=link_arguments)

    def run_audit(self, **variables):
        environ = {**os.environ, "PYTHONPATH": str(self.root)} | {name: str(path) for name, path in variables.items()}
        return audit_build(self.configuration, environ, self.cuda)

    def get_audit_summary(self, **variables):
        return get_kinds_and_severities(self.run_audit(**variables))


@pytest.fixture
def package(tmp_path):
    return FakeTorchPackage(tmp_path)


def test_ignores_module_built_for_another_python(package):
    module = package.directory / "_C.cpython-37m-x86_64-linux-gnu.so"
    create_shared_library(module, "void missing(void); void f(void) { missing(); }")
    assert package.run_audit() == []


@pytest.mark.parametrize("name", ["libtorch_cuda.so", "libtorch_cuda_linalg.so"])
def test_reports_undefined_symbol_in_imported_or_deferred_library(package, name):
    package.link_library(source="void never_defined(void); void f(void) { never_defined(); }", name=name)
    finding = package.run_audit()[0]
    assert (finding.kind, finding.severity) == ("undefined-symbol", "error")
    assert "never_defined" in finding.evidence


def test_deferred_library_does_not_require_driver(package, tmp_path):
    driver = create_shared_library(tmp_path / "stubs/libcuda.so.1", "void cuInit(void) {}")
    package.link_library(driver, source="void cuInit(void); void f(void) { cuInit(); }", name="libcaffe2_nvrtc.so")
    driver.unlink()
    assert package.run_audit() == []


def test_reports_deleted_dependency(package, tmp_path):
    dependency = create_shared_library(tmp_path / "libdeleted.so.1")
    package.link_library(dependency)
    dependency.unlink()
    finding = package.run_audit()[0]
    assert finding.kind == "shared-library-not-found"
    assert "libdeleted.so.1" in finding.cause


def test_reports_two_cuda_runtimes(package, tmp_path):
    old_cudart = create_shared_library(tmp_path / "old/libcudart.so.10.2", get_library_source("cudart"))
    package.link_library(create_shared_library(tmp_path / "old/libnccl.so.2", needs=[old_cudart, "-Wl,-rpath,$ORIGIN"]))
    assert package.get_audit_summary() == [("two-cuda-runtimes", "error"), ("library-loaded-from-elsewhere", "error")]


def test_reports_two_openmp_runtimes_unless_one_links_to_other(package, tmp_path):
    gnu_runtime = create_shared_library(tmp_path / "libgomp-a34b3233.so.1")
    intel_runtime = create_shared_library(tmp_path / "libiomp5.so")
    package.link_library(gnu_runtime, intel_runtime)
    assert package.get_audit_summary() == [("duplicate-openmp", "warning")]
    gnu_runtime.unlink()
    gnu_runtime.symlink_to(intel_runtime)
    assert package.get_audit_summary() == []


def test_reports_dependency_loaded_from_another_directory(package, tmp_path):
    cudart = create_shared_library(tmp_path / "system/libcudart.so.12", get_library_source("cudart", "another build"))
    assert package.get_audit_summary(LD_LIBRARY_PATH=cudart.parent) == [("library-loaded-from-elsewhere", "warning")]


def test_reports_library_of_another_torch(package, tmp_path):
    library = create_shared_library(tmp_path / "wheel/libtorch_cuda.so")
    assert package.get_audit_summary(LD_LIBRARY_PATH=library.parent) == [("foreign-libtorch-on-path", "error")]


def test_identifies_dependency_by_soname(package, tmp_path):
    def create_openblas(directory):
        source = get_library_source("openblas", directory.name)
        library = create_shared_library(directory / "libopenblasp-r0.3.21.so", source, "libopenblas.so.0")
        library.with_name("libopenblas.so.0").symlink_to(library.name)
        return library

    create_openblas(tmp_path / "configured/lib")
    package.configuration.dependencies["openblas"] = SelectedComponent("0.3.21", tmp_path / "configured", "test")
    package.link_library(create_openblas(tmp_path / "system"))
    assert package.get_audit_summary() == [("library-loaded-from-elsewhere", "warning")]


@pytest.mark.parametrize(
    ("statement", "expected_cause"),
    [
        ("version.cuda = None", "CUDA as off, and the plan has 12.1"),
        ("_C._cuda_getArchFlags = lambda: 'sm_80'", "as 8.0, and the plan has 8.0;9.0"),
        ("_C.has_mkl = True", "MKL as on, and the plan has off"),
        ("cuda.has_magma = True", "MAGMA as on"),
        ("_C._has_cudnn = True", "cuDNN as on"),
        (
            "_C._cudnn = types.SimpleNamespace(getCompileVersion=lambda: (9, 5), getRuntimeVersion=lambda: (9, 1))",
            "against cuDNN 9.5 and loads the older or incompatible 9.1",
        ),
        ("raise KeyError('broken')", "`import torch` fails"),
    ],
)
def test_compares_imported_package_with_configuration(package, statement, expected_cause):
    write_file(package.directory / "__init__.py", PACKAGE_SOURCE + statement)
    [finding] = package.run_audit()
    assert finding.severity == "error"
    assert expected_cause in finding.cause


def test_linkage_digest_ignores_code_changes(package):
    digest = compute_linkage_digest(package.directory)
    package.link_library(source="int changed(void) { return 2; }")
    assert compute_linkage_digest(package.directory) == digest


def test_linkage_digest_changes_with_dependencies_and_truncation(package, tmp_path):
    digests = {compute_linkage_digest(package.directory)}
    for directory_name in ("one", "two"):
        library = package.link_library(create_shared_library(tmp_path / directory_name / "libextra.so"))
        digests.add(compute_linkage_digest(package.directory))
    # All unreadable files give the same digest.
    for size in (1000, 10, 0):
        os.truncate(library, size)
        digests.add(compute_linkage_digest(package.directory))
    assert len(digests) == 4


def test_modules_used_by_every_build_import_no_slow_module():
    code = "import sys, torchforge.diagnose.audit, torchforge.diagnose.foreign_torch; print(*sys.modules)"
    modules = run_command(sys.executable, "-c", code).stdout.split()
    assert [name for name in modules if name.startswith(("elftools", "toml", "torchforge.resolve.plan"))] == []
