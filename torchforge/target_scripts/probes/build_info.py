"""Import the package `sys.argv[1]` under the target Python and print its build features as one line of JSON.

A feature that the package or its release does not report is omitted.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import sys
from collections.abc import Callable
from typing import Any


def has_cudnn(package: Any) -> Any:
    # Older releases have only the public name.
    if hasattr(package._C, "_has_cudnn"):
        return package._C._has_cudnn
    return package._C.has_cudnn


def list_mapped_files() -> list[str]:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        return sorted({line[line.index("/") :].rstrip("\n") for line in maps if "/" in line})


def main() -> None:
    package = importlib.import_module(sys.argv[1])
    getters: dict[str, Callable[[], object]] = {
        "cuda": lambda: package.version.cuda,
        "architectures": lambda: package._C._cuda_getArchFlags(),
        "cudnn": lambda: has_cudnn(package),
        "cudnn_compiled": lambda: package._C._cudnn.getCompileVersion(),
        "cudnn_loaded": lambda: package._C._cudnn.getRuntimeVersion(),
        "magma": lambda: package.cuda.has_magma,
        "mkl": lambda: package._C.has_mkl,
        "lapack": lambda: package._C.has_lapack,
    }
    build_info = {}
    for name, getter in getters.items():
        with contextlib.suppress(AttributeError, RuntimeError):
            build_info[name] = getter()
    build_info["mapped_files"] = list_mapped_files()
    sys.stdout.write("\n" + json.dumps(build_info) + "\n")


if __name__ == "__main__":
    main()
