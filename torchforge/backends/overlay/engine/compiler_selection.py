"""Selects the compiler of each unit in a -dev build: Clang, unless its object might not bind to the GCC-built wheel.

The reasons show only in Clang's object. Such a unit is compiled again, and keeps GCC until the wheel changes.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.analysis.tokens import RAW_STRING
from torchforge.backends.overlay.engine.compile_plan import CompilePlan, CompileUnit
from torchforge.backends.overlay.engine.compiler_commands import is_clang_candidate
from torchforge.backends.overlay.engine.incremental.relocatable import UnsupportedObjectError, parse_object
from torchforge.backends.overlay.engine.incremental.section_graph import SectionGraph
from torchforge.backends.overlay.engine.link.mangling import get_identifier, is_runtime_symbol, parse_symbol
from torchforge.backends.overlay.engine.link.object_file import ObjectFile
from torchforge.backends.overlay.engine.link.wheel_objects import MatchFailure, match_wheel_object
from torchforge.backends.overlay.engine.syntax.outline import strip_comments
from torchforge.runtime import disk_cache, elf
from torchforge.runtime.files import get_file_signature
from torchforge.runtime.graph_search import find_reachable

_RECORD_FILE_NAME = "compiler-selection"
# The keyword `template` without a parameter list. With the first group, it is not an explicit instantiation.
_TEMPLATE_KEYWORD = re.compile(r"([.:>]\s*|extern\s+)?\btemplate\s+([\w:][^(;]*\(?)")
_RAW_STRING = re.compile(RAW_STRING)
_TEMPLATE_NAME = re.compile(r"(\w+)\s*[<(]")
# libomp's entry points, its locks, whose size differs from libgomp's, and libatomic, which the overlay does not link.
_CLANG_RUNTIME_SYMBOL = re.compile(r"__kmpc_|kmp_|__tgt_|omp_\w*lock|__atomic_")
_VARIABLE_GUARD_PREFIX = "_ZGV"
_FUNCTION_STATIC_PREFIX = "_ZZ"
_DEPENDENT_EXPRESSION = re.compile(r"9enable_ifIX|D[Tt](?:cl|sr|dt|pt)")


class CompilerSelector:
    def __init__(self, plan: CompilePlan) -> None:
        self._plan = plan
        self._config = plan.config
        self._record_path = self._config.work_directory / _RECORD_FILE_NAME
        record = disk_cache.load_entry(self._record_path, self._config.cache_key)
        self._gcc_objects: set[str] = set(record[0]) if record else set()
        self._verified_signatures: dict[str, str] = record[1] if record else {}
        """By object path, the signature of Clang's object when it was last found to be compatible."""

    def uses_clang(self, unit: CompileUnit) -> bool:
        """Return whether FORGE_CLANG compiles `unit`, in place of CMAKE_CXX_COMPILER."""
        return is_clang_candidate(self._config, unit) and unit.object_path not in self._gcc_objects

    def reject_incompatible_objects(self) -> bool:
        """Select GCC for each unit whose compiled object needs it. Return whether there is such a unit."""
        if not self._config.get_value("FORGE_CLANG"):
            return False
        gcc_object_count = len(self._gcc_objects)
        for unit in self._plan.units:
            signature = get_file_signature(self._config.work_directory / unit.object_path)
            if unit.is_secondary or self._verified_signatures.get(unit.object_path) == signature:
                continue
            if self.uses_clang(unit) and self._needs_gcc(unit, ObjectFile.from_unit(self._config, unit)):
                self._gcc_objects.add(unit.object_path)
            else:
                self._verified_signatures[unit.object_path] = signature
        record = (sorted(self._gcc_objects), self._verified_signatures)
        disk_cache.save_entry(self._record_path, self._config.cache_key, record)
        return len(self._gcc_objects) > gcc_object_count

    def _has_unmatched_instantiation(self, unit: CompileUnit, object_file: ObjectFile) -> bool:
        """Return whether an explicit instantiation in `unit` may have another name in the wheel.

        The wheel's callers would then keep running the old code. An object does not tell explicit instantiations from
        implicit ones, so all instantiations of the templates that the source names are looked up.
        """
        tree = self._plan.context.tree
        text = tree.read_base_text(unit.path) if unit.is_base_version else tree.read_current_text(unit.path)
        # The jiterator's kernels are in raw string literals.
        code = _RAW_STRING.sub('""', strip_comments(text))
        heads = [head for prefix, head in _TEMPLATE_KEYWORD.findall(code) if not prefix]
        if not heads:
            return False
        symbols_by_template: dict[str, list[str]] = {}
        for symbol in object_file.weak_definitions:
            if _is_template(symbol.name) and not is_runtime_symbol(symbol.name):
                symbols_by_template.setdefault(get_identifier(symbol.name), []).append(symbol.name)
        for head in heads:
            names = [
                name for template in _TEMPLATE_NAME.findall(head) for name in symbols_by_template.get(template, ())
            ]
            # There is no symbol if a macro supplies the template's name.
            if not names or not all(self._is_in_wheel(unit, name) for name in names):
                return True
        return False

    def _needs_gcc(self, unit: CompileUnit, object_file: ObjectFile) -> bool:
        if any(map(_CLANG_RUNTIME_SYMBOL.match, object_file.undefined_names)):
            return True
        if self._has_unmatched_hidden_reference(unit, object_file):
            return True
        if _uses_ordered_inline_variable(object_file, self._config.work_directory / unit.object_path):
            return True
        if not all(self._is_in_wheel(unit, name) for name in _list_shared_template_symbols(object_file)):
            return True
        if self._has_unmatched_instantiation(unit, object_file):
            return True
        # The wheel's object is identified by its local symbols, some of which only GCC names in the same way.
        is_replacement = unit.path in self._plan.context.tree.base_files and unit.path not in self._plan.slices
        return is_replacement and isinstance(match_wheel_object(self._plan, unit, object_file, None), MatchFailure)

    def _has_unmatched_hidden_reference(self, unit: CompileUnit, object_file: ObjectFile) -> bool:
        """Return whether a hidden reference may be to another library's symbol. Clang 16 and 17 emit those."""
        library = self._plan.context.libraries[unit.library]
        return any(not (is_runtime_symbol(name) or library.find_symbol(name)) for name in object_file.hidden_references)

    def _is_in_wheel(self, unit: CompileUnit, symbol_name: str) -> bool:
        libraries = self._plan.context.libraries
        names = (unit.library, torch_layout.CPU, torch_layout.C10)
        return any(name in libraries and libraries[name].find_symbol(symbol_name) for name in names)


