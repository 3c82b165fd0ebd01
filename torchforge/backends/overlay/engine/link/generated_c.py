"""Renders the C sources and the version script of the overlay's libraries. `support/start.h` has the declarations."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.compile_plan import CompilePlan
from torchforge.backends.overlay.engine.link.binding import Patch, PatchKind, WheelAddress
from torchforge.backends.overlay.engine.link.fixups import Fixup, TlsBlock
from torchforge.backends.overlay.engine.wheel import WheelLibraries
from torchforge.runtime import elf

_INCLUDE_DIRECTIVE = '#include "start.h"'
_C_PATCH_KINDS = {
    PatchKind.REDIRECT_FUNCTION: "FORGE_REDIRECT_FUNCTION",
    PatchKind.TRAP_FUNCTION: "FORGE_REDIRECT_FUNCTION",
    PatchKind.REPLACE_INITIALIZER: "FORGE_REPLACE_INITIALIZER",
    PatchKind.FILTER_INITIALIZER: "FORGE_FILTER_INITIALIZER",
    PatchKind.SKIP_LOADER_CALL: "FORGE_REPLACE_POINTER",
    PatchKind.TRAP_DISPATCH_SLOT: "FORGE_REPLACE_POINTER",
}
# libforge_start.so is first in the lookup scope, so this definition interposes the wheel's torch::Library::_impl.
_KERNEL_FILTER_TEMPLATE = """void *register_kernel(void *, const char *, void *, long) __asm__({symbol_name});
void *register_kernel(void *library, const char *name, void *kernel, long mode) {{
  static char *load_address;
  if (forge_skip_registration(name)) return library;
  if (!load_address) load_address = forge_get_load_address({file_name});
  return ((__typeof__(register_kernel) *)(load_address + {offset:#x}))(library, name, kernel, mode);
}}"""


class ResolvedPatch(NamedTuple):
    patch: Patch
    overlay_offset: int
    """The offset of the patch's `overlay_symbol` in libforge_overlay.so, or 0 if it has none."""


def render_imports(libraries: WheelLibraries, imports: Mapping[str, WheelAddress]) -> str:
    """Return `imports.c`. An IFUNC resolver may return any address, so this works for variables too."""
    lines = [_INCLUDE_DIRECTIVE]
    for index, (name, location) in enumerate(sorted(imports.items())):
        resolver = f"resolve{index}"
        lines.append(f"static void *{resolver}(void) {{ return {_render_address(libraries, location)}; }}")
        lines.append(f'void import{index}(void) __asm__({_quote_string(name)}) __attribute__((ifunc("{resolver}")));')
    return "\n".join(lines) + "\n"


def render_version_script(exports: Iterable[str]) -> str:
    lines = [f'  "{name}";' for name in sorted(exports)]
    # An empty `global:` section is a syntax error.
    if lines:
        lines.insert(0, "global:")
    return "\n".join(["{", *lines, "local: *;", "};"]) + "\n"


def render_patch_table(plan: CompilePlan, patches: Sequence[ResolvedPatch], kernel_registrar: elf.Symbol | None) -> str:
    """Return `patches.c`: the array `forge_patches`, its thunks, and the filter in front of `kernel_registrar`."""
    libraries = plan.context.libraries
    lines = [_INCLUDE_DIRECTIVE]
    rows = []
    for index, (patch, overlay_offset) in enumerate(patches):
        thunk = "0"
        if patch.kind != PatchKind.REDIRECT_FUNCTION:
            thunk = f"thunk{index}"
            lines.append(f"static void {thunk}(void) {{ {_render_thunk_call(plan, patch, overlay_offset)}; }}")
        file_name = _quote_string(libraries[patch.location.library].file_name)
        fields = [_C_PATCH_KINDS[patch.kind], file_name, hex(patch.location.offset), hex(overlay_offset), thunk]
        rows.append(f"  {{{', '.join(fields)}}},")
    lines += ["const struct forge_patch forge_patches[] = {", *rows, "  {FORGE_END_OF_PATCHES}};"]
    if kernel_registrar:
        kernel_filter = _KERNEL_FILTER_TEMPLATE.format(
            symbol_name=_quote_string(kernel_registrar.name),
            file_name=_quote_string(libraries[torch_layout.CPU].file_name),
            offset=kernel_registrar.address,
        )
        lines.append(kernel_filter)
    return "\n".join(lines) + "\n"


def render_fixup_table(fixups: Iterable[Fixup]) -> str:
    """Return the array `forge_fixups`, which follows the patch table in `patches.c`."""
    lines = ["const struct forge_fixup forge_fixups[] = {"]
    for kind, library, offset, size, source_library, source_offset in fixups:
        fields = [f"FORGE_{kind.name}", _quote_string(library), hex(offset), str(size)]
        lines.append(f"  {{{', '.join([*fields, _quote_string(source_library), str(source_offset)])}}},")
    return "\n".join([*lines, "  {FORGE_END_OF_FIXUPS}};"]) + "\n"


def render_tls_blocks(blocks: Iterable[TlsBlock]) -> str:
    """Return `tls_blocks.c`. The initializer puts each block in `.tdata`, whose image the startup code overwrites."""
    return "".join(
        f"__thread char {symbol}[{segment.memory_size}] __attribute__((aligned({segment.alignment}))) = {{1}};\n"
        for _, symbol, segment in blocks
    )


def _render_thunk_call(plan: CompilePlan, patch: Patch, overlay_offset: int) -> str:
    if patch.kind == PatchKind.REPLACE_INITIALIZER:
        return f"forge_run_new_initializer({overlay_offset:#x})"
    if patch.kind == PatchKind.SKIP_LOADER_CALL:
        return "return"
    if patch.kind == PatchKind.FILTER_INITIALIZER:
        replaced_kernels = plan.slices[patch.unit.path].replaced_kernels
        initializer = f"(void (*)(void))({_render_address(plan.context.libraries, patch.location)})"
        elements = [*map(_quote_string, sorted(set(replaced_kernels))), "0"]
        operators = f"(const char *const[]){{{', '.join(elements)}}}"
        return f"forge_run_filtered_initializer({initializer}, {operators}, {len(replaced_kernels)})"
    return f"forge_throw_error({_quote_string(patch.error_message)})"


def _render_address(libraries: WheelLibraries, location: WheelAddress) -> str:
    return f"forge_get_load_address({_quote_string(libraries[location.library].file_name)}) + {location.offset:#x}"


def _quote_string(text: str) -> str:
    """Return `text` as a C string literal, with octal escapes for all but a few safe characters."""
    data = text.encode("utf-8", "surrogateescape")
    escaped = re.sub(rb"[^\w ./:,=$-]", lambda match: b"\\%03o" % ord(match[0]), data)
    return f'"{escaped.decode()}"'
