"""Reads and writes the sections, symbols and relocations of an x86-64 object file.

`runtime.elf` only reads, and does not keep the fields that a copy needs. Constants have their names from the ELF
specification.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchforge.runtime import elf

SHT_PROGBITS = 1
SHT_NOBITS = 8
SHF_WRITE = 1
SHF_ALLOC = 2
SHF_EXECINSTR = 4
STT_SECTION = 3
ABSOLUTE_SECTION = -1
"""The section index of a symbol with SHN_ABS, which could otherwise be that of a section."""

_SHT_SYMTAB = 2
_SHT_STRTAB = 3
_SHT_RELA = 4
_SHT_GROUP = 17
_SHT_SYMTAB_SHNDX = 18
_SHT_LLVM_ADDRSIG = 0x6FFF4C03
_TABLE_KINDS = (0, _SHT_SYMTAB, _SHT_STRTAB, _SHT_RELA, _SHT_GROUP, _SHT_SYMTAB_SHNDX, _SHT_LLVM_ADDRSIG)
_SHF_INFO_LINK = 0x40
_SHF_GROUP = 0x200
_SHF_COMPRESSED = 0x800
_SHN_LORESERVE = 0xFF00
_SHN_ABS = 0xFFF1
_SHN_XINDEX = 0xFFFF
_FILE_HEADER = struct.Struct("<40sQ12sHH")
"""The fields are `e_shoff`, `e_shnum` and `e_shstrndx`, and the bytes before and between them."""
_SECTION_HEADER = struct.Struct("<IIQ8xQQIIQQ")
_SYMBOL_ENTRY = struct.Struct("<IBBHQQ")
_RELOCATION_ENTRY = struct.Struct("<QIIq")
_RELOCATION_SYMBOLS = slice(3, None, 6)
"""The symbol indexes among the 32-bit words of a relocation table."""
_RELOCATION_OFFSETS = slice(0, None, 3)
"""The offsets among the 64-bit words of a relocation table."""
_FILE_ALIGNMENT = 8


class UnsupportedObjectError(ValueError):
    """An object has a feature that a partial compile cannot preserve, or fails one of the checks of `splice`."""


class Section(NamedTuple):
    name: bytes
    kind: int
    flags: int
    size: int
    alignment: int
    entry_size: int
    content: bytes
    relocations: bytes = b""

    @property
    def is_code(self) -> bool:
        return bool(self.flags & SHF_EXECINSTR)

    def list_relocation_symbols(self) -> list[int]:
        """Return the symbol index of each relocation."""
        return memoryview(self.relocations).cast("I")[_RELOCATION_SYMBOLS].tolist()

    def iter_relocations(self) -> Iterator[elf.Relocation]:
        return map(elf.Relocation._make, _RELOCATION_ENTRY.iter_unpack(self.relocations))

    def with_symbol_indexes(self, symbol_indexes: Sequence[int]) -> Section:
        """Return the section with the relocations referring to `symbol_indexes`, one for each."""
        words = array("I", self.relocations)
        words[_RELOCATION_SYMBOLS] = array("I", symbol_indexes)
        return self._replace(relocations=words.tobytes())

    def with_appended(self, other: Section) -> Section:
        """Return the section with the content and the relocations of `other` after its own."""
        words = array("Q", other.relocations)
        words[_RELOCATION_OFFSETS] = array("Q", [offset + self.size for offset in words[_RELOCATION_OFFSETS]])
        relocations = self.relocations + words.tobytes()
        return self._replace(size=self.size + other.size, content=self.content + other.content, relocations=relocations)


class SymbolEntry(NamedTuple):
    name: bytes
    kind: int
    binding: int
    other: int
    section: int
    value: int
    size: int


class RelocatableObject(NamedTuple):
    """An object without its COMDAT groups. The linker still uses only the first definition of a weak symbol."""

    file_header: bytes
    sections: dict[int, Section]
    """By index. Symbol, string and relocation tables are not listed."""
    symbols: list[SymbolEntry]


class _SectionHeader(NamedTuple):
    name_offset: int
    kind: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def parse_object(data: bytes) -> RelocatableObject:
    """Parse the compiler's output `data`. Raise UnsupportedObjectError if it could not be written back."""
    if not data.startswith(elf.MAGIC):
        raise UnsupportedObjectError("the object is not an ELF file")
    _, table_offset, _, count, names_index = _FILE_HEADER.unpack_from(data)
    first_header = _SectionHeader(*_SECTION_HEADER.unpack_from(data, table_offset))
    table = data[table_offset : table_offset + _SECTION_HEADER.size * (count or first_header.size)]
    headers = list(map(_SectionHeader._make, _SECTION_HEADER.iter_unpack(table)))

    def read_content(header: _SectionHeader) -> bytes:
        return b"" if header.kind == SHT_NOBITS else data[header.offset : header.offset + header.size]

    names = read_content(headers[first_header.link if names_index == _SHN_XINDEX else names_index])
    relocations = {header.info: read_content(header) for header in headers if header.kind == _SHT_RELA}
    sections = {}
    tables = {}
    for index, header in enumerate(headers):
        name_offset, kind, flags, _, size, link, _, alignment, entry_size = header
        if kind in _TABLE_KINDS:
            tables[kind] = header
            continue
        name = names[name_offset : names.index(0, name_offset)]
        if link or flags & _SHF_COMPRESSED:
            raise UnsupportedObjectError(f"the section {name!r} is compressed or linked to another")
        content = read_content(header)
        flags &= ~_SHF_GROUP
        sections[index] = Section(name, kind, flags, size, alignment, entry_size, content, relocations.get(index, b""))
    extended_indexes = array("I", read_content(tables[_SHT_SYMTAB_SHNDX]) if _SHT_SYMTAB_SHNDX in tables else b"")
    strings = read_content(headers[tables[_SHT_SYMTAB].link])
    symbols = _parse_symbols(read_content(tables[_SHT_SYMTAB]), strings, extended_indexes)
    return RelocatableObject(data[: _FILE_HEADER.size], sections, symbols)


