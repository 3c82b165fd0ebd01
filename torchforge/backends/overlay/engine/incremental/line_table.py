"""Reads from an object's DWARF 5 line table which lines of the source each section was compiled from."""

from __future__ import annotations

import struct

from torchforge.backends.overlay.engine.incremental.relocatable import RelocatableObject, UnsupportedObjectError

_HEADER = struct.Struct("<IH2xI3xbBB")
"""`unit_length`, `version`, `header_length`, `line_base`, `line_range` and `opcode_base`."""
_HEADER_LENGTH_END = 12
_SUPPORTED_VERSION = 5
_INITIAL_FILE = 1
_EXTENDED_OPCODE = 0
_DW_LNS_COPY = 1
_DW_LNS_ADVANCE_LINE = 3
_DW_LNS_SET_FILE = 4
_DW_LNS_FIXED_ADVANCE_PC = 9
_DW_LNE_END_SEQUENCE = 1
_DW_LNE_SET_ADDRESS = 2
_DW_LNCT_PATH = 1
_DW_FORM_UDATA = 0x0F
_DW_FORM_LINE_STRP = 0x1F
_DW_FORM_DATA16 = 0x1E
_FORM_SIZES = {_DW_FORM_LINE_STRP: 4, _DW_FORM_DATA16: 16}


def read_source_lines(object_file: RelocatableObject) -> dict[int, list[int]]:
    """Return, by section index, the distinct lines of the primary source in the order of their code.

    The first line of a function is that of its opening brace. A section with code of headers only is omitted.
    """
    table = next((section for section in object_file.sections.values() if section.name == b".debug_line"), None)
    if table is None:
        return {}
    data = table.content
    length, version, header_length, line_base, line_range, opcode_base = _HEADER.unpack_from(data)
    if version != _SUPPORTED_VERSION or length + 4 != len(data):
        raise UnsupportedObjectError(f"the line table has DWARF version {version}, or several units")
    has_operand = [False, *data[_HEADER.size : _HEADER.size + opcode_base - 1]]
    targets = {}
    for relocation in table.iter_relocations():
        symbol = object_file.symbols[relocation.symbol_index]
        targets[relocation.address] = (symbol.section, symbol.value + relocation.addend)
    _, file_table_offset = _find_path_fields(data, _HEADER.size + opcode_base - 1)
    file_names = [
        _read_file_name(object_file, *targets[field]) for field in _find_path_fields(data, file_table_offset)[0]
    ]
    # The first entry is the primary source. Clang can list it again with another division into directory and name.
    primary_files = {index for index, name in enumerate(file_names) if name == file_names[0]}
    lines_by_section: dict[int, dict[int, None]] = {}
    offset = _HEADER_LENGTH_END + header_length
    section = 0
    file = _INITIAL_FILE
    line = 1
    while offset < len(data):
        opcode = data[offset]
        offset += 1
        if opcode >= opcode_base or opcode == _DW_LNS_COPY:
            if opcode != _DW_LNS_COPY:
                line += line_base + (opcode - opcode_base) % line_range
            if line and file in primary_files:
                lines_by_section.setdefault(section, {})[line] = None
        elif opcode == _EXTENDED_OPCODE:
            size, offset = _read_leb128(data, offset, is_signed=False)
            if data[offset] == _DW_LNE_SET_ADDRESS:
                section, _ = targets[offset + 1]
            elif data[offset] == _DW_LNE_END_SEQUENCE:
                file = _INITIAL_FILE
                line = 1
            offset += size
        elif opcode == _DW_LNS_FIXED_ADVANCE_PC:
            offset += 2
        elif has_operand[opcode]:
            operand, offset = _read_leb128(data, offset, is_signed=opcode == _DW_LNS_ADVANCE_LINE)
            if opcode == _DW_LNS_ADVANCE_LINE:
                line += operand
            elif opcode == _DW_LNS_SET_FILE:
                file = operand
    return {section: list(lines) for section, lines in lines_by_section.items()}


def _find_path_fields(data: bytes, offset: int) -> tuple[list[int], int]:
    """Return the offset of each entry's path in the directory or file table at `offset`, and the table's end."""
    formats = []
    format_count = data[offset]
    offset += 1
    for _ in range(format_count):
        content_kind, offset = _read_leb128(data, offset, is_signed=False)
        form, offset = _read_leb128(data, offset, is_signed=False)
        if form != _DW_FORM_UDATA and form not in _FORM_SIZES:
            raise UnsupportedObjectError(f"the line table has a field with the DWARF form {form:#x}")
        formats.append((content_kind, form))
    entry_count, offset = _read_leb128(data, offset, is_signed=False)
    path_offsets = []
    for content_kind, form in formats * entry_count:
        if content_kind == _DW_LNCT_PATH:
            path_offsets.append(offset)
        offset = offset + _FORM_SIZES[form] if form in _FORM_SIZES else _read_leb128(data, offset, is_signed=False)[1]
    return path_offsets, offset


def _read_file_name(object_file: RelocatableObject, section_index: int, offset: int) -> bytes:
    strings = object_file.sections[section_index].content
    return strings[offset : strings.index(0, offset)].rpartition(b"/")[2]


def _read_leb128(data: bytes, offset: int, *, is_signed: bool) -> tuple[int, int]:
    """Return the number at `offset` and the offset after it."""
    value = shift = 0
    while True:
        byte = data[offset]
        offset += 1
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return (value - (1 << shift) if is_signed and byte & 0x40 else value), offset
