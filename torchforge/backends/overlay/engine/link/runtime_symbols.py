"""Asks the linker which symbols the compiler's own libraries define.

A reserved name does not prove that: PyTorch and the libraries that it bundles define such names too.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection

from torchforge.backends.overlay.engine.cache import get_or_compute
from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.runtime.digest import compute_json_digest
from torchforge.runtime.files import get_file_signature, write_if_changed
from torchforge.tools.process import run_captured

UNDEFINED_SYMBOL_ERROR = re.compile(r"undefined (?:reference to|symbol:) [`']?([\w.$]+)")


def find_runtime_definitions(config: OverlayConfig, names: Collection[str]) -> set[str]:
    """Return those of `names` that a shared library gets without any library on its link command."""
    if not names:
        return set()
    compiler = config.get_value("CMAKE_CXX_COMPILER")

    def find_undefined_names() -> list[str]:
        source = config.work_directory / "runtime_probe.s"
        write_if_changed(source, ".data\n" + "".join(f'.quad "{name}"\n' for name in sorted(names)))
        command = [compiler, "-shared", str(source), "-Wl,-z,defs,--no-demangle", "-o", f"{source}.so"]
        result = run_captured(command, env={"PATH": os.environ.get("PATH", os.defpath), "LC_ALL": "C"})
        return UNDEFINED_SYMBOL_ERROR.findall(result.output)

    key = compute_json_digest([get_file_signature(compiler), sorted(names)])
    return set(names).difference(get_or_compute(config, "runtime-symbols", find_undefined_names, key))
