"""Runs in the target Python, and prints a JSON document as the last line of its output.

describe_torch.py                               how the installed torch was built
describe_torch.py "PACKAGE..." [LIBRARY]...     what loading that extension registers
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import json
import os
import re
import sys
from typing import Any

_TRUE_VALUES = ("ON", "1", "YES", "TRUE", "Y")


def load_extension(torch: Any, packages: list[str], libraries: list[str]) -> dict[str, Any]:
    """Import `packages` and load `libraries`, and return the fields of `LoadedExtension`."""
    initial_operators = set(torch._C._dispatch_get_all_op_names())
    modules = [importlib.import_module(package) for package in packages]
    # A package may suppress the load error of its own library, so load each library explicitly.
    for library in libraries:
        ctypes.CDLL(library)
    return {
        "operators": sorted(set(torch._C._dispatch_get_all_op_names()) - initial_operators),
        # A namespace package has no file, and its portions may legitimately be in other directories.
        "module_paths": [module.__file__ for module in modules if getattr(module, "__file__", None)],
    }


def describe_torch(torch: Any) -> dict[str, Any]:
    """Return the fields of `InstalledTorch`."""
    description = {
        "package_directory": os.path.dirname(torch.__file__),
        "version": str(torch.__version__),
        "cuda_version": torch.version.cuda or "",
        "architecture_flags": "",
        "compiler_family": "clang" if re.search(r"- clang \d", torch.__config__.show()) else "gcc",
        "has_cxx11_abi": bool(torch._C._GLIBCXX_USE_CXX11_ABI),
        "supported_architectures": [],
        "compiler_version_ranges": {},
    }
    if hasattr(torch._C, "_cuda_getArchFlags"):
        description["architecture_flags"] = torch._C._cuda_getArchFlags() or ""
    if torch.version.cuda:
        cpp_extension = importlib.import_module("torch.utils.cpp_extension")
        description["compiler_version_ranges"] = get_compiler_version_ranges(cpp_extension)
        description["supported_architectures"] = find_supported_architectures(cpp_extension)
    return description


def get_compiler_version_ranges(cpp_extension: Any) -> dict[str, Any]:
    """Return the tables of accepted compiler versions by family, or none if `cpp_extension` does not enforce them."""
    if os.environ.get("TORCH_DONT_CHECK_COMPILER_ABI") in _TRUE_VALUES:
        return {}
    if not hasattr(cpp_extension, "_is_binary_build") or not cpp_extension._is_binary_build():
        return {}
    return {
        "gcc": getattr(cpp_extension, "CUDA_GCC_VERSIONS", {}),
        "clang": getattr(cpp_extension, "CUDA_CLANG_VERSIONS", {}),
    }


def find_supported_architectures(cpp_extension: Any) -> list[str]:
    """Try every plausible architecture name, because `cpp_extension` keeps its list in a local variable."""
    supported_architectures = []
    for capability in range(30, 200):
        for suffix in ("", "a", "f"):
            architecture = f"{capability // 10}.{capability % 10}{suffix}"
            os.environ["TORCH_CUDA_ARCH_LIST"] = architecture
            with contextlib.suppress(Exception):
                cpp_extension._get_cuda_arch_flags()
                supported_architectures.append(architecture)
    return supported_architectures


def main() -> None:
    torch = importlib.import_module("torch")
    arguments = sys.argv[1:]
    document = load_extension(torch, arguments[0].split(), arguments[1:]) if arguments else describe_torch(torch)
    # An import may have printed an unterminated line.
    sys.stdout.write("\n" + json.dumps(document) + "\n")


if __name__ == "__main__":
    main()
