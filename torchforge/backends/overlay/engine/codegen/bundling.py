"""Combines slices into one translation unit, because parsing their headers takes far longer than their functions."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache

from torchforge.backends.overlay.engine.codegen.slicing import IMPORT_LABEL_PREFIX, get_identifier_qualifiers
from torchforge.backends.overlay.engine.syntax import heads
from torchforge.backends.overlay.engine.syntax.outline import OutlineDeclaration, mask_string_literals, parse_outline
from torchforge.runtime.launcher.pch.store import ASSERTION_MACRO_PREFIX

NAME_CONFLICT_ERROR = re.compile(r"error: .*(?:redefin|redeclar|conflict|ambiguous)")
"""Matches the compiler's errors for slices whose names conflict."""

_PREAMBLE_DIRECTIVE = re.compile(
    rf"^[ \t]*#[ \t]*(if|el|endif|include|undef|define(?![ \t]+{ASSERTION_MACRO_PREFIX})).*", re.M
)
# A macro could affect another slice, unless only system headers and PyTorch's checks read it.
_LEAKING_MACRO = re.compile(
    rf"^[ \t]*#[ \t]*(?:define|undef)[ \t]+(?!{ASSERTION_MACRO_PREFIX}|__STDC_|copysign\b)\w", re.M
)
_INCLUDE_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*include.*", re.M)
_NAMED_KINDS = (heads.FUNCTION, heads.VARIABLE, heads.CLASS, heads.ENUM)
_DERIVATIVE_FORMULAS_SOURCE = "/autograd/generated/Functions.cpp"


class _SliceNames:
    """The names that one slice declares and uses, which may conflict with those of another slice."""

    def __init__(self, text: str) -> None:
        declarations = parse_outline(text).declarations
        qualifiers = get_identifier_qualifiers(mask_string_literals(text))
        internal_names: set[str] = set()
        external_names: set[str] = set()
        self._qualified_names: set[tuple[str, ...]] = set()
        self._visible_namespaces: set[tuple[str, ...]] = set()
        for declaration in declarations:
            namespace = tuple(name for name in declaration.scope if name)
            self._visible_namespaces.update(namespace[:depth] for depth in range(len(namespace) + 1))
            if declaration.kind not in _NAMED_KINDS or declaration.head.qualifier:
                continue
            self._qualified_names.update((*namespace, name) for name in declaration.names)
            if _is_internal(declaration):
                internal_names.update(declaration.names)
            else:
                external_names.update(declaration.names)
        unqualified_names = {name for name, name_qualifiers in qualifiers.items() if "" in name_qualifiers}
        self._header_names = unqualified_names - internal_names - external_names
        self.renamable_names = {name for name in internal_names - external_names if qualifiers.get(name) == {""}}
        """The internal names that a macro can rename. `add` is not one if the slice also contains `self.add`."""
        has_nested_include = any(item.kind == heads.INCLUDE and item.scope for item in declarations)
        self.can_be_bundled = not has_nested_include and not _LEAKING_MACRO.search(text)
        self.has_table = any(item.kind == heads.VARIABLE and not _is_internal(item) for item in declarations)
        """Whether it defines a variable with external linkage, such as a table of Python methods."""

    def get_duplicate_names(self, other: _SliceNames) -> set[str]:
        return {name[-1] for name in self._qualified_names & other._qualified_names}

    def get_shadowing_names(self, other: _SliceNames) -> set[str]:
        """Return the names that this slice declares and that would shadow a header's name which `other` uses."""
        visible_names = {name[-1] for name in self._qualified_names if name[:-1] in other._visible_namespaces}
        return visible_names & other._header_names

    def is_compatible_with(self, other: _SliceNames) -> bool:
        # An object has one static initializer, which can replace that of only one of the wheel's objects.
        if self.has_table and other.has_table:
            return False
        conflicts = self.get_duplicate_names(other) - self.renamable_names - other.renamable_names
        conflicts |= self.get_shadowing_names(other) - self.renamable_names
        conflicts |= other.get_shadowing_names(self) - other.renamable_names
        return not conflicts


@lru_cache(maxsize=128)
def _parse_slice_names(text: str) -> _SliceNames:
    """The result is cached because each pass of a build assigns and renders the same slices."""
    return _SliceNames(text)


def assign_bundles(slices: Mapping[str, str], get_compatibility_key: Callable[[str], Hashable]) -> dict[str, str]:
    """Group `slices`, which maps paths to texts, and return the primary path of each slice that joins a bundle.

    Only slices with equal keys are bundled. The primary is the member with a table, or else the first member.
    """
    names = {path: _parse_slice_names(text) for path, text in slices.items()}
    keys = {path: get_compatibility_key(path) for path in sorted(slices) if names[path].can_be_bundled}
    bundles: list[list[str]] = []
    for path, key in keys.items():
        for bundle in bundles:
            if keys[bundle[0]] == key and all(names[path].is_compatible_with(names[member]) for member in bundle):
                bundle.append(path)
                break
        else:
            bundles.append([path])
    primaries: dict[str, str] = {}
    for bundle in bundles:
        if len(bundle) > 1:
            primary = max(bundle, key=lambda member: names[member].has_table)
            primaries |= dict.fromkeys(bundle, primary)
    return primaries


def render_bundle(slices: Mapping[str, str]) -> str:
    """Return one source for `slices`, which maps the file names for the compiler's diagnostics to texts."""
    # Neither a header nor the user's derivative formulas may follow another slice's `using namespace`.
    paths = sorted(slices, key=lambda path: (path.endswith(_DERIVATIVE_FORMULAS_SOURCE), path), reverse=True)
    lines = _collect_preamble([slices[path] for path in paths])
    names = {path: _parse_slice_names(slices[path]) for path in paths}
    for index, path in enumerate(paths):
        conflicts: set[str] = set()
        for other_path in paths:
            if other_path != path:
                conflicts |= names[path].get_duplicate_names(names[other_path])
                conflicts |= names[path].get_shadowing_names(names[other_path])
        renamed = sorted(conflicts & names[path].renamable_names)
        lines += [f"#define {name} {name}_{index}" for name in renamed]
        lines += [f"#line 1 {json.dumps(path)}", _INCLUDE_DIRECTIVE.sub("", slices[path])]
        lines += [f"#undef {name}" for name in renamed]
    return "\n".join([*lines, ""])


def _collect_preamble(texts: list[str]) -> list[str]:
    """Return the `#include` lines of `texts`, with their conditions and macros.

    A header that has been included unconditionally is not repeated, because some headers have no include guard.
    """
    lines = []
    unconditional_includes = set()
    condition_depth = 0
    for text in texts:
        for match in _PREAMBLE_DIRECTIVE.finditer(text):
            line, keyword = match.group(0, 1)
            if line not in unconditional_includes:
                lines.append(line)
            if keyword == "if":
                condition_depth += 1
            elif keyword == "endif":
                condition_depth -= 1
            elif keyword == "include" and condition_depth == 0:
                unconditional_includes.add(line)
    return lines


def _is_internal(declaration: OutlineDeclaration) -> bool:
    """Return whether `declaration` has internal linkage, or imports a symbol that has it in the wheel."""
    return (
        "" in declaration.scope or "static" in declaration.head_identifiers or IMPORT_LABEL_PREFIX in declaration.text
    )
