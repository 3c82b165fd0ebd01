"""Lists the writes, at load time, that move each of the binding's shared variables to the wheel's storage.

The overlay is linked with `--emit-relocs`, which shows every reference to a variable. Each one is increased by the
distance from the overlay's definition to the wheel's, and then the overlay's initial value is copied there.

Code reaches a hidden thread-local variable by an offset in its own library's block, so one block must hold the
variables of both. The overlay's block therefore has room for a copy of the wheel's, and the wheel's GOT entries for its
hidden thread-local variables are pointed at that copy. Its exported ones stay where they are.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from torchforge.backends.overlay.engine.compile_plan import CompilePlan
from torchforge.backends.overlay.engine.link.binding import Binding, SharedVariable
from torchforge.common.errors import ForgeError
from torchforge.runtime import elf

_POINTER_SIZE = 8
_FIELD_SIZES = {
    elf.R_X86_64_64: 8,
    elf.R_X86_64_PC64: 8,
    elf.R_X86_64_GOTOFF64: 8,
    elf.R_X86_64_DTPOFF64: 8,
    elf.R_X86_64_PC32: 4,
    elf.R_X86_64_DTPOFF32: 4,
}
"""The relocations whose field holds the variable's address or offset, with the size of that field."""
_GOT_RELOCATIONS = (elf.R_X86_64_GOTPCREL, elf.R_X86_64_GOTPCRELX, elf.R_X86_64_REX_GOTPCRELX, elf.R_X86_64_TLSGD)


class FixupKind(Enum):
    """`support/start.h` describes each kind."""

    ADD_OFFSET = auto()
    SET_TLS_MODULE = auto()
    COPY_BYTES = auto()
    CLEAR_BYTES = auto()


class Fixup(NamedTuple):
    """A `forge_fixup`. Libraries are identified by file name."""

    kind: FixupKind
    library: str
    offset: int
    size: int
    source_library: str
    source_offset: int = 0


class TlsBlock(NamedTuple):
    """The overlay's copy of the thread-local block of one of the wheel's libraries."""

    library: str
    symbol: str
    segment: elf.Segment


def get_tls_blocks(plan: CompilePlan, binding: Binding) -> list[TlsBlock]:
    """Return a block for each library that shares a thread-local variable with the overlay."""
    variables = binding.shared_variables.values()
    libraries = sorted({variable.unit.library for variable in variables if variable.old_symbol.kind == elf.STT_TLS})
    return [
        TlsBlock(library, f"forge_tls_block_{index}", plan.context.libraries[library].file.get_tls_segment())
        for index, library in enumerate(libraries)
    ]


def create_fixups(
    plan: CompilePlan, binding: Binding, overlay: elf.ElfFile, overlay_symbols: Sequence[elf.Symbol]
) -> list[Fixup]:
    """Return the fixups in the order in which to apply them. Raise ForgeError if a reference cannot be changed."""
    if not binding.shared_variables:
        return []
    return _FixupFactory(plan, binding, overlay, overlay_symbols).create_fixups()


