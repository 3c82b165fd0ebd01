"""A valid PyTorch-like checkout with its own Python and CUDA toolkit, for tests that introduce one problem.

To use the `doctor` fixture in a directory, put this in its `conftest.py` or in the test module:

    from doctor_fixture import doctor, shared_toolkit  # noqa: F401
"""

import contextlib
import io
import json
import os
import shutil
import signal
import sys
from typing import NamedTuple
from unittest import mock

import pytest
from support import (
    create_fake_library,
    create_fake_toolkit,
    create_pytorch_skeleton,
    create_shared_library,
    create_venv,
    run_command,
    write_file,
    write_script,
)

from torchforge.backends.planning import create_request, create_source_plan, read_plan_inputs
from torchforge.cli import main
from torchforge.settings.layer import FLAGS_SOURCE, SettingsLayer

IDENTIFYING_SYMBOLS = {
    "cudart": "cudaMalloc",
    "cublas": "cublasCreate_v2",
    "cublasLt": "cublasLtCreate",
    "cufft": "cufftCreate",
    "cudnn": "cudnnCreate",
    "nccl": "ncclAllReduce",
    "magma": "magma_init",
    "mkl_intel_lp64": "cblas_sgemm",
}
# These depend on the machine that runs the tests.
IGNORED_FINDINGS = {("disk-full", "warning"), ("no-gpu", "note")}


class ForgeResult(NamedTuple):
    status: int
    stdout: str
    stderr: str


def get_library_source(name, embedded_text=""):
    """Return C code that defines the symbol by which forge identifies the library `name`."""
    return f'const char text[] = "{embedded_text}"; void {IDENTIFYING_SYMBOLS.get(name, name)}(void) {{}}'


def create_static_library(path, source):
    path.unlink(missing_ok=True)
    object_file = path.with_suffix(".o")
    run_command("cc", "-c", "-xc", "-", "-o", object_file, input=source)
    run_command("ar", "rcs", path, object_file)
    return path


def create_toolkit(root, version="12.1.105", **options):
    create_fake_toolkit(root, version, **options)
    major_version = version.partition(".")[0]
    for name in ("cudart", "cublas", "cufft"):
        create_shared_library(root / f"lib/lib{name}.so.{major_version}", get_library_source(name))
    return root


def create_library(root, name, version, cuda="12.1", needs=()):
    """Create an installation of the library `name` whose binary indicates that it was built for `cuda`."""
    create_fake_library(root, name, version)
    embedded_text = f"libcublas.so.{cuda.partition('.')[0]}"
    if name == "nccl":
        embedded_text = f"NCCL version {version}+cuda{cuda}"
    path = root / f"lib/lib{name}.so.{version.partition('.')[0]}"
    create_shared_library(path, get_library_source(name, embedded_text), needs=needs)
    return root


