"""Keeps the symbols of different libraries apart, although all new objects are linked into one overlay.

In a full build each library has its own copy of a hidden symbol, and two libraries may both define an exported one, as
when CMake compiles a source into both. A hidden symbol that another library has too therefore gets the name of its
library as a suffix. An exported one is made weak, so that the first definition is used, as the dynamic loader would.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from itertools import filterfalse

from torchforge.backends.overlay.engine.compile_plan import CompileUnit
from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.backends.overlay.engine.link.binding import Binding, SymbolChanges
from torchforge.backends.overlay.engine.link.library import open_elf
from torchforge.backends.overlay.engine.link.mangling import is_runtime_symbol
from torchforge.backends.overlay.engine.link.object_file import ObjectFile, is_user_variable
from torchforge.backends.overlay.engine.wheel import WheelLibraries
from torchforge.runtime import elf
from torchforge.runtime.digest import compute_json_digest
from torchforge.runtime.files import get_file_signature, write_atomically

_COPY_DIRECTORY = "renamed-objects"


class LibraryScopes:
    def __init__(
        self,
        libraries: WheelLibraries,
        objects: Mapping[CompileUnit, ObjectFile],
        base_objects: Mapping[CompileUnit, ObjectFile],
        shared_variables: Mapping[str, Collection[str]],
    ) -> None:
        """`shared_variables` has, by library, the names of the variables that use that library's storage."""
        self._libraries = libraries
        self._objects = objects
        self._definitions: dict[str, dict[str, elf.Symbol]] = {unit.library: {} for unit in objects}
        references: dict[str, set[str]] = {library: set() for library in self._definitions}
        for unit, object_file in objects.items():
            self._definitions[unit.library].update((symbol.name, symbol) for symbol in object_file.weak_definitions)
            self._definitions[unit.library].update(object_file.strong_definitions)
            references[unit.library].update(filterfalse(is_runtime_symbol, object_file.undefined_names))
        for unit, base_object in base_objects.items():
            # The edits may have moved such a definition to another library, so the wheel's is not to be used.
            references[unit.library].difference_update(base_object.strong_definitions)
        self._renamed_names = {
            # Exported under its own name, the overlay's unused storage would interpose other libraries' variables.
            library: {name for name in shared_variables[library] if definitions[name].is_exported}
            for library, definitions in self._definitions.items()
        }
        self._weakened_names: set[str] = set()
        if len(self._definitions) > 1:
            self._separate_libraries(references)

    def get_link_name(self, library: str, name: str) -> str:
        """Return the name in the overlay of the symbol that the objects of `library` know as `name`."""
        return name + _get_suffix(library) if name in self._renamed_names[library] else name

    def is_defined(self, library: str, name: str) -> bool:
        """Return whether a reference to `name` in an object of `library` resolves to a new object."""
        link_name = self.get_link_name(library, name)
        return any(
            name in definitions and self.get_link_name(other, name) == link_name
            for other, definitions in self._definitions.items()
        )

    def get_symbol_changes(self, unit: CompileUnit) -> SymbolChanges:
        renamed_names = self._renamed_names[unit.library]
        if not (renamed_names or self._weakened_names):
            return SymbolChanges()
        object_file = self._objects[unit]
        return SymbolChanges(
            renamed=frozenset(symbol.name for symbol in object_file.symbols if symbol.name in renamed_names),
            weakened=frozenset(self._weakened_names.intersection(object_file.strong_definitions)),
        )

    def _separate_libraries(self, references: Mapping[str, set[str]]) -> None:
        names_by_library = {
            library: {*definitions, *filter(self._libraries[library].find_symbol, references[library])}
            for library, definitions in self._definitions.items()
        }
        library_counts = Counter(name for names in names_by_library.values() for name in names)
        for library, names in names_by_library.items():
            for name in names:
                if library_counts[name] == 1 or name.startswith("DW.ref."):
                    continue
                if self._is_hidden(library, name):
                    self._renamed_names[library].add(name)
                elif sum(name in definitions for definitions in self._definitions.values()) > 1:
                    self._weakened_names.add(name)

    def _is_hidden(self, library: str, name: str) -> bool:
        symbol = self._definitions[library].get(name)
        if symbol and not symbol.is_exported:
            return True
        if symbol and symbol.binding != elf.STB_GLOBAL and is_user_variable(symbol):
            # `shared_variables` has decided whether its visibility in the wheel still holds.
            return False
        old_symbol = self._libraries[library].find_symbol(name)
        return old_symbol is not None and not old_symbol.is_exported


def sort_in_lookup_order(units: Iterable[CompileUnit], libraries: WheelLibraries) -> list[CompileUnit]:
    """Return `units` with those of each library ahead of those of the libraries that it depends on."""
    units = list(units)
    files = {name: libraries[name].file for name in {unit.library for unit in units}}
    file_names = {file.path.name for file in files.values()}
    dependency_counts = {name: len(file_names.intersection(file.linkage.needed)) for name, file in files.items()}
    return sorted(units, key=lambda unit: -dependency_counts[unit.library])


def prepare_link_inputs(config: OverlayConfig, binding: Binding) -> list[str]:
    """Return the objects to link, relative to the work directory. One whose symbols must change is copied."""
    directory = config.work_directory
    paths = []
    for unit in binding.initializers_by_unit:
        if unit.is_secondary:
            continue
        path = unit.object_path
        if unit in binding.symbol_changes:
            renamed, weakened = binding.symbol_changes[unit]
            original = directory / path
            key = compute_json_digest([path, get_file_signature(original), sorted(renamed), sorted(weakened)])
            path = f"{_COPY_DIRECTORY}/{key}-{original.name}"
            if not (directory / path).exists():
                content = open_elf(original).render_with_renamed_symbols(renamed, _get_suffix(unit.library), weakened)
                write_atomically(directory / path, content)
        paths.append(path)
    for copy in (directory / _COPY_DIRECTORY).glob("*.o"):
        if f"{_COPY_DIRECTORY}/{copy.name}" not in paths:
            copy.unlink()
    return paths


def _get_suffix(library: str) -> str:
    """Return a suffix that demanglers show as that of a clone."""
    return f".{library}"
