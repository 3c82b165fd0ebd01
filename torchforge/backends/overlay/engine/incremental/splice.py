"""Combines a partial object with the reference object into one that is equivalent to a whole compile.

A definition that both objects have is taken from the partial object, unless it is a stub. References to the other copy
are redirected. A section that nothing needs any more loses its symbols and relocations, but stays in the file, so that
the unwind and debug tables remain valid.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from torchforge.backends.overlay.engine.incremental.function_bodies import STUB_SYMBOL
from torchforge.backends.overlay.engine.incremental.relocatable import (
    ABSOLUTE_SECTION,
    SHF_WRITE,
    SHT_NOBITS,
    SHT_PROGBITS,
    STT_SECTION,
    Section,
    SymbolEntry,
    UnsupportedObjectError,
    render_object,
)
from torchforge.backends.overlay.engine.incremental.section_graph import UNWIND_SECTION, SectionGraph
from torchforge.runtime import elf
from torchforge.runtime.graph_search import find_reachable

_PARTIAL = 0
_REFERENCE = 1
_INITIALIZER_SECTION = b".text.startup"
_RELOCATED_CONSTANT_SECTION = b"data.rel.ro"
# Clang numbers these names in the order of emission, so they can mean different things in the two objects.
_UNSTABLE_NAME = re.compile(rb"(?!DW\.ref\.)(?:__cxx_global|__omp|.*(?:\$_|\.))")
_UNNAMED_TYPE = re.compile(rb"\$_\d+")
_DIGITS = re.compile(rb"\d+")

_Location = tuple[int, int]
"""_PARTIAL or _REFERENCE, and the index of a section in that object."""


def splice_objects(partial: SectionGraph, reference: SectionGraph, stale_sections: Collection[int]) -> bytes:
    """Return the combined object. Raise UnsupportedObjectError if it could differ from a whole compile."""
    splicer = _Splicer(partial, reference)
    splicer.check_equivalence(stale_sections)
    return splicer.render_object()


class _Splicer:
    def __init__(self, partial: SectionGraph, reference: SectionGraph) -> None:
        self._graphs = (partial, reference)
        self._replacements: dict[_Location, _Location] = {}
        """For each section that is not used because both objects have it, the other copy."""
        self._match_sections()
        self._public_definitions = {
            symbol.name: (side, symbol)
            for side in (_REFERENCE, _PARTIAL)
            for symbol in self._graphs[side].file.symbols
            if symbol.section and symbol.binding != elf.STB_LOCAL
        }
        self._targets = [
            [self._resolve_section(side, symbol) for symbol in graph.file.symbols]
            for side, graph in enumerate(self._graphs)
        ]
        """For each symbol of each object, the section that it is in after the splice, or None."""
        self._live_sections = find_reachable(self._find_roots(), self._get_successors)

    def check_equivalence(self, stale_sections: Collection[int]) -> None:
        partial, reference = self._graphs
        if _get_strong_names(partial) != _get_strong_names(reference):
            raise UnsupportedObjectError("the two objects have different strong definitions")
        reused_sections = {index for side, index in self._live_sections if side == _REFERENCE}
        for index in reused_sections.intersection(stale_sections):
            raise UnsupportedObjectError(f"{reference.file.sections[index].name!r} is stale, and was not compiled")
        partial_variables = {_remove_numbering(symbol.name) for symbol in _iter_variables(partial, partial.definitions)}
        for symbol in _iter_variables(reference, reused_sections):
            if _remove_numbering(symbol.name) in partial_variables:
                raise UnsupportedObjectError(f"the variable {symbol.name!r} could exist twice")
        # Only the partial object's initializers run. A template's variable can have an effect without being used.
        for index, section in reference.file.sections.items():
            if section.name != _INITIALIZER_SECTION:
                continue
            for symbol in _iter_variables(reference, reference.get_referenced_sections(index)):
                variable = reference.file.sections[symbol.section]
                is_mutable = variable.flags & SHF_WRITE and _RELOCATED_CONSTANT_SECTION not in variable.name
                is_needed = symbol.section in reused_sections or symbol.binding != elf.STB_LOCAL
                if is_mutable and is_needed and (_REFERENCE, symbol.section) not in self._replacements:
                    raise UnsupportedObjectError(f"the variable {symbol.name!r} would not be initialized")

    def render_object(self) -> bytes:
        locations = [(side, index) for side, graph in enumerate(self._graphs) for index in graph.file.sections]
        unwind_locations = [location for location in locations if self._get_section(location).name == UNWIND_SECTION]
        # Not every linker accepts several unwind tables in an object, so they are concatenated at the end.
        locations = [location for location in locations if location not in unwind_locations]
        output_indexes = {location: index for index, location in enumerate(locations, 1)}
        table = _SymbolTable(output_indexes)
        table.add_symbols(self._iter_output_symbols(output_indexes))

        def convert_section(location: _Location) -> Section:
            side, index = location
            section = self._get_section(location)
            symbols = self._graphs[side].file.symbols
            is_loaded = index in self._graphs[side].symbol_references
            if is_loaded and location not in self._live_sections:
                return _disable_section(section)
            symbol_indexes = section.list_relocation_symbols()
            # An unwind or debug table describes the code in its own object, even if that has been replaced.
            new_indexes = {
                old: table.get_index(
                    symbols[old], self._targets[side][old] if is_loaded else (side, symbols[old].section)
                )
                for old in set(symbol_indexes)
            }
            return section.with_symbol_indexes([new_indexes[old] for old in symbol_indexes])

        sections = list(map(convert_section, locations))
        unwind_tables = list(map(convert_section, unwind_locations))
        if len(unwind_tables) == len(self._graphs):
            unwind_tables = [unwind_tables[_PARTIAL].with_appended(unwind_tables[_REFERENCE])]
        return render_object(self._graphs[_PARTIAL].file.file_header, [*sections, *unwind_tables], table.symbols)

    def _match_sections(self) -> None:
        partial, reference = self._graphs
        reference_sections = dict(_iter_stable_names(reference))
        stubs = partial.find_users_of_import(STUB_SYMBOL.encode())
        for name, index in _iter_stable_names(partial):
            old_index = reference_sections.get(name)
            if old_index is None:
                continue
            if index not in stubs:
                self._replacements[_REFERENCE, old_index] = (_PARTIAL, index)
            # A name that a macro has numbered can belong to another function in the reference.
            elif partial.source_lines.get(index, [0])[0] == reference.source_lines.get(old_index, [None])[0]:
                self._replacements[_PARTIAL, index] = (_REFERENCE, old_index)
        for index in stubs:
            if (_PARTIAL, index) not in self._replacements:
                raise UnsupportedObjectError(f"the reference has no code for {partial.file.sections[index].name!r}")
        if not self._replacements.keys().isdisjoint(self._replacements.values()):
            raise UnsupportedObjectError("the two objects have different aliases")

    def _resolve_section(self, side: int, symbol: SymbolEntry) -> _Location | None:
        if symbol.binding != elf.STB_LOCAL:
            side, symbol = self._public_definitions.get(symbol.name, (side, symbol))
        if symbol.section <= 0:
            return None
        return self._replacements.get((side, symbol.section), (side, symbol.section))

    def _find_roots(self) -> Iterator[_Location]:
        """Yield the sections of the partial object, except those that only the attribute `used` has added."""
        yield from self._replacements.values()
        for side, graph in enumerate(self._graphs):
            for index in graph.personality_sections:
                yield self._replacements.get((side, index), (side, index))
        partial = self._graphs[_PARTIAL]
        for index in partial.symbol_references:
            is_strong = any(symbol.binding == elf.STB_GLOBAL for symbol in partial.definitions.get(index, ()))
            if is_strong or partial.file.sections[index].kind not in (SHT_PROGBITS, SHT_NOBITS):
                yield self._replacements.get((_PARTIAL, index), (_PARTIAL, index))

    def _get_successors(self, location: _Location) -> Iterator[_Location]:
        side, index = location
        return filter(None, map(self._targets[side].__getitem__, self._graphs[side].symbol_references[index]))

    def _get_section(self, location: _Location) -> Section:
        side, index = location
        return self._graphs[side].file.sections[index]

    def _iter_output_symbols(self, output_indexes: dict[_Location, int]) -> Iterator[SymbolEntry]:
        """Yield the symbols of the live sections, and the undefined symbols that those refer to."""
        for side, graph in enumerate(self._graphs):
            references: set[int] = set()
            for index, symbol_indexes in graph.symbol_references.items():
                if (side, index) in self._live_sections:
                    references |= symbol_indexes
            for index, (symbol, target) in enumerate(zip(graph.file.symbols, self._targets[side])):
                if target is None:
                    if index in references or (symbol.section == ABSOLUTE_SECTION and side == _PARTIAL):
                        yield symbol
                elif symbol.section and symbol.kind != STT_SECTION and target in self._live_sections:
                    size = symbol.size if target[0] == side else self._get_section(target).size
                    yield symbol._replace(section=output_indexes[target], size=size)


class _SymbolTable:
    """The symbols of the result, which start with one for each section."""

    def __init__(self, output_indexes: dict[_Location, int]) -> None:
        self._output_indexes = output_indexes
        self.symbols = [SymbolEntry(b"", 0, elf.STB_LOCAL, 0, 0, 0, 0)]
        self.symbols += [
            SymbolEntry(b"", STT_SECTION, elf.STB_LOCAL, 0, index, 0, 0) for index in output_indexes.values()
        ]
        self._indexes: dict[tuple[bytes, int], int] = {}

    def add_symbols(self, symbols: Iterator[SymbolEntry]) -> None:
        for symbol in sorted(symbols, key=lambda symbol: symbol.binding != elf.STB_LOCAL):
            key = (symbol.name, symbol.section if symbol.binding == elf.STB_LOCAL else 0)
            if key not in self._indexes:
                self._indexes[key] = len(self.symbols)
                self.symbols.append(symbol)

    def get_index(self, symbol: SymbolEntry, location: _Location | None) -> int:
        """Return the index for `symbol` of an input object. If it is local, `location` is its section."""
        if symbol.binding != elf.STB_LOCAL:
            return self._indexes[symbol.name, 0]
        if location is None:
            return 0
        section = self._output_indexes[location]
        return section if symbol.kind == STT_SECTION else self._indexes[symbol.name, section]


def _iter_stable_names(graph: SectionGraph) -> Iterator[tuple[bytes, int]]:
    """Yield the names and the index of each section that has a single definition, which may have aliases."""
    for index, symbols in graph.definitions.items():
        if graph.file.sections[index].name != _INITIALIZER_SECTION and not any(symbol.value for symbol in symbols):
            yield from ((symbol.name, index) for symbol in symbols if not _UNSTABLE_NAME.match(symbol.name))


def _iter_variables(graph: SectionGraph, sections: Collection[int]) -> Iterator[SymbolEntry]:
    for index in sections:
        yield from (symbol for symbol in graph.definitions.get(index, ()) if symbol.kind != elf.STT_FUNC)


def _get_strong_names(graph: SectionGraph) -> set[bytes]:
    return {symbol.name for symbol in graph.file.symbols if symbol.section and symbol.binding == elf.STB_GLOBAL}


def _remove_numbering(name: bytes) -> bytes:
    """Return `name` without the numbers of unnamed types, which also change the lengths in a mangled name."""
    return _DIGITS.sub(b"", name) if _UNNAMED_TYPE.search(name) else name


def _disable_section(section: Section) -> Section:
    if section.kind in (SHT_PROGBITS, SHT_NOBITS):
        return section._replace(relocations=b"")
    # The loader would call the entries of an `.init_array`.
    return section._replace(size=0, content=b"", relocations=b"")
