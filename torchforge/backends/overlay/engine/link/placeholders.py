"""Definitions that the overlay needs in order to link, although none of its objects has them.

The linker resolves a reference that is declared hidden within the overlay or not at all. For a function of the wheel,
the placeholder jumps to that function. For a variable, `fixups` moves the references to the wheel's storage.

A new function of a CUDA source that was omitted for lack of a toolkit gets a placeholder that throws.
"""

from __future__ import annotations

from torchforge.backends.overlay.engine.link.binding import Binding

IMPORT_SUFFIX = ".import"
"""Appended to the name of a function to import the wheel's definition, because the placeholder has the plain name."""

_THROW_RUNTIME_ERROR = "_ZSt21__throw_runtime_errorPKc"
_OMITTED_FUNCTION_MESSAGE = "This function is in a CUDA source that forge omitted, for lack of a toolkit."


def render_placeholders(binding: Binding) -> str:
    """Return the assembly source of the placeholders, or "" if `binding` needs none."""
    lines = []
    for name in sorted(binding.hidden_functions):
        lines += [".text", *_render_label(name, "function"), f'  jmp *"{name}{IMPORT_SUFFIX}"@GOTPCREL(%rip)']
    for name, variable in sorted(binding.shared_variables.items()):
        if variable.is_placeholder:
            lines += [".bss", ".balign 64", *_render_label(name, "object"), "  .zero 1"]
    if binding.omitted_functions:
        lines += [".section .rodata", f'.Lmessage: .string "{_OMITTED_FUNCTION_MESSAGE}"', ".text"]
        for name in sorted(binding.omitted_functions):
            lines += _render_label(name, "function")
        lines += ["  lea .Lmessage(%rip), %rdi", f"  jmp {_THROW_RUNTIME_ERROR}@PLT"]
    if not lines:
        return ""
    return "\n".join([*lines, '.section .note.GNU-stack,"",@progbits', ""])


def _render_label(name: str, symbol_type: str) -> list[str]:
    return [f'.globl "{name}"', f'.hidden "{name}"', f'.type "{name}", @{symbol_type}', f'"{name}":']
