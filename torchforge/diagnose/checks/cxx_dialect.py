"""Determine the C++ standard of a checkout and the standard library headers that it includes."""

import re
from collections.abc import Iterator
from pathlib import Path

from torchforge.common.files import glob_sorted, read_text_if_readable
from torchforge.discovery.cache import run_cached_probe
from torchforge.resolve.plan import Plan

# Every build compiles these directories. Code for other platforms may include headers that this platform lacks.
_COMMON_DIRECTORIES = (
    "c10/core", "c10/util", "torch/headeronly/util", "aten/src/ATen", "aten/src/ATen/core", "aten/src/ATen/native",
    "aten/src/ATen/native/cpu", "torch/csrc", "torch/csrc/autograd", "torch/csrc/utils",
    "torch/csrc/inductor/aoti_runtime",
)  # fmt: skip
_CUDA_DIRECTORIES = ("c10/cuda", "aten/src/ATen/cuda", "torch/csrc/cuda")
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(?:(?P<if>if)|(?P<endif>endif)|include[ \t]*<(?P<header>[^>\n]+)>)", re.M)
_BLOCK_COMMENT = re.compile(r"^[ \t]*/\*.*?\*/", re.MULTILINE | re.DOTALL)
_STANDARD_HEADER_NAME = re.compile(r"[a-z_]+")


def get_cxx_standard(plan: Plan) -> str:
    """Return the number of the C++ standard that the build uses, such as `17`."""
    option = plan.settings.options.get("CMAKE_CXX_STANDARD")
    if option:
        return option.value
    cmake_text = read_text_if_readable(plan.checkout.root / "CMakeLists.txt")
    match = re.search(r"set\(\s*CMAKE_CXX_STANDARD\s+([0-9]+)", cmake_text)
    if match:
        return match[1]
    toolkit = plan.selection.toolkit
    if toolkit and toolkit.version < (11,):
        return "14"
    return "17"


def find_standard_headers(root: Path, *, with_cuda: bool) -> list[str]:
    """Return the C++ standard headers that the checkout at `root` includes on every platform."""
    directories = [root / name for name in _COMMON_DIRECTORIES]
    if with_cuda:
        directories += [root / name for name in _CUDA_DIRECTORIES]

    def scan_directories() -> list[str]:
        headers: set[str] = set()
        for directory in directories:
            for file in (*glob_sorted(directory, "*.h"), *glob_sorted(directory, "*.cpp")):
                headers.update(find_unconditional_includes(file))
        return sorted(filter(_STANDARD_HEADER_NAME.fullmatch, headers))

    return run_cached_probe("standard headers", [root / "CMakeLists.txt", *directories], scan_directories)


def find_unconditional_includes(file: Path) -> Iterator[str]:
    """Yield the name in each `#include <name>` of `file` that is outside all `#if` blocks and block comments."""
    depth = 0
    for directive in _DIRECTIVE.finditer(_BLOCK_COMMENT.sub("", read_text_if_readable(file))):
        if directive["if"]:
            depth += 1
        elif directive["endif"]:
            depth -= 1
        elif depth == 0:
            yield directive["header"]
