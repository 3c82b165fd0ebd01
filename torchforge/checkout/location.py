"""Locates a checkout: a directory with `CMakeLists.txt`, `version.txt` and `<package>/csrc/stub.c`."""

import os
from pathlib import Path

from torchforge.common.errors import ForgeError
from torchforge.common.files import glob_sorted


def find_root(start: Path) -> Path:
    """Return the root of the checkout that contains `start`, with symlinks resolved. Raise ForgeError if none does."""
    start = Path(os.path.realpath(start))
    if os.path.isdir(start):
        for directory in (start, *start.parents):
            if is_checkout(directory):
                return directory
    raise _create_not_a_checkout_error(start)


def is_checkout(directory: Path) -> bool:
    return _find_package_name(directory) is not None


def get_package_name(root: Path) -> str:
    """Return the name of the checkout's Python package, such as `torch`. Raise ForgeError if `root` is no checkout."""
    package = _find_package_name(root)
    if package is None:
        raise _create_not_a_checkout_error(root)
    return package


def _find_package_name(directory: Path) -> str | None:
    if not (os.path.isfile(directory / "CMakeLists.txt") and os.path.isfile(directory / "version.txt")):
        return None
    stubs = glob_sorted(directory, "torch/csrc/stub.c") or glob_sorted(directory, "*/csrc/stub.c")
    if not stubs:
        return None
    return stubs[0].parents[1].name


def _create_not_a_checkout_error(path: Path) -> ForgeError:
    cause = f"{path} is not inside a PyTorch checkout."
    if not os.path.isdir(path):
        cause = f"{path} is not a directory."
    return ForgeError(
        "not-a-checkout",
        cause,
        evidence="A checkout has CMakeLists.txt, version.txt and torch/csrc/stub.c.",
        fix="Change to your clone of PyTorch, or name it with `forge -C DIR`.",
    )