class _FixupFactory:
    def __init__(
        self, plan: CompilePlan, binding: Binding, overlay: elf.ElfFile, overlay_symbols: Sequence[elf.Symbol]
    ) -> None:
        self._plan = plan
        self._libraries = plan.context.libraries
        self._overlay = overlay
        self._overlay_name = overlay.path.name
        self._symbols = overlay_symbols
        self._variables = {
            index: binding.shared_variables[symbol.name]
            for index, symbol in enumerate(overlay_symbols)
            if symbol.name in binding.shared_variables and symbol.is_defined
        }
        """By index in `overlay_symbols`."""
        self._block_offsets = {
            block.library: next(symbol.address for symbol in overlay_symbols if symbol.name == block.symbol)
            for block in get_tls_blocks(plan, binding)
        }
        """By library, the offset of the copy of its thread-local block in the overlay's block."""

    def create_fixups(self) -> list[Fixup]:
        relocations = self._overlay.find_static_relocations(self._variables)
        # Several references can use one GOT entry. TLSLD selects only the block, which is the overlay's in any case.
        fixups = list(
            dict.fromkeys(self._redirect_reference(entry) for entry in relocations if entry.kind != elf.R_X86_64_TLSLD)
        )
        for library in self._block_offsets:
            fixups += self._move_tls_block(library)
        # An initial value can hold the address of a shared variable, so it is copied last.
        for index, variable in self._variables.items():
            if not variable.is_placeholder:
                fixups.append(self._copy_initial_value(self._symbols[index], variable))
        return fixups

    def _redirect_reference(self, relocation: elf.Relocation) -> Fixup:
        symbol = self._symbols[relocation.symbol_index]
        variable = self._variables[relocation.symbol_index]
        offset, size = self._locate_field(relocation, symbol, variable)
        distance = variable.old_symbol.address - symbol.address
        source_library = self._libraries[variable.unit.library].file_name
        if symbol.kind == elf.STT_TLS:
            distance += self._block_offsets[variable.unit.library]
            source_library = self._overlay_name
        return Fixup(FixupKind.ADD_OFFSET, self._overlay_name, offset, size, source_library, distance)

    def _locate_field(
        self, relocation: elf.Relocation, symbol: elf.Symbol, variable: SharedVariable
    ) -> tuple[int, int]:
        """Return the offset in the overlay and the size of the field that depends on the location of `symbol`."""
        if relocation.kind in _FIELD_SIZES:
            return relocation.address, _FIELD_SIZES[relocation.kind]
        if relocation.kind not in _GOT_RELOCATIONS:
            raise self._create_error(variable, f"a relocation of type {relocation.kind}")
        target = relocation.address + self._overlay.read_int32(relocation.address) - relocation.addend
        if relocation.kind == elf.R_X86_64_TLSGD:
            # The GOT entry is a module ID followed by an offset.
            return target + _POINTER_SIZE, _POINTER_SIZE
        if target == symbol.address:
            # The linker has replaced the load from the GOT with a direct reference.
            return relocation.address, _FIELD_SIZES[elf.R_X86_64_PC32]
        return target, _POINTER_SIZE

    def _move_tls_block(self, library: str) -> list[Fixup]:
        file = self._libraries[library].file
        if file.find_local_dynamic_relocations(elf.R_X86_64_TLSDESC):
            variable = next(
                entry
                for entry in self._variables.values()
                if entry.unit.library == library and entry.old_symbol.kind == elf.STT_TLS
            )
            raise self._create_error(variable, "the wheel's TLS descriptors")
        name = file.path.name
        overlay_name = self._overlay_name
        segment = file.get_tls_segment()
        block_offset = self._block_offsets[library]
        image_offset = self._overlay.get_tls_segment().address + block_offset
        fixups = [
            Fixup(FixupKind.CLEAR_BYTES, overlay_name, image_offset, segment.memory_size, overlay_name),
            Fixup(FixupKind.COPY_BYTES, overlay_name, image_offset, segment.file_size, name, segment.address),
        ]
        for entry_offset in file.find_local_dynamic_relocations(elf.R_X86_64_DTPMOD64):
            field_offset = entry_offset + _POINTER_SIZE
            fixups.append(Fixup(FixupKind.SET_TLS_MODULE, name, entry_offset, _POINTER_SIZE, overlay_name))
            fixups.append(Fixup(FixupKind.ADD_OFFSET, name, field_offset, _POINTER_SIZE, overlay_name, block_offset))
        return fixups

    def _copy_initial_value(self, symbol: elf.Symbol, variable: SharedVariable) -> Fixup:
        library = variable.unit.library
        old_address = variable.old_symbol.address
        overlay_name = self._overlay_name
        if symbol.kind != elf.STT_TLS:
            file_name = self._libraries[library].file_name
            return Fixup(FixupKind.COPY_BYTES, file_name, old_address, symbol.size, overlay_name, symbol.address)
        image_address = self._overlay.get_tls_segment().address
        offset = image_address + self._block_offsets[library] + old_address
        if self._overlay.is_zero_initialized(symbol):
            return Fixup(FixupKind.CLEAR_BYTES, overlay_name, offset, symbol.size, overlay_name)
        source_offset = image_address + symbol.address
        return Fixup(FixupKind.COPY_BYTES, overlay_name, offset, symbol.size, overlay_name, source_offset)

    def _create_error(self, variable: SharedVariable, mechanism: str) -> ForgeError:
        reason = f"it shares the hidden variable {variable.old_symbol.name} with the wheel through {mechanism}"
        remedy = "If your flags have -mcmodel, -ftls-model or -mtls-dialect, remove them."
        refusal = self._plan.create_refusal(variable.unit.path, reason, remedy=remedy)
        return ForgeError.from_findings([*self._plan.findings, refusal])
