"""Searches a library for defined symbols, and for strings that identify a stub or a release."""

import mmap
import re
from collections.abc import Sequence
from pathlib import Path

from torchforge.discovery.cache import run_cached_probe
from torchforge.runtime.elf import ElfFile

# The first member of an archive is its symbol index. These locate the name, the size and the content of that member.
_ARCHIVE_INDEX_NAME = slice(8, 15)
_ARCHIVE_INDEX_SIZE = slice(56, 66)
_ARCHIVE_INDEX_OFFSET = 68
_COMPARED_PREFIX_SIZE = 2**16
_STUB_MESSAGE_PATTERN = rb"You are running using the stub version of \w+"
_MAX_STUB_SIZE = 4 * 2**20


def has_any_symbol(library: Path, symbols: Sequence[str]) -> bool:
    """Return whether the shared library or archive `library` defines one of `symbols`; False for any other file."""
    # The result is wrapped in a list so that False is cached too.
    (is_defined,) = run_cached_probe(f"defines {symbols}", [library], lambda: [_search_symbols(library, symbols)])
    return is_defined


def find_strings(library: Path, pattern: bytes) -> list[str]:
    """Return the distinct matches of `pattern` in `library`, or of its group if it has one.

    A pattern that starts with a literal is the fastest.
    """
    # The result is wrapped in a list so that an empty one is cached too.
    (strings,) = run_cached_probe(f"strings {pattern!r}", [library], lambda: [_search_strings(library, pattern)])
    return strings


def get_stub_evidence(library: Path) -> str:
    """Return the evidence that `library` is one of NVIDIA's link-time stubs, or "" if it is a real library."""
    if library.stat().st_size > _MAX_STUB_SIZE:
        return ""
    stub_messages = find_strings(library, _STUB_MESSAGE_PATTERN)
    if stub_messages:
        return f'It contains the string "{stub_messages[0]}".'
    # The driver's stub has no such message.
    real_path = library.resolve()
    if real_path.parent.name == "stubs":
        return f"It is {real_path}."
    return ""


def is_same_build(first_library: Path, second_library: Path) -> bool:
    """Return whether two libraries have the same size and the same first pages, which contain the build ID."""
    with first_library.open("rb") as first_file, second_library.open("rb") as second_file:
        if first_library.stat().st_size != second_library.stat().st_size:
            return False
        return first_file.read(_COMPARED_PREFIX_SIZE) == second_file.read(_COMPARED_PREFIX_SIZE)


def _search_strings(library: Path, pattern: bytes) -> list[str]:
    try:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return sorted({match.decode(errors="replace") for match in re.findall(pattern, data)})
    except OSError, ValueError:
        return []


def _search_symbols(library: Path, symbols: Sequence[str]) -> bool:
    terminated_names = tuple(symbol.encode() + b"\0" for symbol in symbols)
    try:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if data[:2] == b"!<":
                return _search_archive_index(data, terminated_names)
            return _search_dynamic_symbols(library, terminated_names)
    except OSError, ValueError:
        return False


def _search_archive_index(data: mmap.mmap, terminated_names: tuple[bytes, ...]) -> bool:
    """Search the index that the linker uses, which consists of a count, that many offsets, and the names."""
    integer_size = 8 if data[_ARCHIVE_INDEX_NAME] == b"/SYM64/" else 4
    symbol_count = int.from_bytes(data[_ARCHIVE_INDEX_OFFSET : _ARCHIVE_INDEX_OFFSET + integer_size], "big")
    names_start = _ARCHIVE_INDEX_OFFSET + integer_size * (symbol_count + 1)
    names_end = _ARCHIVE_INDEX_OFFSET + int(data[_ARCHIVE_INDEX_SIZE])
    name_table = b"\0" + data[names_start:names_end]
    return any(b"\0" + name in name_table for name in terminated_names)


def _search_dynamic_symbols(library: Path, terminated_names: tuple[bytes, ...]) -> bool:
    elf_file = ElfFile(library, dynamic=True)
    string_table = elf_file.read_raw_tables()[1]
    for name_offset, _, _, section_index, _, _ in elf_file.iter_raw_symbols():
        # An undefined symbol has section index 0.
        if section_index and string_table.startswith(terminated_names, name_offset):
            return True
    return False