def _list_shared_template_symbols(object_file: ObjectFile) -> list[str]:
    """Return the template symbols that must have the same name in other objects.

    The compilers can mangle a template's signature differently, above all an expression in it.
    """
    names = [name for name in (*object_file.undefined_names, *object_file.strong_definitions) if _is_template(name)]
    for symbol in object_file.weak_definitions:
        is_function_static = symbol.kind != elf.STT_FUNC and symbol.name.startswith(_FUNCTION_STATIC_PREFIX)
        if is_function_static and _DEPENDENT_EXPRESSION.search(symbol.name):
            names.append(symbol.name)
    return [name for name in names if not is_runtime_symbol(name)]


def _uses_ordered_inline_variable(object_file: ObjectFile, path: Path) -> bool:
    """Return whether the object's own code may read an `inline` variable that has a dynamic initializer.

    Clang initializes such a variable in a function of its own. That would run with the overlay's initializers, which
    is after the object's initializer, and after those of the wheel that call the object's functions.
    """
    variables = {os.fsencode(name) for name in _list_ordered_inline_variables(object_file)}
    if not variables:
        return False
    try:
        graph = SectionGraph(parse_object(path.read_bytes()), {})
    except UnsupportedObjectError:
        return True
    entry_points = set(map(os.fsencode, (*object_file.initializers, *object_file.strong_definitions)))
    roots = [symbol.section for symbol in graph.file.symbols if symbol.name in entry_points]
    sections = find_reachable(roots, graph.get_referenced_sections)
    return any(symbol.name in variables and symbol.section in sections for symbol in graph.file.symbols)


def _list_ordered_inline_variables(object_file: ObjectFile) -> Iterator[str]:
    for symbol in object_file.weak_definitions:
        if symbol.kind == elf.STT_OBJECT and symbol.name.startswith(_VARIABLE_GUARD_PREFIX):
            variable = f"_Z{symbol.name.removeprefix(_VARIABLE_GUARD_PREFIX)}"
            # The initialization of a template's variable is unordered, so no program can rely on it.
            is_unordered = _is_template(variable) or is_runtime_symbol(variable)
            if not is_unordered and not variable.startswith(_FUNCTION_STATIC_PREFIX):
                # The symbol of a variable in the global namespace is not mangled.
                yield from (variable, get_identifier(variable))


def _is_template(symbol_name: str) -> bool:
    return parse_symbol(symbol_name).is_template
