"""Selects the hidden variables for which the overlay uses the wheel's storage.

Each object that uses an inline variable, a static member of a template or a static variable of an inline function has a
weak definition of it, and the linker keeps one for each library. If it is hidden, the wheel's code has its address
built in, so the overlay's references are the ones that must change. `fixups` does that.

The storage gets the overlay's initial value before any code runs. Sharing is therefore correct even if an edit changed
the variable, provided that the new definition fits. If it does not fit, the edit has affected every user of the
variable, so all of them are in the overlay and use its own definition.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from torchforge.backends.overlay.engine.cache import get_or_compute
from torchforge.backends.overlay.engine.compile_plan import CompilePlan, CompileUnit
from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.backends.overlay.engine.link.library import WheelLibrary
from torchforge.backends.overlay.engine.link.mangling import GUARD_PREFIX, find_identifiers, get_guard_symbol
from torchforge.backends.overlay.engine.link.object_file import ObjectFile, WeakVariable
from torchforge.runtime import elf
from torchforge.runtime.files import get_file_signature
from torchforge.tools.process import run_captured

_CODE_MODEL_FLAG = "-mcmodel=medium"
_THRESHOLD_FLAG = "-mlarge-data-threshold=0"


def get_code_model_flags(config: OverlayConfig) -> list[str]:
    """Return the flags with which code reaches variables through 64-bit offsets: the wheel can be over 2 GiB away."""
    flags = [_CODE_MODEL_FLAG, _THRESHOLD_FLAG]
    if config.get_value("FORGE_COMPILER_FAMILY") != "clang":
        return flags
    compiler = config.get_value("CMAKE_CXX_COMPILER")

    def probe_compiler() -> list[str]:
        # A Clang that does not have the threshold treats all data as large.
        result = run_captured([compiler, *flags, "-Werror", "-fsyntax-only", "-x", "c++", "/dev/null"])
        return flags if result.ok else [_CODE_MODEL_FLAG]

    return get_or_compute(config, "code-model-flags", probe_compiler, get_file_signature(compiler))


def select_shared_variables(
    plan: CompilePlan, objects: Mapping[CompileUnit, ObjectFile]
) -> dict[str, dict[str, elf.Symbol]]:
    """Return, by library and then by name, the wheel's symbol for each variable whose storage `objects` must use."""
    variables_by_library: dict[str, dict[str, WeakVariable]] = {}
    for unit, object_file in objects.items():
        # The linker keeps the first definition.
        variables_by_library[unit.library] = object_file.weak_variables | variables_by_library.get(unit.library, {})
    return {
        name: _select_in_library(plan.context.libraries[name], variables, plan.affected_names)
        for name, variables in variables_by_library.items()
    }


def has_global_guard(object_file: ObjectFile) -> bool:
    """Return whether the object's static initializer constructs a variable that other objects define too."""
    return any(
        name.startswith(GUARD_PREFIX)
        and not name.startswith(f"{GUARD_PREFIX}Z")
        and variable.symbol.kind == elf.STT_OBJECT
        for name, variable in object_file.weak_variables.items()
    )


def _select_in_library(
    library: WheelLibrary, variables: Mapping[str, WeakVariable], affected_names: Collection[str]
) -> dict[str, elf.Symbol]:
    shared_symbols = {}
    for name, variable in variables.items():
        old_symbol = library.find_symbol(name)
        if old_symbol and _needs_sharing(variable, old_symbol, affected_names) and _fits(library, variable, old_symbol):
            shared_symbols[name] = old_symbol
    # A guard describes one instance of its variable, so either both are shared or neither.
    for name in variables:
        guard = get_guard_symbol(name)
        has_guard = guard in variables or library.find_symbol(guard)
        if has_guard and not (name in shared_symbols and guard in shared_symbols):
            shared_symbols.pop(name, None)
            shared_symbols.pop(guard, None)
    return shared_symbols


def _needs_sharing(variable: WeakVariable, old_symbol: elf.Symbol, affected_names: Collection[str]) -> bool:
    symbol = variable.symbol
    if symbol.is_exported == old_symbol.is_exported:
        # The dynamic loader binds the wheel to the overlay's definition of an exported variable.
        return not symbol.is_exported
    if old_symbol.is_exported and old_symbol.kind == elf.STT_TLS:
        return False
    # Either an edit changed the visibility and so affects every user, or the wheel's compiler chose another one.
    return find_identifiers(symbol.name).isdisjoint(affected_names)


def _fits(library: WheelLibrary, variable: WeakVariable, old_symbol: elf.Symbol) -> bool:
    if (old_symbol.kind, old_symbol.size) != (variable.symbol.kind, variable.symbol.size):
        return False
    if old_symbol.address % variable.alignment or library.file.get_section_alignment(old_symbol) < variable.alignment:
        return False
    return library.file.is_writable(old_symbol) or not variable.is_writable