def render_object(file_header: bytes, sections: Sequence[Section], symbols: Sequence[SymbolEntry]) -> bytes:
    """Return an object file in which `sections` have the indexes from 1. Local `symbols` must precede the others."""
    content = bytearray(file_header)
    strings = bytearray(1)
    headers = [b""]

    def add_string(text: bytes) -> int:
        offset = len(strings) if text else 0
        strings.extend(text + b"\0")
        return offset

    def add_section(section: Section, link: int = 0, info: int = 0) -> None:
        name, kind, flags, size, alignment, entry_size, section_content, _ = section
        content.extend(bytes(-len(content) % _FILE_ALIGNMENT))
        fields = (add_string(name), kind, flags, len(content), size, link, info, alignment, entry_size)
        headers.append(_SECTION_HEADER.pack(*fields))
        content.extend(section_content)

    def add_table(name: bytes, kind: int, entry_size: int, table: bytes, link: int, info: int = 0) -> None:
        flags = _SHF_INFO_LINK if kind == _SHT_RELA else 0
        add_section(Section(name, kind, flags, len(table), min(entry_size, 8), entry_size, table), link, info)

    for section in sections:
        add_section(section)
    symbol_table_index = len(headers) + sum(bool(section.relocations) for section in sections)
    string_table_index = symbol_table_index + 2
    for index, section in enumerate(sections, 1):
        if section.relocations:
            add_table(b".rela", _SHT_RELA, _RELOCATION_ENTRY.size, section.relocations, symbol_table_index, index)
    symbol_table = b"".join(
        _SYMBOL_ENTRY.pack(add_string(name), binding << 4 | kind, other, _encode_section_index(index), value, size)
        for name, kind, binding, other, index, value, size in symbols
    )
    local_count = sum(symbol.binding == elf.STB_LOCAL for symbol in symbols)
    add_table(b".symtab", _SHT_SYMTAB, _SYMBOL_ENTRY.size, symbol_table, string_table_index, local_count)
    extended_indexes = array("I", [symbol.section if symbol.section >= _SHN_LORESERVE else 0 for symbol in symbols])
    add_table(b".symtab_shndx", _SHT_SYMTAB_SHNDX, 4, extended_indexes.tobytes(), symbol_table_index)
    # The table contains its own name, which `add_section` appends at this offset.
    add_table(b".strtab", _SHT_STRTAB, 1, bytes(strings) + b".strtab\0", 0)

    # A count or an index that overflows its field in the file header is stored in the first section header.
    is_extended = len(headers) >= _SHN_LORESERVE
    overflow = (len(headers), string_table_index) if is_extended else (0, 0)
    headers[0] = _SECTION_HEADER.pack(0, 0, 0, 0, *overflow, 0, 0, 0)
    content.extend(bytes(-len(content) % _FILE_ALIGNMENT))
    prefix, _, sizes, _, _ = _FILE_HEADER.unpack(file_header)
    count, names_index = (0, _SHN_XINDEX) if is_extended else (len(headers), string_table_index)
    _FILE_HEADER.pack_into(content, 0, prefix, len(content), sizes, count, names_index)
    return b"".join([content, *headers])


def _parse_symbols(table: bytes, strings: bytes, extended_indexes: Sequence[int]) -> list[SymbolEntry]:
    symbols = []
    for index, (name_offset, info, other, section, value, size) in enumerate(_SYMBOL_ENTRY.iter_unpack(table)):
        name = strings[name_offset : strings.index(0, name_offset)]
        if section == _SHN_XINDEX:
            section = extended_indexes[index]
        elif section == _SHN_ABS and info == elf.STT_FILE:
            section = ABSOLUTE_SECTION
        elif section >= _SHN_LORESERVE:
            raise UnsupportedObjectError(f"the symbol {name!r} is common or absolute")
        symbols.append(SymbolEntry(name, info & 15, info >> 4, other, section, value, size))
    return symbols


def _encode_section_index(index: int) -> int:
    if index == ABSOLUTE_SECTION:
        return _SHN_ABS
    return _SHN_XINDEX if index >= _SHN_LORESERVE else index
