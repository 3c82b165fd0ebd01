"""Locate the debuggers and binary utilities that match a build's toolchain."""

import os
import shutil

from torchforge.common.errors import ForgeError
from torchforge.discovery.toolchains import find_cuda_program
from torchforge.resolve.configuration import Configuration
from torchforge.tools.process import run_captured


def require_cuda_program(configuration: Configuration, name: str) -> str:
    """Return the path of the CUDA program `name`, preferring the build's toolkit. Raise ForgeError if it is missing."""
    toolkit = configuration.dependencies["cuda"]
    program = find_cuda_program(name, toolkit.path if toolkit else None, os.environ)
    if program:
        return str(program)
    fix = "Run `forge setup`, which installs it."
    if name == "cuda-gdb":
        fix = "Install it with NVIDIA's CUDA toolkit."
    raise ForgeError("tool-missing", f"{name} is neither in the build's toolkit nor on PATH.", fix=fix)


def require_binutils_program(configuration: Configuration, name: str) -> str:
    """Return the path of the binutils program `name`. Raise ForgeError if it is missing."""
    candidates = [name]
    compiler = configuration.compiler
    if compiler:
        # A conda compiler comes with its own binutils, whose names start with the compiler's target triple.
        reported_by_compiler = run_captured([compiler.path, f"-print-prog-name={name}"]).stdout.strip()
        target_prefix = str(compiler.path).rpartition("-")[0]
        candidates = [reported_by_compiler, name, f"{target_prefix}-{name}"]
    for candidate in filter(None, candidates):
        program = shutil.which(candidate)
        if program:
            return program
    raise ForgeError("tool-missing", f"{name} is not on PATH.", fix="Install binutils.")
