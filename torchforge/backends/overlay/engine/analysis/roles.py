"""Classifies the files of a checkout by how the wheel's build uses them, from their paths alone."""

from __future__ import annotations

from enum import Enum, auto
from functools import cache

from torchforge.backends.overlay.engine import torch_layout


class Role(Enum):
    NONE = auto()
    """The file is not part of the wheel."""
    LIVE = auto()
    """The file belongs to a Python package and is loaded from the checkout, so an edit needs no build."""
    OTHER_BACKEND = auto()
    """Only a backend that the wheel does not have uses the file."""
    SOURCE = auto()
    HEADER = auto()
    BUILD_FILE = auto()
    """A CMake file or a `.bzl` source list."""
    HEADER_ONLY_SUBMODULE = auto()
    """Third-party code that reaches the wheel only through the sources that include it."""
    THIRD_PARTY = auto()
    """Third-party code that is compiled into the wheel."""
    FIXED_INPUT = auto()
    """An input of generated files that an overlay cannot regenerate."""
    SEPARATE_PROGRAM = auto()
    """The source of an executable outside torch's libraries."""


@cache
def get_role(path: str) -> Role:
    """Return the role of the checkout-relative `path`. Whatever it is, a source or generator may also read the file."""
    top_directory = path.partition("/")[0]
    is_native = path.startswith(torch_layout.NATIVE_DIRECTORIES)
    is_python = not is_native and top_directory in torch_layout.PYTHON_PACKAGES
    if top_directory not in torch_layout.WATCHED_PATHS or torch_layout.IRRELEVANT_FILE.search(path):
        return Role.NONE
    if is_native and torch_layout.GENERATOR_TEMPLATE.search(path):
        return Role.NONE
    if path.startswith(torch_layout.THIRD_PARTY_PREFIXES):
        return _get_third_party_role(path)
    if torch_layout.BUILD_FILE.search(path):
        return Role.BUILD_FILE
    if is_native and torch_layout.OTHER_BACKEND.search(path):
        return Role.OTHER_BACKEND
    if torch_layout.FIXED_INPUT.search(path) and not is_python:
        return Role.FIXED_INPUT
    if torch_layout.SEPARATE_PROGRAM.search(path):
        return Role.SEPARATE_PROGRAM
    if is_native and path.endswith(torch_layout.SOURCE_SUFFIXES):
        return Role.SOURCE
    # A header directly in a top-level directory, such as torch/library.h, is outside the native directories.
    if path.endswith(torch_layout.HEADER_SUFFIXES) and (is_native or path.count("/") == 1):
        return Role.HEADER
    if is_python:
        return Role.LIVE
    return Role.NONE


def is_source(path: str) -> bool:
    """Return whether a CPU or CUDA wheel may contain an object that was compiled from `path`."""
    return path.endswith(torch_layout.SOURCE_SUFFIXES) and get_role(path) == Role.SOURCE


def _get_third_party_role(path: str) -> Role:
    if torch_layout.OTHER_BACKEND.search(path):
        return Role.OTHER_BACKEND
    if path.split("/")[1] in torch_layout.HEADER_ONLY_SUBMODULES:
        return Role.HEADER_ONLY_SUBMODULE
    return Role.THIRD_PARTY
