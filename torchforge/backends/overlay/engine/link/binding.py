"""The result of comparing the new objects with the wheel: what to patch, import, export and interpose."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from torchforge.backends.overlay.engine.compile_plan import CompileUnit, LinkRequirements
from torchforge.common.errors import Finding
from torchforge.runtime import elf


class WheelAddress(NamedTuple):
    library: str
    """The CMake target name of one of the wheel's libraries."""
    offset: int
    """The distance from that library's load address."""


class PatchKind(Enum):
    REDIRECT_FUNCTION = auto()
    """The old function jumps to `overlay_symbol`."""
    TRAP_FUNCTION = auto()
    """The old function, which an edit removed, throws `error_message`."""
    REPLACE_INITIALIZER = auto()
    """The old static initializer calls `overlay_symbol` instead. Without one, it does nothing."""
    FILTER_INITIALIZER = auto()
    """The old static initializer runs, but does not register the kernels that the unit's slice replaces."""
    SKIP_LOADER_CALL = auto()
    """The entry of `.init_array` or `.fini_array` points to a function that does nothing."""
    TRAP_DISPATCH_SLOT = auto()
    """The slot, unless it is null, points to a function that throws `error_message`."""


class Patch(NamedTuple):
    """One modification of the wheel's code or data, which `support/start.cpp` applies at load time."""

    kind: PatchKind
    location: WheelAddress
    unit: CompileUnit
    overlay_symbol: str = ""
    error_message: str = ""


class SharedVariable(NamedTuple):
    """A variable that the overlay defines, but whose storage is the wheel's. See `shared_variables`."""

    unit: CompileUnit
    old_symbol: elf.Symbol
    is_placeholder: bool = False
    """Whether no new object defines it, so that it keeps the wheel's initial value. See `placeholders`."""


class SymbolChanges(NamedTuple):
    """The changes to the symbols of one library's objects before they are linked. See `library_scopes`."""

    renamed: frozenset[str] = frozenset()
    weakened: frozenset[str] = frozenset()


@dataclass
class Binding:
    """Only `bind_symbols` modifies the fields. A symbol of the overlay has its name after `symbol_changes`."""

    patches: list[Patch] = field(default_factory=list)
    imports: dict[str, WheelAddress] = field(default_factory=dict)
    """The wheel's hidden and local symbols that the overlay refers to, by name."""
    hidden_functions: set[str] = field(default_factory=set)
    """The wheel's functions that a new object declares hidden. See `placeholders`."""
    omitted_functions: set[str] = field(default_factory=set)
    """The functions that only an omitted CUDA source can define. See `placeholders`."""
    exports: set[str] = field(default_factory=set)
    """The symbols that the overlay exports. All others become local."""
    interposed: set[str] = field(default_factory=set)
    """The exports that the wheel exports too, and that must resolve to the overlay."""
    shared_variables: dict[str, SharedVariable] = field(default_factory=dict)
    symbol_changes: dict[CompileUnit, SymbolChanges] = field(default_factory=dict)
    """The units whose objects cannot be linked as they are."""
    undefined: dict[str, CompileUnit] = field(default_factory=dict)
    """The symbols that no new object defines, each with the first unit that refers to it."""
    initializers_by_unit: dict[CompileUnit, list[str]] = field(default_factory=dict)
    """The units to link, in link order, each with the names of its static initializers."""
    kernel_registrar: elf.Symbol | None = None
    """The wheel's `torch::Library::_impl`, if a FILTER_INITIALIZER patch has to intercept its calls."""
    requirements: LinkRequirements = field(default_factory=LinkRequirements)
    """What has to be compiled for the binding to be complete. This includes what is compiled already."""
    findings: list[Finding] = field(default_factory=list)
