"""Decides how each new object replaces the wheel's object for the same source. See the package docstring."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from torchforge.backends.overlay.engine import naming, torch_layout
from torchforge.backends.overlay.engine.analysis.changes import NEW, format_path_list
from torchforge.backends.overlay.engine.analysis.tokens import find_words
from torchforge.backends.overlay.engine.codegen.slicing import IMPORT_LABEL_PREFIX
from torchforge.backends.overlay.engine.compile_plan import CompilePlan, CompileUnit
from torchforge.backends.overlay.engine.link.binding import Binding, Patch, PatchKind, SharedVariable, WheelAddress
from torchforge.backends.overlay.engine.link.library import get_local_symbols
from torchforge.backends.overlay.engine.link.library_scopes import LibraryScopes, sort_in_lookup_order
from torchforge.backends.overlay.engine.link.mangling import (
    demangle_symbol,
    get_identifier,
    is_function_symbol,
    is_runtime_symbol,
    is_vtable_or_rtti,
    parse_symbol,
)
from torchforge.backends.overlay.engine.link.object_file import ObjectFile, is_static_initializer
from torchforge.backends.overlay.engine.link.placeholders import IMPORT_SUFFIX
from torchforge.backends.overlay.engine.link.runtime_symbols import find_runtime_definitions
from torchforge.backends.overlay.engine.link.shared_variables import has_global_guard, select_shared_variables
from torchforge.backends.overlay.engine.link.wheel_objects import (
    MatchFailure,
    has_initializer_state,
    match_wheel_object,
)
from torchforge.backends.overlay.engine.syntax.outline import walk_declarations
from torchforge.common.errors import Finding
from torchforge.runtime import elf

_JUMP_SIZE = 14
"""The number of bytes that `write_jump` in `support/start.cpp` overwrites."""
_EXPLICIT_INSTANTIATION = re.compile(r"\s*template\s+\w")


def bind_symbols(plan: CompilePlan) -> Binding:
    """Bind the compiled objects of `plan`. Refusals are in the result's findings, and are not raised."""
    return _Binder(plan).bind_units()


