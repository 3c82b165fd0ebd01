"""Convert between the names that a file or symbol has in the checkout and in the wheel."""

from __future__ import annotations

import re

from torchforge.backends.overlay.engine import torch_layout

WHEEL_INCLUDE_DIRECTORY = "torch/include/"


def get_slot_symbol(symbol: str, variant: str) -> str | None:
    """Return the name of a dispatch stub's slot for another variant, or None if `symbol` is not a slot."""
    slot = torch_layout.DISPATCH_SLOT.fullmatch(symbol)
    if slot is None:
        return None
    return f"{slot[1]}{len(variant)}{variant}E"


def get_object_name(file_name: str, variant: str) -> str:
    """Return the name of a source in the wheel's symbol table."""
    if variant:
        return f"{file_name}.{variant}.cpp"
    return file_name


def get_shipped_path(header: str) -> str:
    """Return the path below site-packages of a header of the checkout."""
    return WHEEL_INCLUDE_DIRECTORY + header.removeprefix("aten/src/")


def get_packaged_path(path: str) -> str:
    """Return the path below site-packages of the wheel's copy of a generator input."""
    return re.sub(r"^(aten/src|tools)/", "torchgen/packaged/", path)


def get_header_source_path(shipped_path: str) -> str:
    """Invert `get_shipped_path`. The result is empty for any file but a first-party header."""
    name = shipped_path.removeprefix(WHEEL_INCLUDE_DIRECTORY)
    if name == shipped_path or not name.startswith(("ATen/", "c10/", "caffe2/", "torch/")):
        return ""
    if name.startswith("ATen/"):
        return f"aten/src/{name}"
    return name


def get_header_generator(include_name: str) -> str:
    """Return the generator of a header that neither the checkout nor the wheel has; empty if there is none."""
    for name in torch_layout.CXX_GENERATORS:
        if re.fullmatch(torch_layout.GENERATORS[name].header_pattern, include_name):
            return name
    return ""
