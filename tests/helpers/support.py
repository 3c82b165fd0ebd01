"""Creates small real checkouts, environments and libraries for tests."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

from json_contract import assert_documented_fields

REPOSITORY = Path(__file__).resolve().parents[2]
FORGE = [sys.executable, "-m", "torchforge"]


def run_command(*command, cwd=None, env=None, check=True, **options):
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, **options)
    assert not check or result.returncode == 0, f"{command} gave {result.returncode}:\n{result.stdout}{result.stderr}"
    return result


def write_file(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def write_script(path, body):
    write_file(path, f"#!/bin/sh\n{body}\n").chmod(0o755)
    return path


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout_seconds} s"
        time.sleep(0.02)
    return result


def create_venv(directory, base_python=None):
    """Create a venv in `directory` and return its interpreter.

    By default it uses this interpreter and sees the test environment's packages (pytest, pip, scikit-build-core), so
    nothing is downloaded. With `base_python` it uses that interpreter and sees that environment's packages instead.
    """
    if base_python:
        run_command(base_python, "-m", "venv", "--without-pip", directory)
        packages = run_command(
            base_python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"
        ).stdout.strip()
    else:
        venv.create(directory, symlinks=True)
        packages = sysconfig.get_path("purelib")
    site = next(directory.glob("lib/python*/site-packages"))
    (site / "test-environment.pth").write_text(packages + "\n")
    return directory / "bin/python"


class ExampleProject:
    """A git checkout with its own target Python."""

    def __init__(self, root, python):
        self.root = root
        self.python = python

    @classmethod
    def from_example(cls, directory, *overlays, name="tinytorch"):
        root = directory / name
        for source in ("tinytorch", *overlays):
            shutil.copytree(REPOSITORY / "examples" / source, root, dirs_exist_ok=True)
        project = cls(root, create_venv(directory / "env"))
        project.run_git("init", "-q", "-b", "main")
        project.commit_all()
        return project

    def get_environment(self, **variables):
        return {**os.environ, "VIRTUAL_ENV": str(self.python.parents[1]), **{k: str(v) for k, v in variables.items()}}

    def run_forge(self, *arguments, check=True, cwd=None, **variables):
        result = run_command(
            *FORGE, *arguments, cwd=cwd or self.root, env=self.get_environment(**variables), check=check
        )
        assert "Traceback" not in result.stderr or arguments[0] in ("run", "test"), result.stderr
        return result

    def start_forge(self, *arguments, **variables):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
        # A shell's background job ignores Ctrl-C, and its children would inherit that.
        options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen([*FORGE, *arguments], cwd=self.root, env=self.get_environment(**variables), **options)

    def run_forge_json(self, *arguments, check=True, **variables):
        """Run forge with `--json`, check the document against the documented fields, and return it."""
        result = self.run_forge(arguments[0], "--json", *arguments[1:], check=check, **variables)
        document = json.loads(result.stdout)
        assert_documented_fields(arguments, document, is_success=result.returncode == 0)
        return document

    def expect_failure(self, *arguments, **variables):
        """Run forge, assert that it exits with status 1, and return its stderr."""
        result = self.run_forge(*arguments, check=False, **variables)
        assert result.returncode == 1, result.stdout + result.stderr
        return result.stderr

    def evaluate_expression(self, expression, python=None):
        """Evaluate `expression` in the target Python, outside the checkout and without forge."""
        code = f"import json, tinytorch; from tinytorch import Tensor, _C; print(json.dumps({expression}))"
        return json.loads(run_command(python or self.python, "-c", code, cwd="/").stdout)

    def replace_text(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        (self.root / name).write_text(text.replace(old, new))

    def run_git(self, *arguments):
        return run_command(
            "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments, cwd=self.root
        ).stdout

    def commit_all(self):
        self.run_git("add", "-A")
        self.run_git("commit", "-q", "--allow-empty", "-m", "test")

    def read_presets(self, name="CMakePresets.json"):
        return json.loads((self.root / name).read_text())


def create_shared_library(path, source="int unused;", soname=None, needs=()):
    """Compile `source` into the shared library `path`, with the libraries `needs` in DT_NEEDED."""
    path.parent.mkdir(parents=True, exist_ok=True)
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{soname or path.name}", "-Wl,--no-as-needed"]
    run_command("cc", *flags, "-x", "c", "-", "-x", "none", *needs, "-o", path, input=source)
    return path


def create_fake_toolkit(
    root, version="12.1.105", targets="50 60 70 75 80 86 87 89 90", max_gcc=99, sdk_subdirectory="", without=()
):
    """Create a stub CUDA toolkit in `root`. Its nvcc prints its version and architectures, and compiles nothing."""
    major, minor = map(int, version.split(".")[:2])
    codes = "".join(f"sm_{target}\\n" for target in targets.split())
    banner = f"Cuda compilation tools, release {major}.{minor}, V{version}"
    write_script(root / "bin/nvcc", f'case $1 in --version) echo "{banner}";; --list-gpu-code) printf "{codes}";; esac')
    sdk = root / sdk_subdirectory
    write_file(sdk / "include/cuda.h", f"#define CUDA_VERSION {major * 1000 + minor * 10}\n")
    # Whatever Clang the machine has is too new as well.
    limits = f"#if __GNUC__ > {max_gcc}\n#error too new\n#endif\n"
    limits += f"#if (__clang_major__ >= {max_gcc})\n#error -- unsupported clang version!\n#endif\n"
    write_file(sdk / "include/crt/host_config.h", limits)
    headers = {"cudart": "cuda_runtime_api.h", "cublas": "cublas_v2.h", "cufft": "cufft.h"}
    for name in headers.keys() - set(without):
        write_file(sdk / "include" / headers[name])
        create_shared_library(sdk / f"lib/lib{name}.so.{major}", "int cudaMalloc, cublasCreate_v2, cufftCreate;")
    return root


def create_fake_library(root, name, version, cuda=None, lib="lib", include="include", dev_link=True):
    """Create headers and an ELF library in `root` with the version information of the library `name`."""
    numbers = version.split(".")
    header, version_header, macros = {
        "cudnn": ("cudnn.h", "cudnn_version.h", "CUDNN_MAJOR CUDNN_MINOR CUDNN_PATCHLEVEL"),
        "nccl": ("nccl.h", "nccl.h", "NCCL_MAJOR NCCL_MINOR NCCL_PATCH"),
        "magma": ("magma.h", "magma_types.h", "MAGMA_VERSION_MAJOR MAGMA_VERSION_MINOR MAGMA_VERSION_MICRO"),
        "mkl": ("mkl_cblas.h", "mkl_version.h", "__INTEL_MKL__ __INTEL_MKL_UPDATE__"),
        "openblas": ("openblas_config.h", "openblas_config.h", ""),
    }[name]
    write_file(
        root / include / header, '#ifdef __cplusplus\nextern "C"\n#endif\nunsigned long cudnnGetVersion(void);\n'
    )
    defines = "".join(f"#define {macro} {number}\n" for macro, number in zip(macros.split(), numbers, strict=False))
    write_file(root / include / version_header, defines or f'#define OPENBLAS_VERSION " OpenBLAS {version} "\n')
    embedded_text = (
        f"NCCL version {version}+cuda{cuda}" if name == "nccl" else f"libcublas.so.{cuda.split('.')[0]}" if cuda else ""
    )
    source = f'const char embedded[] = "{embedded_text}";'
    source += f" unsigned long cudnnGetVersion(void) {{ return {''.join(numbers)}; }}"
    source += " void cudnnCreate(void) {}"
    for part in ("mkl_core", "mkl_intel_lp64", "mkl_gnu_thread") if name == "mkl" else (name,):
        library = create_shared_library(root / lib / f"lib{part}.so.{2 if name == 'mkl' else numbers[0]}", source)
        if dev_link:
            (root / lib / f"lib{part}.so").symlink_to(library.name)
    return root


def create_pytorch_skeleton(root, version="2.6.0a0", cmake=""):
    """Create a PyTorch-like tree in `root` that is sufficient to resolve a plan, but not to build."""
    write_file(root / "version.txt", version + "\n")
    write_file(root / "torch/csrc/stub.c")
    options = "".join(
        f'option({name} "" ON)\n' for name in ("USE_CUDA", "USE_CUDNN", "USE_NCCL", "USE_MAGMA", "BUILD_TEST")
    )
    write_file(
        root / "CMakeLists.txt",
        f"cmake_minimum_required(VERSION 3.18)\n{options}"
        "set(known MKL OpenBLAS CUDA::cublas CUDA::cufft CXX_AVX512_FOUND)\n"
        'if(CUDA_VERSION VERSION_LESS 11.0)\n  message(FATAL_ERROR "old")\nendif()\n'
        'if(CUDNN_VERSION VERSION_LESS "8.1.0")\n  message(FATAL_ERROR "old")\nendif()\n'
        + (cmake or 'message("${Python_EXECUTABLE}")\n'),
    )
    return root
