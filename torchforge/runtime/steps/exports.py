"""usage: run.py steps.exports LIBRARY OUTPUT

Write a digest of the symbols that the shared LIBRARY exports to OUTPUT, unless OUTPUT already has it. Targets that link
LIBRARY depend on OUTPUT instead, so they are relinked only when the exports change. Three more files are written:

- OUTPUT.needed lists the undefined symbols of LIBRARY.
- OUTPUT.fit has a digest of the symbols that any library of the build needs, and of those among them that LIBRARY has.
  forge repeats its audit of the installed libraries when it changes.
- OUTPUT.seen has the cache key of the last complete run.
"""

from __future__ import annotations

import os
from array import array
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from torchforge.runtime.digest import compute_digest
from torchforge.runtime.elf import STB_WEAK, STT_FUNC, ElfFile
from torchforge.runtime.files import read_bytes_or_empty, read_text_or_empty, write_atomically, write_if_changed

_DIGEST_LENGTH = 64
# A symbol table entry has the name offset (4 bytes), info (1), other (1), section (2), address (8) and size (8).
_SYMBOL_BYTES = 24
_INFO_OFFSET = 4
_ADDRESS_OFFSET = 8


class _DynamicSymbols(NamedTuple):
    """Both lists omit weak symbols, which appear and disappear with each use of an inline function or a template."""

    exported: list[bytes]
    undefined: list[bytes]


def main(arguments: list[str]) -> None:
    library_path, output = arguments
    library = ElfFile(Path(library_path), dynamic=True)
    table_digest = _compute_symbol_table_digest(library)
    if os.path.exists(output) and read_text_or_empty(f"{output}.seen") == _get_cache_key(table_digest, output):
        return
    write_atomically(f"{output}.seen", "")
    symbols = _read_dynamic_symbols(library)
    write_if_changed(f"{output}.needed", b"\n".join(sorted(symbols.undefined)))
    # The key is taken before the other libraries' lists are read, since those may be written concurrently.
    cache_key = _get_cache_key(table_digest, output)

    required_names = {name for path in _find_needed_lists(output) for name in read_bytes_or_empty(path).split()}
    # This includes weak symbols, because another library may depend on an explicit template instantiation.
    all_names = library.read_raw_tables()[1].split(b"\0")
    _write_digest(f"{output}.fit", [*sorted(required_names), b"", *sorted(required_names.intersection(all_names))])
    _write_digest(output, sorted(symbols.exported))
    write_atomically(f"{output}.seen", cache_key)


def _compute_symbol_table_digest(library: ElfFile) -> str:
    """Return a digest of all that `_read_dynamic_symbols` reads. It is much faster, and most edits do not change it."""
    symbol_table, string_table = library.read_raw_tables()
    parts = [repr(_get_linked_names(library)).encode(), string_table]
    # Slices with a stride read one byte of every entry, which avoids a Python loop over the symbols.
    parts += [symbol_table[offset::_SYMBOL_BYTES] for offset in range(_ADDRESS_OFFSET)]
    is_variable_by_info = bytes(info & 15 != STT_FUNC for info in range(256))
    is_variable = symbol_table[_INFO_OFFSET::_SYMBOL_BYTES].translate(is_variable_by_info)
    sizes = array("Q", symbol_table)[2::3]
    parts.append(array("Q", compress(sizes, is_variable)).tobytes())
    return compute_digest(b"".join(parts), _DIGEST_LENGTH)


def _read_dynamic_symbols(library: ElfFile) -> _DynamicSymbols:
    symbols = _DynamicSymbols(exported=_get_linked_names(library), undefined=[])
    for name_offset, info, _, section, _, size in library.iter_raw_symbols():
        if info >> 4 == STB_WEAK:
            continue
        name = library.read_raw_name(name_offset)
        if not section:
            symbols.undefined.append(name)
        elif info & 15 == STT_FUNC:
            symbols.exported.append(name)
        else:
            # An executable may have a copy relocation for a variable, so its size is part of the interface.
            symbols.exported.append(b"%s %d" % (name, size))
    return symbols


def _get_linked_names(library: ElfFile) -> list[bytes]:
    """Return the SONAME and the DT_NEEDED entries of `library`."""
    linkage = library.linkage
    return [os.fsencode(name) for name in (linkage.soname, *linkage.needed)]


def _find_needed_lists(output: str) -> list[str]:
    """Return the `.needed` files of all libraries, which are in the same directory as `output`."""
    directory = os.path.dirname(output)
    return [os.path.join(directory, name) for name in sorted(os.listdir(directory)) if name.endswith(".needed")]


def _get_cache_key(table_digest: str, output: str) -> str:
    return repr([table_digest, [os.stat(path).st_mtime_ns for path in _find_needed_lists(output)]])


def _write_digest(path: str, lines: list[bytes]) -> None:
    write_if_changed(path, compute_digest(b"\n".join(lines), _DIGEST_LENGTH) + "\n")
