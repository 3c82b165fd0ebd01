"""Prepares `support/extension_check.py`, which refuses an extension that was built against another layout.

The *layout state* lists each edited header that changes the binary interface, with the names that this affects. Those
headers and a universal one are published with a marker, which leaves the state's digest in the `.comment` section
of whatever is compiled against them. An extension without a marker was built against the wheel's headers.
"""

from __future__ import annotations

import json
import posixpath
import re
from pathlib import Path
from typing import Any, NamedTuple

from torchforge.backends.overlay.engine.cache import get_or_compute
from torchforge.backends.overlay.engine.compile_plan import CompilePlan
from torchforge.backends.overlay.engine.link import mangling
from torchforge.backends.overlay.engine.link.layout_changes import LayoutChange, find_layout_changes, is_shipped_header
from torchforge.backends.overlay.engine.support import extension_check
from torchforge.runtime import elf
from torchforge.runtime.digest import compute_json_digest
from torchforge.runtime.files import get_file_signature, read_bytes_or_empty, write_if_changed

# Every extension includes one of these. In a tree without them, every header that the wheel ships is marked.
_UNIVERSAL_HEADERS = ("torch/headeronly/macros/Export.h", "c10/macros/Export.h")
_MARKER_TEMPLATE = """

#if defined(__ELF__) && !defined(__CUDA_ARCH__) && !defined(__CUDACC_RTC__)
__asm__(".ident \\"{marker}\\"");
#endif
"""


class ExtensionGuard(NamedTuple):
    arguments: list[str]
    """The path of the check's module and the current state's digest. Empty if no extension can need the check."""
    marked_headers: dict[str, str]
    """The copies of headers with the marker, by path relative to site-packages."""


def prepare_extension_guard(plan: CompilePlan) -> ExtensionGuard:
    """Write the current layout state, the marked headers and the modules of the check."""
    directory = plan.config.work_directory / "extensions"
    changes = _load_layout_changes(plan)
    # An extension that was built against an edit is outdated when the edit is reverted.
    if not changes and not (directory / extension_check.USAGE_FILE_NAME).exists():
        return ExtensionGuard([], {})
    for module in (extension_check, elf, mangling):
        source = Path(str(module.__file__))
        write_if_changed(directory / source.name, source.read_bytes())
    script = str(directory / Path(extension_check.__file__).name)
    if not changes:
        return ExtensionGuard([script, extension_check.WHEEL_STATE], {})
    digest = compute_json_digest({path: change.digest for path, change in changes.items()})
    state = {path: change._asdict() for path, change in changes.items()}
    write_if_changed(directory / "states" / f"{digest}.json", json.dumps(state))
    return ExtensionGuard([script, digest], _write_marked_headers(plan, changes, digest, directory))


def _load_layout_changes(plan: CompilePlan) -> dict[str, LayoutChange]:
    headers = plan.analysis.changed_headers
    if not headers:
        return {}
    signatures = {path: get_file_signature(plan.context.tree.get_location(path)) for path in headers}
    fields: dict[str, tuple[Any, ...]] = get_or_compute(
        plan.config,
        "layout-changes",
        lambda: {path: tuple(change) for path, change in find_layout_changes(plan).items()},
        compute_json_digest([signatures, sorted(plan.affected_names)]),
    )
    return {path: LayoutChange(*values) for path, values in fields.items()}


def _write_marked_headers(
    plan: CompilePlan, changes: dict[str, LayoutChange], digest: str, directory: Path
) -> dict[str, str]:
    # The file name lets another checkout's forge, which does not know this state, name a header in its message.
    file_name = re.sub(r"[^\w.-]", "_", posixpath.basename(min(changes)), flags=re.ASCII)
    marker = _MARKER_TEMPLATE.format(marker=f"{extension_check.MARKER_PREFIX}{digest} {file_name}").encode()
    paths = [path for path in _UNIVERSAL_HEADERS if path in plan.context.tree.base_files]
    paths = paths or [path for path in plan.context.tree.base_files if is_shipped_header(plan, path)]
    marked_headers = {}
    for path in sorted({*paths, *changes}):
        site_path = plan.analysis.header_search.get_shipped_path(path)
        source = plan.context.wheel.site_packages / site_path
        if path in plan.analysis.changed_headers:
            source = plan.context.tree.get_location(path)
        content = read_bytes_or_empty(source)
        # A header without a guard may be included inside a class or a function, where `asm` is an error.
        if b"#pragma once" in content or (path.endswith(".h") and b"#ifndef" in content):
            write_if_changed(directory / site_path, content + marker)
            marked_headers[site_path] = str(directory / site_path)
    return marked_headers
