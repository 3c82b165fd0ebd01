"""The references between the sections of an object that has a section for each function and variable."""

from __future__ import annotations

from torchforge.backends.overlay.engine.incremental.relocatable import (
    SHF_ALLOC,
    STT_SECTION,
    RelocatableObject,
    SymbolEntry,
)

UNWIND_SECTION = b".eh_frame"
_EXCEPTION_TABLE_PREFIX = b".gcc_except_table"
_LABEL_PREFIXES = (b".L", b"GCC_except_table")


class SectionGraph:
    def __init__(self, file: RelocatableObject, source_lines: dict[int, list[int]]) -> None:
        self.file = file
        self.source_lines = source_lines
        """The result of `read_source_lines`."""
        self.definitions: dict[int, list[SymbolEntry]] = {}
        """By section index, the functions and variables in it."""
        for symbol in file.symbols:
            if symbol.section > 0 and symbol.kind != STT_SECTION and not symbol.name.startswith(_LABEL_PREFIXES):
                self.definitions.setdefault(symbol.section, []).append(symbol)
        self.symbol_references: dict[int, set[int]] = {}
        """By the index of each section that is loaded, the indexes of the symbols that it needs."""
        self.personality_sections: set[int] = set()
        unwind_symbols = []
        for index, section in file.sections.items():
            if section.name == UNWIND_SECTION:
                unwind_symbols += section.list_relocation_symbols()
            elif section.flags & SHF_ALLOC:
                self.symbol_references[index] = set(section.list_relocation_symbols())
        self._add_unwind_references(unwind_symbols)

    def get_referenced_sections(self, index: int) -> set[int]:
        symbols = self.file.symbols
        return {symbols[symbol_index].section for symbol_index in self.symbol_references[index]} - {0}

    def find_users_of_import(self, name: bytes) -> set[int]:
        """Return the sections that refer to the undefined symbol `name`."""
        indexes = {index for index, symbol in enumerate(self.file.symbols) if symbol.name == name}
        return {index for index, references in self.symbol_references.items() if not indexes.isdisjoint(references)}

    def _add_unwind_references(self, symbol_indexes: list[int]) -> None:
        """Make each function refer to its exception table, which follows it in the relocations of `.eh_frame`."""
        function = 0
        for symbol_index in symbol_indexes:
            index = self.file.symbols[symbol_index].section
            section = self.file.sections[index]
            if section.is_code:
                function = index
            elif section.name.startswith(_EXCEPTION_TABLE_PREFIX):
                self.symbol_references[function].add(symbol_index)
            else:
                self.personality_sections.add(index)