def create_mkl(root, header_date=20240823, library_date=20240823):
    macros = {"__INTEL_MKL__": header_date // 10000, "__INTEL_MKL_UPDATE__": 2, "__INTEL_MKL_BUILD_DATE": header_date}
    write_file(root / "include/mkl_version.h", "".join(f"#define {name} {value}\n" for name, value in macros.items()))
    write_file(root / "include/mkl_cblas.h")
    for name in ("mkl_core", "mkl_intel_lp64"):
        create_shared_library(root / f"lib/lib{name}.so.2", get_library_source(name, f"\\000{library_date}"))
    return root


def create_torch_package(parent_directory):
    """Create the files by which forge recognizes a torch package, and return `parent_directory`."""
    write_file(parent_directory / "torch/__init__.py")
    create_shared_library(parent_directory / "torch/lib/libc10.so")
    return parent_directory


def run_forge_in_process(*arguments, **variables):
    """Run forge with the environment `variables` in this process, which is several times faster than a subprocess."""
    stdout = io.StringIO()
    stderr = io.StringIO()
    signal_handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    with _patch_environment(variables), contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        status = main(list(map(str, arguments)))
    for number, handler in signal_handlers.items():
        signal.signal(number, handler)
    return ForgeResult(status, stdout.getvalue(), stderr.getvalue())


def extract_fix_command(finding):
    """Return the shell command after "Run: " or "run: " in the fix of the JSON `finding`."""
    return finding["fix"].partition("un: ")[2]


def get_kinds_and_severities(findings):
    return [(finding.kind, finding.severity) for finding in findings]


def _patch_environment(variables):
    string_values = {name: str(value) for name, value in variables.items()}
    return mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": "", **string_values})


class DoctorFixture:
    """A checkout under `directory`, for which `forge doctor` reports nothing with the environment `variables`."""

    def __init__(self, directory, cuda):
        self.directory = directory
        self.cuda = cuda
        self.root = create_pytorch_skeleton(directory / "pytorch")
        self.python = create_venv(directory / "env")
        self.site_packages = next(directory.glob("env/lib/python*/site-packages"))
        self.variables = {
            "VIRTUAL_ENV": directory / "env",
            "CUDA_HOME": cuda,
            "TORCH_CUDA_ARCH_LIST": "9.0",
            "BLAS": "Eigen",
            "MAX_JOBS": "1",
            "USE_CCACHE": "0",
            "USE_CUDNN": "0",
            "USE_MAGMA": "0",
            "USE_NCCL": "0",
        }
        # The target Python is a venv of the interpreter that runs the tests, whichever version that is.
        self.declare_python_support(f"{sys.version_info.major}.{sys.version_info.minor}")
        self.declare_options("USE_CCACHE")

    def declare_python_support(self, *versions):
        classifiers = [f"Programming Language :: Python :: {version}" for version in versions]
        write_file(self.root / "pyproject.toml", f"[project]\nclassifiers = {json.dumps(classifiers)}\n")

    def declare_options(self, *names):
        with (self.root / "CMakeLists.txt").open("a") as file:
            file.writelines(f'option({name} "" ON)\n' for name in names)

    def copy_toolkit(self):
        """Switch to a private copy of the toolkit, which the test may modify, and return its root."""
        self.cuda = shutil.copytree(self.cuda, self.directory / "cuda", symlinks=True)
        self.variables["CUDA_HOME"] = self.cuda
        return self.cuda

    def wrap_nvcc(self, shell_code):
        """Make nvcc, in a private copy of the toolkit, run `shell_code` first."""
        nvcc = self.copy_toolkit() / "bin/nvcc"
        original_nvcc = shutil.copy(nvcc, nvcc.with_name("original-nvcc"))
        write_script(nvcc, f'{shell_code}\nexec {original_nvcc} "$@"')

    def get_findings(self, *arguments, cwd=None, **variables):
        """Run `forge doctor` in `cwd` (by default the checkout) and return its JSON findings."""
        command = ("-C", cwd or self.root, "doctor", "--json", *arguments)
        result = run_forge_in_process(*command, **self.variables | variables)
        findings = json.loads(result.stdout)["findings"]
        assert result.status == int(any(finding["severity"] == "error" for finding in findings))
        return [finding for finding in findings if (finding["kind"], finding["severity"]) not in IGNORED_FINDINGS]

    def expect_single_finding(self, kind, severity, *arguments, **variables):
        findings = self.get_findings(*arguments, **variables)
        assert [(finding["kind"], finding["severity"]) for finding in findings] == [(kind, severity)], findings
        return findings[0]

    def has_no_findings(self, *arguments, **variables):
        findings = self.get_findings(*arguments, **variables)
        # Asserting here puts the findings into the failure message.
        assert not findings, findings
        return True

    def create_plan(self, **variables):
        with _patch_environment(self.variables | variables):
            request = create_request(self.root, SettingsLayer(FLAGS_SOURCE), os.environ)
            return create_source_plan(read_plan_inputs(self.root, request, os.environ))


@pytest.fixture(scope="session")
def shared_toolkit(tmp_path_factory):
    """Tests share one toolkit, and with it forge's cached probes of that toolkit."""
    return create_toolkit(tmp_path_factory.mktemp("cuda"))


@pytest.fixture
def doctor(tmp_path, shared_toolkit):
    return DoctorFixture(tmp_path, shared_toolkit)
