"""A reader for 64-bit little-endian ELF files. pyelftools is too slow for the half million symbols of a wheel.

Constants have their names from the ELF specification.
"""

from __future__ import annotations

import mmap
import struct
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

MAGIC = b"\x7fELF"
_CLASS_64_LITTLE_ENDIAN = b"\x02\x01"

# Symbol types and bindings.
STT_OBJECT = 1
STT_FUNC = 2
STT_FILE = 4
STT_TLS = 6
STB_LOCAL = 0
STB_GLOBAL = 1
STB_WEAK = 2

# Relocation types of x86-64.
R_X86_64_64 = 1
R_X86_64_PC32 = 2
R_X86_64_GOTPCREL = 9
R_X86_64_DTPMOD64 = 16
R_X86_64_DTPOFF64 = 17
R_X86_64_TLSGD = 19
R_X86_64_TLSLD = 20
R_X86_64_DTPOFF32 = 21
R_X86_64_PC64 = 24
R_X86_64_GOTOFF64 = 25
R_X86_64_TLSDESC = 36
R_X86_64_GOTPCRELX = 41
R_X86_64_REX_GOTPCRELX = 42

# Segment types.
_PT_LOAD = 1
_PT_TLS = 7

# Section types and flags.
_SHT_PROGBITS = 1
_SHT_SYMTAB = 2
_SHT_RELA = 4
_SHT_DYNAMIC = 6
_SHT_NOBITS = 8
_SHT_DYNSYM = 11
_SHT_GROUP = 17
_SHT_SYMTAB_SHNDX = 18
_SHN_XINDEX = 0xFFFF
_SHF_WRITE = 1
_SHF_ALLOC = 2
_SHF_EXECINSTR = 4

# Tags and flags of the dynamic section.
_DT_NEEDED = 1
_DT_SONAME = 14
_DT_RPATH = 15
_DT_SYMBOLIC = 16
_DT_INIT_ARRAY = 25
_DT_FINI_ARRAY = 26
_DT_RUNPATH = 29
_DT_FLAGS = 30
_DF_SYMBOLIC = 2

# Offsets of fields in the file header, and of `sh_offset` and `sh_size` in a section header.
_E_MACHINE_OFFSET = 18
_E_PHOFF_OFFSET = 32
_E_SHOFF_OFFSET = 40
_E_PHNUM_OFFSET = 56
_E_SHNUM_OFFSET = 60
_E_SHSTRNDX_OFFSET = 62
_SH_OFFSET_OFFSET = 24
_SH_SIZE_OFFSET = 32

_SECTION_HEADER = struct.Struct("<IIQ8xQQIIQ8x")
_PROGRAM_HEADER = struct.Struct("<I4xQQ8xQQQ")
_RELOCATION_ENTRY = struct.Struct("<QIIq")
_SYMBOL_ENTRY = struct.Struct("<IBBHQQ")
_DYNAMIC_ENTRY = struct.Struct("<qQ")
_PROCESSOR_NAMES = {62: "x86_64", 183: "aarch64", 21: "ppc64", 3: "i386", 40: "arm"}


class InvalidElfError(ValueError):
    """The file is truncated, or is not a 64-bit little-endian ELF file."""


class Symbol(NamedTuple):
    name: str
    kind: int
    """An `STT_*` constant."""
    binding: int
    """An `STB_*` constant."""
    is_visible: bool
    """Whether it has default visibility."""
    section: int
    address: int
    size: int

    @property
    def is_defined(self) -> bool:
        return self.section != 0

    @property
    def is_exported(self) -> bool:
        return self.binding != STB_LOCAL and self.is_visible


class Linkage(NamedTuple):
    """The entries of the dynamic section that the loader uses to find libraries."""

    soname: str = ""
    needed: tuple[str, ...] = ()
    rpath: str = ""
    runpath: str = ""


class ElfHeader(NamedTuple):
    processor: str
    version: int