class _Binder:
    def __init__(self, plan: CompilePlan) -> None:
        self._plan = plan
        self._tree = plan.context.tree
        self._libraries = plan.context.libraries
        self._binding = Binding()
        self._new_objects: dict[CompileUnit, ObjectFile] = {}
        self._base_objects: dict[CompileUnit, ObjectFile] = {}
        """For a unit that may have lost definitions, the object compiled from the base commit."""
        # The linker keeps the first copy of an inline function. That must be the one which every CPU can run.
        variant_order = ["", *torch_layout.VARIANT_FLAGS]
        units = sort_in_lookup_order(plan.units, self._libraries)
        for unit in sorted(units, key=lambda unit: (variant_order.index(unit.variant), unit.path)):
            object_file = ObjectFile.from_unit(plan.config, unit)
            if unit.is_base_version:
                self._base_objects[replace(unit, is_base_version=False)] = object_file
            else:
                self._new_objects[unit] = object_file
        self._overlay_definitions: set[str] = set()
        for object_file in self._new_objects.values():
            self._overlay_definitions.update(object_file.strong_definitions)
            self._overlay_definitions.update(symbol.name for symbol in object_file.weak_definitions)
        self._base_definitions = {name for file in self._base_objects.values() for name in file.strong_definitions}
        self._shared_variables = select_shared_variables(plan, self._new_objects)
        self._scopes = LibraryScopes(self._libraries, self._new_objects, self._base_objects, self._shared_variables)
        self._hidden_references = {name for file in self._new_objects.values() for name in file.hidden_references}
        self._runtime_definitions = self._find_runtime_definitions()

    def bind_units(self) -> Binding:
        for unit, new_object in self._new_objects.items():
            is_slice = unit.path in self._plan.slices
            old_symbols: list[elf.Symbol] | None = []
            if not is_slice and self._plan.source_reasons[unit.path] != NEW:
                old_symbols = self._find_old_object(unit)
            if old_symbols is None:
                continue
            self._binding.initializers_by_unit[unit] = new_object.initializers
            symbol_changes = self._scopes.get_symbol_changes(unit)
            if any(symbol_changes):
                self._binding.symbol_changes[unit] = symbol_changes
            self._bind_strong_definitions(unit, new_object)
            self._bind_weak_variables(unit, new_object)
            self._bind_weak_functions(unit, new_object)
            self._import_hidden_symbols(unit, new_object)
            self._replace_initializers(unit, new_object, old_symbols)
            self._trap_removed_functions(unit)
            if is_slice:
                self._bind_slice(unit, new_object)
            if unit.variant:
                self._bind_dispatch_slots(unit, new_object)
        return self._binding

    def _find_old_object(self, unit: CompileUnit) -> list[elf.Symbol] | None:
        """Return the local symbols of the wheel's object for `unit`, or record why there is none and return None."""
        base_object = self._base_objects.get(unit)
        match = match_wheel_object(self._plan, unit, self._new_objects[unit], base_object)
        if isinstance(match, MatchFailure) and base_object is None and unit.path not in self._tree.generated_files:
            base_unit = CompileUnit(unit.path, unit.library, unit.variant, is_base_version=True)
            self._binding.requirements.additional_units.add(base_unit)
            return None
        if match is MatchFailure.WRONG_LIBRARY:
            self._exclude_library_for_unit(unit)
            return None
        if match is MatchFailure.AMBIGUOUS:
            file_name = self._libraries[unit.library].file_name
            self._refuse_unit(unit, f"forge cannot identify its object among {unit.wheel_object_name} in {file_name}")
            return None
        return match

    def _bind_strong_definitions(self, unit: CompileUnit, new_object: ObjectFile) -> None:
        """Redirect the functions and interpose the variables that both `new_object` and the wheel define."""
        is_new_source = self._plan.source_reasons[unit.path] == NEW and unit.path not in self._tree.generated_files
        for name, symbol in new_object.strong_definitions.items():
            if symbol.is_exported:
                self._binding.exports.add(self._scopes.get_link_name(unit.library, name))
            old_symbol = self._libraries[unit.library].find_symbol(name)
            if old_symbol is None:
                continue
            if symbol.is_exported and old_symbol.is_exported and symbol.kind != elf.STT_TLS:
                self._binding.interposed.add(name)
            # A new source may take over a definition only from a source that was edited or deleted.
            if is_new_source and name not in self._base_definitions:
                self._refuse_unit(unit, f"it defines {demangle_symbol(name)}, which the wheel has from another file")
            elif symbol.kind == elf.STT_FUNC:
                self._patch_entry_point(PatchKind.REDIRECT_FUNCTION, unit, old_symbol, overlay_symbol=name)
            elif old_symbol.is_exported and not symbol.is_exported:
                self._refuse_unit(unit, f"it hides the variable {demangle_symbol(name)}, which the wheel exports")
            elif not old_symbol.is_exported and not is_vtable_or_rtti(name):
                self._binding.requirements.hidden_variables[get_identifier(name)] = unit.path

    def _bind_weak_variables(self, unit: CompileUnit, new_object: ObjectFile) -> None:
        """Give each inline variable, and each static variable of an inline function, a single instance."""
        shared_symbols = self._shared_variables[unit.library]
        for symbol in new_object.weak_definitions:
            if symbol.kind == elf.STT_FUNC:
                continue
            link_name = self._scopes.get_link_name(unit.library, symbol.name)
            if symbol.is_exported:
                self._binding.exports.add(link_name)
            if symbol.name in shared_symbols:
                self._binding.shared_variables.setdefault(link_name, SharedVariable(unit, shared_symbols[symbol.name]))
        # The old initializer of a variant that is not compiled could be the first to construct such a variable.
        if unit.variant and self._plan.analysis.changed_headers and has_global_guard(new_object):
            self._require_variants(unit, self._plan.context.baseline.variants)

    def _bind_weak_functions(self, unit: CompileUnit, new_object: ObjectFile) -> None:
        """Redirect the template instantiations that the source provides to other objects, or that the edits affect.

        Other inline functions stay local to the overlay: each source that they affect is compiled itself.
        """
        declarations = []
        if unit.path not in self._tree.generated_files:
            declarations = self._tree.get_outline(unit.path).declarations
        identifiers = set(self._plan.affected_names)
        for declaration in walk_declarations(declarations):
            identifiers.update(declaration.head_identifiers)
        has_explicit_instantiation = any(_EXPLICIT_INSTANTIATION.match(item.text) for item in declarations)
        is_c10_library = unit.library in (torch_layout.C10, torch_layout.C10_CUDA)
        includes_common_templates = has_explicit_instantiation or is_c10_library
        for symbol in new_object.weak_definitions:
            if symbol.kind != elf.STT_FUNC or is_runtime_symbol(symbol.name):
                continue
            components, is_template = parse_symbol(symbol.name)
            if not (is_template and components and components[-1] in identifiers):
                continue
            is_common = any(components[: len(prefix)] == prefix for prefix in torch_layout.COMMON_TEMPLATES)
            if is_common and not includes_common_templates:
                continue
            old_symbol = self._libraries[unit.library].find_symbol(symbol.name)
            if old_symbol:
                self._patch_entry_point(PatchKind.REDIRECT_FUNCTION, unit, old_symbol, overlay_symbol=symbol.name)

    def _import_hidden_symbols(self, unit: CompileUnit, new_object: ObjectFile) -> None:
        for name in new_object.undefined_names:
            if self._scopes.is_defined(unit.library, name):
                continue
            if self._is_omitted_function(unit, name):
                self._binding.omitted_functions.add(name)
                continue
            self._binding.undefined.setdefault(name, unit)
            old_symbol = self._libraries[unit.library].find_symbol(name)
            if old_symbol is None or name in self._runtime_definitions:
                continue
            is_hidden_reference = name in self._hidden_references
            # The linker gives hidden symbols local binding. The dynamic loader resolves the others by name.
            if old_symbol.binding != elf.STB_LOCAL and not is_hidden_reference:
                continue
            link_name = self._scopes.get_link_name(unit.library, name)
            location = WheelAddress(unit.library, old_symbol.address)
            if old_symbol.kind not in (elf.STT_FUNC, elf.STT_OBJECT):
                self._refuse_unit(unit, f"it needs {demangle_symbol(name)}, a thread-local that the wheel hides")
            elif not is_hidden_reference:
                self._binding.imports[link_name] = location
            elif old_symbol.kind == elf.STT_FUNC:
                self._binding.hidden_functions.add(link_name)
                self._binding.imports[link_name + IMPORT_SUFFIX] = location
            else:
                self._binding.shared_variables[link_name] = SharedVariable(unit, old_symbol, is_placeholder=True)

    def _is_omitted_function(self, unit: CompileUnit, name: str) -> bool:
        """Return whether `name` is a new function, which an edit may have defined in an omitted CUDA source."""
        if not (self._omitted_words and is_function_symbol(name)) or is_runtime_symbol(name):
            return False
        identifier = get_identifier(name)
        for component in parse_symbol(name).components:
            if component.startswith(torch_layout.STRUCTURED_PREFIX):
                identifier = component.removeprefix(torch_layout.STRUCTURED_PREFIX)
        if identifier not in self._omitted_words:
            return False
        needed_files = self._libraries[unit.library].file.linkage.needed
        targets = [unit.library, *(file.removeprefix("lib").removesuffix(".so") for file in needed_files)]
        return not any(target in self._libraries and self._libraries[target].find_symbol(name) for target in targets)

    @cached_property
    def _omitted_words(self) -> set[str]:
        """The identifiers in the omitted CUDA sources that were edited or added."""
        paths = [path for path in self._plan.omitted_cuda_sources if path in self._tree.differences]
        return {word for path in paths for word in find_words(self._tree.read_current_text(path))}

    def _find_runtime_definitions(self) -> set[str]:
        """Return the referenced symbols that the wheel defines, but that the compiler's own libraries provide."""
        names = {
            name
            for unit, object_file in self._new_objects.items()
            for name in object_file.undefined_names
            if is_runtime_symbol(name) and self._libraries[unit.library].find_symbol(name)
        }
        return find_runtime_definitions(self._plan.config, names)

    def _replace_initializers(self, unit: CompileUnit, new_object: ObjectFile, old_symbols: list[elf.Symbol]) -> None:
        """Disable the old object's static initializers and its constructor and destructor functions."""
        old_initializers = [symbol for symbol in old_symbols if is_static_initializer(symbol)]
        # Other objects rely on the initialization order, so the new initializer runs at the old one's position.
        # Without a one-to-one match, the new initializers run after all of the wheel's.
        replacement = ""
        if len(old_initializers) == len(new_object.initializers) == 1:
            replacement = new_object.initializers[0]
        for symbol in old_initializers:
            self._patch_entry_point(PatchKind.REPLACE_INITIALIZER, unit, symbol, overlay_symbol=replacement)
        # The overlay has its own entries for these. A redirected one would otherwise run twice.
        library = self._libraries[unit.library]
        names = {*new_object.strong_definitions, *self._base_objects.get(unit, new_object).strong_definitions}
        symbols = [*old_symbols, *filter(None, map(library.find_symbol, names))]
        addresses = {symbol.address for symbol in symbols if symbol.kind == elf.STT_FUNC}
        addresses -= {symbol.address for symbol in old_initializers}
        for entry_address, function_address in library.loader_calls.items():
            if function_address in addresses:
                location = WheelAddress(unit.library, entry_address)
                self._binding.patches.append(Patch(PatchKind.SKIP_LOADER_CALL, location, unit))

    def _trap_removed_functions(self, unit: CompileUnit) -> None:
        """Make the functions that the source defined at the base commit, and the overlay does not, throw if called."""
        if unit not in self._base_objects:
            return
        trapped_functions = []
        for name in self._base_objects[unit].strong_definitions:
            old_symbol = self._libraries[unit.library].find_symbol(name)
            if old_symbol is None or name in self._overlay_definitions:
                continue
            display_name = demangle_symbol(name)
            if old_symbol.kind != elf.STT_FUNC:
                self._refuse_unit(unit, f"it no longer defines the variable {display_name}, which the wheel has")
            elif any(name in object_file.undefined_names for object_file in self._new_objects.values()):
                self._refuse_unit(unit, f"it no longer defines {display_name} as its callers declare it")
            else:
                trapped_functions.append(display_name)
                message = f"{unit.path} no longer defines {display_name} with this signature"
                self._patch_entry_point(PatchKind.TRAP_FUNCTION, unit, old_symbol, error_message=message)
        if trapped_functions:
            cause = f"{unit.path} no longer defines some of the wheel's functions; a call to one raises an error."
            fix = "If a signature changed, change its declaration and its callers too."
            evidence = format_path_list(sorted(trapped_functions))
            self._binding.findings.append(Finding("function-dropped", "warning", cause, evidence, fix))

    def _bind_slice(self, unit: CompileUnit, new_object: ObjectFile) -> None:
        """Bind what is specific to a slice: the rest of the old object stays in use, and needs its initializer."""
        library = self._libraries[unit.library]
        label_prefix = f"{IMPORT_LABEL_PREFIX}{unit.wheel_object_name}."
        local_symbols = get_local_symbols(library, unit.wheel_object_name)
        imported_identifiers = set()
        for label in new_object.undefined_names:
            if label.startswith(label_prefix):
                identifier = label.rpartition(".")[2]
                imported_identifiers.add(identifier)
                self._binding.imports[label] = WheelAddress(unit.library, local_symbols[identifier].address)
        replaces_kernels = bool(self._plan.slices[unit.path].replaced_kernels)
        replaces_table = self._has_interposed_variable(unit, new_object)
        if not (replaces_kernels or replaces_table):
            return
        old_symbols = self._find_old_object(unit)
        if old_symbols is None:
            return
        if replaces_table:
            # The old initializer would fill the interposed table in the old layout, so it must be disabled. That is
            # correct only if it has no other work.
            if replaces_kernels or has_initializer_state(library, old_symbols, imported_identifiers):
                self._binding.requirements.unsliced_sources.add(unit.path)
            self._replace_initializers(unit, new_object, old_symbols)
            return
        self._binding.kernel_registrar = self._libraries[torch_layout.CPU].find_symbol(
            torch_layout.KERNEL_REGISTRATION_SYMBOL
        )
        old_initializers = [symbol for symbol in old_symbols if is_static_initializer(symbol)]
        if len(old_initializers) == 1 and self._binding.kernel_registrar:
            location = WheelAddress(unit.library, old_initializers[0].address)
            self._binding.patches.append(Patch(PatchKind.FILTER_INITIALIZER, location, unit))
        else:
            self._binding.requirements.unsliced_sources.add(unit.path)

    def _has_interposed_variable(self, unit: CompileUnit, new_object: ObjectFile) -> bool:
        for name, symbol in new_object.strong_definitions.items():
            if symbol.kind != elf.STT_FUNC and not is_vtable_or_rtti(name):
                old_symbol = self._libraries[unit.library].find_symbol(name)
                if old_symbol and old_symbol.is_exported:
                    return True
        return False

    def _bind_dispatch_slots(self, unit: CompileUnit, new_object: ObjectFile) -> None:
        """Make sure that no variant of a CPU kernel runs old code: each is either compiled or trapped."""
        context = self._plan.context
        library = self._libraries[unit.library]
        names = new_object.strong_definitions
        defines_only_slots = all(
            naming.get_slot_symbol(name, unit.variant) and library.find_symbol(name) for name in names
        )
        if not (names and defines_only_slots):
            # Other objects call this one directly from any variant, or the wheel has no slots for a new stub.
            self._require_variants(unit, context.baseline.variants)
            return
        for variant in context.baseline.variants:
            message = f"{unit.path} was not compiled for {variant}. Configure with -D FORGE_CPU_VARIANT={variant}"
            for name in names:
                slot = library.find_symbol(naming.get_slot_symbol(name, variant) or "")
                if slot is None or slot.name in self._overlay_definitions:
                    continue
                # This CPU would select the variant, unless the slot is null.
                if variant == context.runnable_variants[-1] and not library.file.is_zero_initialized(slot):
                    self._require_variants(unit, [variant])
                location = WheelAddress(unit.library, slot.address)
                self._binding.patches.append(Patch(PatchKind.TRAP_DISPATCH_SLOT, location, unit, error_message=message))

    def _patch_entry_point(
        self,
        kind: PatchKind,
        unit: CompileUnit,
        old_function: elf.Symbol,
        overlay_symbol: str = "",
        error_message: str = "",
    ) -> None:
        """Add a patch that overwrites the start of `old_function` with a jump, if that is safe."""
        library = self._libraries[unit.library]
        problem = ""
        if library.get_patchable_size(old_function) < _JUMP_SIZE:
            problem = f"is shorter than the {_JUMP_SIZE} bytes of a jump"
        if kind == PatchKind.REDIRECT_FUNCTION:
            aliases = self._get_unreplaced_aliases(unit, old_function)
            # The variants of one constructor or destructor have different symbols, but are the same function.
            if any(demangle_symbol(alias) != demangle_symbol(old_function.name) for alias in aliases):
                problem = f"shares its code with {demangle_symbol(aliases[0])}"
        if not problem:
            location = WheelAddress(unit.library, old_function.address)
            link_name = self._scopes.get_link_name(unit.library, overlay_symbol)
            self._binding.patches.append(Patch(kind, location, unit, link_name, error_message))
            return
        # Callers reach an interposed function through the PLT, so it is replaced even without a jump.
        if not (old_function.is_exported and old_function.name in self._binding.interposed):
            self._refuse_unit(unit, f"the wheel's {demangle_symbol(old_function.name)} {problem}")

    def _get_unreplaced_aliases(self, unit: CompileUnit, function: elf.Symbol) -> list[str]:
        """Return the other non-static functions at the address of `function` that the overlay does not define."""
        library = self._libraries[unit.library]
        names = [symbol.name.removesuffix(".localalias") for symbol in library.get_functions_at(function.address)]
        return [
            name
            for name in names
            if name != function.name and name not in self._overlay_definitions and library.find_symbol(name)
        ]

    def _require_variants(self, unit: CompileUnit, variants: Iterable[str]) -> None:
        for variant in variants:
            self._binding.requirements.additional_units.add(CompileUnit(unit.path, unit.library, variant))

    def _exclude_library_for_unit(self, unit: CompileUnit) -> None:
        self._binding.requirements.excluded_libraries.add((unit.path, unit.library))

    def _refuse_unit(self, unit: CompileUnit, reason: str) -> None:
        self._binding.findings.append(self._plan.create_refusal(unit.path, reason))
