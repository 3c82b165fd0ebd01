"""The symbols of a newly compiled object."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from torchforge.backends.overlay.engine.compile_plan import CompileUnit
from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.backends.overlay.engine.link.library import open_elf
from torchforge.backends.overlay.engine.link.mangling import is_runtime_symbol, is_vtable_or_rtti
from torchforge.runtime import elf

_STATIC_INITIALIZER_PREFIX = "_GLOBAL__sub_I"
_COLD_PART_SUFFIX = re.compile(r"\.cold[.0-9]*$")
_ASAN_INDICATOR_PREFIX = "__odr_asan"
"""AddressSanitizer adds such a symbol for each exported variable."""


class WeakVariable(NamedTuple):
    symbol: elf.Symbol
    alignment: int
    is_writable: bool


@dataclass(frozen=True)
class ObjectFile:
    symbols: list[elf.Symbol]
    strong_definitions: dict[str, elf.Symbol]
    """The STB_GLOBAL definitions, by name."""
    weak_definitions: list[elf.Symbol]
    """The other non-local definitions: inline functions, template instantiations and their static variables."""
    weak_variables: dict[str, WeakVariable]
    """The variables among `weak_definitions` that the source code declares, and their guards, by name."""
    undefined_names: list[str]
    hidden_references: list[str]
    """The `undefined_names` that the source declares with hidden visibility."""
    initializers: list[str]

    @classmethod
    def from_unit(cls, config: OverlayConfig, unit: CompileUnit) -> ObjectFile:
        """Read the object of `unit`. Only the primary unit of a bundle gets its strong definitions and initializers."""
        file = open_elf(config.work_directory / unit.object_path)
        symbols = [
            symbol
            for symbol in file.read_symbols()
            if symbol.name and not symbol.name.startswith(_ASAN_INDICATOR_PREFIX)
        ]
        definitions = [symbol for symbol in symbols if symbol.is_defined and symbol.binding != elf.STB_LOCAL]
        strong_definitions = {}
        initializers = []
        if not unit.is_secondary:
            strong_definitions = {symbol.name: symbol for symbol in definitions if symbol.binding == elf.STB_GLOBAL}
            initializers = [symbol.name for symbol in symbols if is_static_initializer(symbol)]
        weak_variables = {
            symbol.name: WeakVariable(symbol, file.get_section_alignment(symbol), file.is_writable(symbol))
            for symbol in definitions
            if symbol.binding != elf.STB_GLOBAL and is_user_variable(symbol)
        }
        return cls(
            symbols=symbols,
            strong_definitions=strong_definitions,
            weak_definitions=[symbol for symbol in definitions if symbol.binding != elf.STB_GLOBAL],
            weak_variables=weak_variables,
            undefined_names=[symbol.name for symbol in symbols if not symbol.is_defined],
            hidden_references=[symbol.name for symbol in symbols if not (symbol.is_defined or symbol.is_visible)],
            initializers=initializers,
        )


def is_user_variable(symbol: elf.Symbol) -> bool:
    """Return whether `symbol` is a variable or a guard that neither the compiler nor the standard library declares."""
    name = symbol.name
    if symbol.kind not in (elf.STT_OBJECT, elf.STT_TLS) or is_vtable_or_rtti(name):
        return False
    if name.startswith("_Z"):
        return not is_runtime_symbol(name)
    return not name.startswith(("__", "DW.ref."))


def is_static_initializer(symbol: elf.Symbol) -> bool:
    """Return whether `symbol` is the entry point of the function that constructs an object's global variables."""
    return (
        symbol.kind == elf.STT_FUNC
        and symbol.name.startswith(_STATIC_INITIALIZER_PREFIX)
        and not _COLD_PART_SUFFIX.search(symbol.name)
    )