class Relocation(NamedTuple):
    address: int
    kind: int
    """An `R_X86_64_*` constant."""
    symbol_index: int
    addend: int


class Segment(NamedTuple):
    kind: int
    offset: int
    address: int
    file_size: int
    memory_size: int
    alignment: int


class _SectionHeader(NamedTuple):
    name_offset: int
    kind: int
    flags: int
    offset: int
    size: int
    string_table_index: int
    info: int
    alignment: int


_EMPTY_SECTION = _SectionHeader(0, 0, 0, 0, 0, 0, 0, 0)


def read_linkage(path: Path) -> Linkage:
    """Return the linkage of `path`. It is empty unless `path` is a valid, dynamically linked, 64-bit ELF file."""
    try:
        return ElfFile(path).linkage
    except (OSError, InvalidElfError):
        return Linkage()


def read_header(data: bytes) -> ElfHeader:
    """Parse the header at the start of `data`. Its fields have the same offsets in 32-bit files and in GPU code."""
    machine, version = struct.unpack_from("<HI", data, _E_MACHINE_OFFSET)
    return ElfHeader(_PROCESSOR_NAMES.get(machine, f"ELF machine {machine}"), version)


class ElfFile:
    def __init__(self, path: Path, *, dynamic: bool = False) -> None:
        """Map `path` into memory. If `dynamic` is true, use the dynamic symbol table, which survives stripping."""
        self.path = path
        symbol_table_kind = _SHT_DYNSYM if dynamic else _SHT_SYMTAB
        try:
            with path.open("rb") as file:
                self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._sections = self._read_section_headers()
            self._symbol_table, self._symbol_strings = self._find_section_and_strings(symbol_table_kind)
            self._dynamic_section, self._dynamic_strings = self._find_section_and_strings(_SHT_DYNAMIC)
        except (IndexError, OverflowError, ValueError, struct.error) as error:
            raise InvalidElfError(f"{path} is truncated or is not a 64-bit ELF file.") from error
        self.symbol_count = self._symbol_table.size // _SYMBOL_ENTRY.size

    @property
    def has_symbolic_binding(self) -> bool:
        """Whether it was linked with -Bsymbolic, so that no other library can interpose its symbols."""
        return any(
            tag == _DT_SYMBOLIC or (tag == _DT_FLAGS and value & _DF_SYMBOLIC)
            for tag, value in self._iter_dynamic_entries()
        )

    @property
    def linkage(self) -> Linkage:
        return Linkage(
            soname=":".join(self._read_dynamic_strings(_DT_SONAME)),
            needed=tuple(self._read_dynamic_strings(_DT_NEEDED)),
            rpath=":".join(self._read_dynamic_strings(_DT_RPATH)),
            runpath=":".join(self._read_dynamic_strings(_DT_RUNPATH)),
        )

    def get_section_range(self, name: str) -> tuple[int, int]:
        """Return the start and end file offsets of the section `name`, or (0, 0) if there is no such section."""
        for section in self._sections:
            if self._read_section_name(section) == name.encode():
                return section.offset, section.offset + section.size
        return 0, 0

    def read_section(self, name: str) -> bytes:
        """Return the content of the section `name`, which is empty if there is no such section."""
        start, end = self.get_section_range(name)
        return self._data[start:end]

    def read_raw_tables(self) -> tuple[bytes, bytes]:
        """Return the symbol table, which has 24 bytes for each symbol, and its string table."""
        return self._read_section(self._symbol_table), self._read_section(self._symbol_strings)

    def iter_raw_symbols(
        self, start: int = 0, stop: int | None = None
    ) -> Iterator[tuple[int, int, int, int, int, int]]:
        """Yield (name offset, info, other, section, address, size) for the symbols with indexes in [start, stop).

        Plain tuples are several times faster than the `Symbol` records of `read_symbols`.
        """
        if stop is None:
            stop = self.symbol_count
        start_offset = self._symbol_table.offset + _SYMBOL_ENTRY.size * start
        end_offset = self._symbol_table.offset + _SYMBOL_ENTRY.size * stop
        return _SYMBOL_ENTRY.iter_unpack(self._data[start_offset:end_offset])

    def read_raw_name(self, offset: int) -> bytes:
        """Return the symbol name at `offset` in the string table."""
        return self._read_string(self._symbol_strings, offset)

    def read_symbols(self, start: int = 0, stop: int | None = None) -> list[Symbol]:
        """Return the symbols with indexes in [start, stop)."""
        symbols: list[Symbol] = []
        for name_offset, info, other, section, address, size in self.iter_raw_symbols(start, stop):
            name = self.read_raw_name(name_offset).decode("utf-8", "surrogateescape")
            if section == _SHN_XINDEX:
                section = self._extended_section_indexes[start + len(symbols)]
            symbols.append(Symbol(name, info & 15, info >> 4, other & 3 == 0, section, address, size))
        return symbols

    def is_zero_initialized(self, symbol: Symbol) -> bool:
        """Return whether `symbol` is in a section without file content, such as `.bss`."""
        return symbol.section < len(self._sections) and self._sections[symbol.section].kind == _SHT_NOBITS

    def is_writable(self, symbol: Symbol) -> bool:
        """Return whether the definition `symbol` is still writable after the loader has relocated it."""
        section = self._sections[symbol.section]
        return bool(section.flags & _SHF_WRITE) and b"data.rel.ro" not in self._read_section_name(section)

    def get_section_alignment(self, symbol: Symbol) -> int:
        return max(self._sections[symbol.section].alignment, 1)

    def get_tls_segment(self) -> Segment:
        """Return the initialization image of the thread-local variables. The file must have one."""
        return next(segment for segment in self._segments if segment.kind == _PT_TLS)

    def read_int32(self, address: int) -> int:
        """Return the signed integer that the file maps to the virtual `address`."""
        for segment in self._segments:
            if segment.kind == _PT_LOAD and 0 <= address - segment.address < segment.file_size:
                return int(struct.unpack_from("<i", self._data, segment.offset + address - segment.address)[0])
        raise InvalidElfError(f"{self.path} has no content at the address {address:#x}.")

    def find_static_relocations(self, symbol_indexes: Collection[int]) -> list[Relocation]:
        """Return the relocations against `symbol_indexes` in loaded sections, as `ld --emit-relocs` keeps them."""
        relocations = []
        for section in self._sections:
            is_static = section.kind == _SHT_RELA and not section.flags & _SHF_ALLOC
            if is_static and self._sections[section.info].flags & _SHF_ALLOC:
                entries = _RELOCATION_ENTRY.iter_unpack(self._read_section(section))
                relocations += [Relocation(*entry) for entry in entries if entry[2] in symbol_indexes]
        return relocations

    def find_local_dynamic_relocations(self, kind: int) -> list[int]:
        """Return the addresses of the loader's relocations of type `kind` that have no symbol."""
        info = struct.pack("<Q", kind)
        addresses = []
        for section in self._sections:
            if section.kind != _SHT_RELA or not section.flags & _SHF_ALLOC:
                continue
            # Unpacking each of a wheel's million entries would be much slower than this search.
            offset = section.offset
            while (offset := self._data.find(info, offset + 1, section.offset + section.size)) >= 0:
                if (offset - section.offset) % _RELOCATION_ENTRY.size == len(info):
                    addresses.append(_RELOCATION_ENTRY.unpack_from(self._data, offset - len(info))[0])
        return addresses

    def read_init_and_fini_arrays(self) -> dict[int, int]:
        """Return the function address in each entry of `.init_array` and `.fini_array`, by the entry's address."""
        dynamic_entries = dict(self._iter_dynamic_entries())
        functions = {}
        for tag, name in ((_DT_INIT_ARRAY, ".init_array"), (_DT_FINI_ARRAY, ".fini_array")):
            values = memoryview(self.read_section(name)).cast("Q")
            functions.update({dynamic_entries[tag] + 8 * index: value for index, value in enumerate(values)})
        if not all(functions.values()):
            # Only its relocation has the address of an exported function, or with lld that of any function.
            dynamic_symbols = ElfFile(self.path, dynamic=True)
            for address, _, symbol_index, addend in _RELOCATION_ENTRY.iter_unpack(self.read_section(".rela.dyn")):
                if address in functions:
                    (symbol,) = dynamic_symbols.read_symbols(symbol_index, symbol_index + 1)
                    functions[address] = symbol.address + addend
        return functions

    def render_with_renamed_symbols(self, names: Collection[str], suffix: str, weak_names: Collection[str]) -> bytes:
        """Return this object file with `suffix` appended to the non-local symbols `names`, and `weak_names` weakened.

        The COMDAT groups that define a renamed symbol are renamed too, so that the linker does not discard them.
        """
        symbols = self.read_symbols()
        non_local_symbols = {index: symbol for index, symbol in enumerate(symbols) if symbol.binding != STB_LOCAL}
        renamed_indexes = {index for index, symbol in non_local_symbols.items() if symbol.name in names}
        renamed_sections = {symbols[index].section for index in renamed_indexes}
        for group in self._sections:
            if group.kind == _SHT_GROUP and group.info not in non_local_symbols:
                _flags, *members = memoryview(self._read_section(group)).cast("I")
                if not renamed_sections.isdisjoint(members):
                    renamed_indexes.add(group.info)
        data = bytearray(self._data)
        strings = bytearray(self._read_section(self._symbol_strings))
        for index, symbol in enumerate(symbols):
            entry_offset = self._symbol_table.offset + _SYMBOL_ENTRY.size * index
            if index in renamed_indexes:
                struct.pack_into("<I", data, entry_offset, len(strings))
                strings += f"{symbol.name}{suffix}\0".encode("utf-8", "surrogateescape")
            elif symbol.name in weak_names and symbol.is_defined and symbol.binding == STB_GLOBAL:
                struct.pack_into("<B", data, entry_offset + 4, STB_WEAK << 4 | symbol.kind)
        (table_offset,) = struct.unpack_from("<Q", data, _E_SHOFF_OFFSET)
        header_offset = table_offset + _SECTION_HEADER.size * self._symbol_table.string_table_index
        struct.pack_into("<QQ", data, header_offset + _SH_OFFSET_OFFSET, len(data), len(strings))
        return bytes(data + strings)

    def find_string_containing(self, substring: bytes) -> str:
        """Return the first string in a read-only data section that contains `substring`, or "" if none does."""
        for section in self._sections:
            is_read_only = section.flags & (_SHF_WRITE | _SHF_ALLOC | _SHF_EXECINSTR) == _SHF_ALLOC
            if section.kind != _SHT_PROGBITS or not is_read_only:
                continue
            match_offset = self._data.find(substring, section.offset, section.offset + section.size)
            if match_offset >= 0:
                start = max(self._data.rfind(b"\0", section.offset, match_offset) + 1, section.offset)
                end = self._data.find(b"\0", match_offset)
                return self._data[start:end].decode(errors="replace")
        return ""

    def find_bundled_libraries(self) -> list[Path]:
        """Return the DT_NEEDED libraries that exist in a directory of this file's RPATH or RUNPATH."""
        origin = str(self.path.parent)
        search_path = ":".join(self._read_dynamic_strings(_DT_RPATH, _DT_RUNPATH)).replace("${ORIGIN}", "$ORIGIN")
        directories = [Path(entry.replace("$ORIGIN", origin)) for entry in search_path.split(":") if entry]
        libraries = []
        for name in self._read_dynamic_strings(_DT_NEEDED):
            for directory in directories:
                candidate = directory / name
                if candidate.exists():
                    libraries.append(candidate.parent.resolve() / candidate.name)
                    break
        return libraries

    @cached_property
    def _segments(self) -> list[Segment]:
        (table_offset,) = struct.unpack_from("<Q", self._data, _E_PHOFF_OFFSET)
        (segment_count,) = struct.unpack_from("<H", self._data, _E_PHNUM_OFFSET)
        table = self._data[table_offset : table_offset + _PROGRAM_HEADER.size * segment_count]
        return [Segment(*fields) for fields in _PROGRAM_HEADER.iter_unpack(table)]

    @cached_property
    def _extended_section_indexes(self) -> list[int]:
        """The section index of each symbol, for a file with more sections than `st_shndx` can hold."""
        table, _ = self._find_section_and_strings(_SHT_SYMTAB_SHNDX)
        return list(memoryview(self._read_section(table)).cast("I"))

    def _read_section_name(self, section: _SectionHeader) -> bytes:
        (names_index,) = struct.unpack_from("<H", self._data, _E_SHSTRNDX_OFFSET)
        if names_index == _SHN_XINDEX and self._sections:
            names_index = self._sections[0].string_table_index
        section_names = _EMPTY_SECTION
        if names_index < len(self._sections):
            section_names = self._sections[names_index]
        return self._read_string(section_names, section.name_offset)

    def _read_section_headers(self) -> list[_SectionHeader]:
        if self._data[:6] != MAGIC + _CLASS_64_LITTLE_ENDIAN:
            raise ValueError("not a 64-bit little-endian ELF file")
        (table_offset,) = struct.unpack_from("<Q", self._data, _E_SHOFF_OFFSET)
        (section_count,) = struct.unpack_from("<H", self._data, _E_SHNUM_OFFSET)
        if section_count == 0:
            # A count that overflows `e_shnum`, as with very many templates, is stored in the first section header.
            (section_count,) = struct.unpack_from("<Q", self._data, table_offset + _SH_SIZE_OFFSET)
        table = self._data[table_offset : table_offset + _SECTION_HEADER.size * section_count]
        sections = [_SectionHeader(*fields) for fields in _SECTION_HEADER.iter_unpack(table)]
        if len(sections) < section_count:
            raise ValueError("the section header table is truncated")
        for section in sections:
            if section.kind != _SHT_NOBITS and section.offset + section.size > len(self._data):
                raise ValueError(f"the section at offset {section.offset} is truncated")
        return sections

    def _find_section_and_strings(self, kind: int) -> tuple[_SectionHeader, _SectionHeader]:
        """Return the first section of type `kind` and its string table. Both are empty if there is no such section."""
        for section in self._sections:
            if section.kind == kind:
                return section, self._sections[section.string_table_index]
        return _EMPTY_SECTION, _EMPTY_SECTION

    def _read_section(self, section: _SectionHeader) -> bytes:
        return self._data[section.offset : section.offset + section.size]

    def _read_string(self, string_table: _SectionHeader, offset: int) -> bytes:
        start = min(string_table.offset + offset, len(self._data))
        return self._data[start : self._data.find(b"\0", start)]

    def _iter_dynamic_entries(self) -> Iterator[tuple[int, int]]:
        """Yield the tag and the value of each complete entry of the dynamic section."""
        size = self._dynamic_section.size - self._dynamic_section.size % _DYNAMIC_ENTRY.size
        return _DYNAMIC_ENTRY.iter_unpack(self._read_section(self._dynamic_section)[:size])

    def _read_dynamic_strings(self, *tags: int) -> list[str]:
        return [
            self._read_string(self._dynamic_strings, offset).decode("utf-8", "surrogateescape")
            for tag, offset in self._iter_dynamic_entries()
            if tag in tags
        ]
