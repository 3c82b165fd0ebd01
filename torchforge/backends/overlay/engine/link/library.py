"""A library of the wheel, with a cached index of its symbol table."""

from __future__ import annotations

import re
import zlib
from array import array
from bisect import bisect_left
from pathlib import Path
from typing import TypedDict

from torchforge.backends.overlay.engine.link.mangling import parse_symbol
from torchforge.common.errors import ForgeError
from torchforge.runtime import disk_cache, elf
from torchforge.runtime.files import get_file_signature

_INDEX_FORMAT = 4
_SYMBOL_INDEX_BITS = 28
_SYMBOL_INDEX_MASK = (1 << _SYMBOL_INDEX_BITS) - 1
_FUNCTION_ALIGNMENT = 16
_NVCC_TEMPORARY_NAME = re.compile(r"tmpxft_\w+-[0-9]+_(.+?)(?:\.compute_\w+)?\.cudafe1\.cpp")


class _SymbolIndex(TypedDict):
    """Each table is a sorted array of 64-bit entries: a key, followed by a symbol's index in the low 28 bits."""

    name_table: bytes
    """The non-static definitions, by the CRC-32 of their name."""
    address_table: bytes
    """The functions, by address."""
    object_ranges: dict[str, list[tuple[int, int]]]
    loader_calls: dict[int, int]


def open_elf(path: Path) -> elf.ElfFile:
    try:
        return elf.ElfFile(path)
    except elf.InvalidElfError as error:
        fix = "If the file belongs to the wheel, reinstall the wheel; otherwise run `forge clean`."
        raise ForgeError("not-elf", str(error), fix=fix) from error


class WheelLibrary:
    def __init__(self, path: Path, cache_directory: Path) -> None:
        self.file = open_elf(path)
        index = disk_cache.load_or_compute(
            cache_directory / f"{path.name}.index",
            f"{_INDEX_FORMAT} {path} {get_file_signature(path)}",
            lambda: _build_index(self.file),
        )
        self._name_table = memoryview(index["name_table"]).cast("Q")
        self._address_table = memoryview(index["address_table"]).cast("Q")
        self.object_ranges = index["object_ranges"]
        """By source file name, the start and stop index in `.symtab` of each such object's local symbols."""
        self.loader_calls = index["loader_calls"]
        """The functions that the loader calls when it loads or unloads the library, by their array entry's address."""

    @property
    def file_name(self) -> str:
        return self.file.path.name

    def find_symbol(self, name: str) -> elf.Symbol | None:
        """Return the exported or hidden definition of `name`. Symbols that are local to one object are not found."""
        candidates = self._get_symbols_by_key(self._name_table, zlib.crc32(name.encode("utf-8", "surrogateescape")))
        return next((symbol for symbol in candidates if symbol.name == name), None)

    def get_functions_at(self, address: int) -> list[elf.Symbol]:
        return self._get_symbols_by_key(self._address_table, address)

    def get_patchable_size(self, function: elf.Symbol) -> int:
        """Return the number of bytes that may be overwritten: those of `function` and of its alignment padding."""
        next_index = bisect_left(self._address_table, (function.address + 1) << _SYMBOL_INDEX_BITS)
        if next_index == len(self._address_table):
            return function.size
        next_address = self._address_table[next_index] >> _SYMBOL_INDEX_BITS
        padding = -(function.address + function.size) % _FUNCTION_ALIGNMENT
        return min(next_address - function.address, function.size + padding)

    def _get_symbols_by_key(self, table: memoryview, key: int) -> list[elf.Symbol]:
        start = bisect_left(table, key << _SYMBOL_INDEX_BITS)
        stop = bisect_left(table, (key + 1) << _SYMBOL_INDEX_BITS)
        symbol_indexes = [entry & _SYMBOL_INDEX_MASK for entry in table[start:stop]]
        return [self.file.read_symbols(index, index + 1)[0] for index in symbol_indexes]


def get_local_symbols(library: WheelLibrary, object_name: str) -> dict[str, elf.Symbol]:
    """Return the local functions and variables of the object `object_name`, by identifier.

    Templates, clones and overloaded identifiers are omitted. The result is empty unless the object's name is unique.
    """
    ranges = library.object_ranges.get(object_name, [])
    if len(ranges) != 1:
        return {}
    overloads: dict[str, list[elf.Symbol]] = {}
    for symbol in library.file.read_symbols(*ranges[0]):
        components, is_template = parse_symbol(symbol.name)
        if symbol.kind in (elf.STT_FUNC, elf.STT_OBJECT) and components and not is_template and "." not in symbol.name:
            overloads.setdefault(components[-1], []).append(symbol)
    return {identifier: symbols[0] for identifier, symbols in overloads.items() if len(symbols) == 1}


def _build_index(file: elf.ElfFile) -> _SymbolIndex:
    """Index `.symtab`, where the local symbols of each object follow its STT_FILE symbol.

    Hidden symbols have local binding too. Depending on the linker, they either keep their visibility in `st_other` or
    follow an STT_FILE symbol without a name.
    """
    name_entries = []
    address_entries = []
    object_ranges: dict[str, list[tuple[int, int]]] = {}
    object_name = ""
    object_start = 0
    for index, (name_offset, st_info, st_other, section_index, address, _) in enumerate(file.iter_raw_symbols()):
        symbol_type = st_info & 0xF
        is_local = st_info >> 4 == elf.STB_LOCAL
        if object_name and (symbol_type == elf.STT_FILE or not is_local):
            object_ranges.setdefault(object_name, []).append((object_start, index))
            object_name = ""
        if symbol_type == elf.STT_FILE:
            object_name = _get_source_file_name(file.read_raw_name(name_offset).decode(errors="replace"))
            object_start = index + 1
        elif section_index:
            visibility = st_other & 0x3
            if not is_local or visibility or not object_name:
                name_entries.append(zlib.crc32(file.read_raw_name(name_offset)) << _SYMBOL_INDEX_BITS | index)
            if symbol_type == elf.STT_FUNC:
                address_entries.append(address << _SYMBOL_INDEX_BITS | index)
    return {
        "name_table": array("Q", sorted(name_entries)).tobytes(),
        "address_table": array("Q", sorted(address_entries)).tobytes(),
        "object_ranges": object_ranges,
        "loader_calls": file.read_init_and_fini_arrays(),
    }


def _get_source_file_name(file_symbol_name: str) -> str:
    """Return the source's file name. For a CUDA source, the STT_FILE symbol names nvcc's temporary file."""
    file_name = file_symbol_name.rpartition("/")[2]
    match = _NVCC_TEMPORARY_NAME.fullmatch(file_name)
    if match:
        return f"{match[1]}.cu"
    return file_name
