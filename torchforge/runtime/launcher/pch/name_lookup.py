"""Decide whether a name lookup in one file can have another result when other files are read earlier or later.

A set of files is an integer with one bit for each file of the source.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

from torchforge.runtime.launcher.pch.name_scan import (
    ALIAS,
    CALL,
    CLASS,
    FUNCTION,
    NON_FUNCTION_REFERENCE,
    SPECIALIZATION,
    USING_DECLARATION,
)

# It has a class for each of ATen's operators. In a parameter list, names such as `std` and `index` do not denote those.
_OPERATOR_NAMESPACE = "::at::_ops"


class _Declaration:
    __slots__ = ("file", "kind", "namespace", "parameters")

    def __init__(self, file: int, namespace: str, kind: str, parameters: tuple[str, ...]) -> None:
        self.file = file
        self.namespace = namespace
        self.kind = kind
        self.parameters = parameters


class Visibility:
    """The files that precede one file, in the plain compile and in that with a PCH."""

    def __init__(
        self, plain_files: int, pch_files: int, moved_files: int, reordered_files: int, prebuilt_files: int
    ) -> None:
        self.plain_files = plain_files
        self.pch_files = pch_files
        self.moved_files = moved_files
        """Those whose position relative to this file differs."""
        self.reordered_files = reordered_files
        """The files of the PCH if this file is one of them, or else none."""
        self.prebuilt_files = prebuilt_files
        """The files that the wheel has both before this one and not, if it has this one as the PCH does."""
        self.common_files = plain_files & pch_files & ~moved_files


class NameIndex:
    """The namespace-scope declarations of all files of one source."""

    def __init__(self, scans: dict[int, dict[str, Any]], toolchain_files: int) -> None:
        """`scans` has the fields of each file's NameScan."""
        self._scans = scans
        self._toolchain_files = toolchain_files
        self._files_by_name: dict[str, int] = {}
        for file, scan in scans.items():
            for name in scan["declarations"]:
                self._files_by_name[name] = self._files_by_name.get(name, 0) | file
        self._declarations_by_name: dict[str, list[_Declaration]] = {}
        self._searched_namespaces: dict[tuple[str, str], dict[str, int]] = {}

    def find_conflicting_files(self, file: int, visibility: Visibility) -> int:
        """Return some moved files that can change the result of a lookup in `file`, or 0 if there are none."""
        scan = self._scans[file]
        relevant_files = visibility.moved_files
        if relevant_files & self._directive_files:
            for scope in scan["scopes"]:
                if any(files & visibility.moved_files for files in self._get_searched_namespaces(*scope).values()):
                    # The using-directive of a moved file can make a declaration in any file visible.
                    relevant_files = -1
                    break
        for name, uses in scan["uses"].items():
            declaring_files = self._files_by_name.get(name, 0) & relevant_files
            # The wheel has the inline functions of these headers in both orders, and its linker kept one of each.
            if not declaring_files & ~visibility.prebuilt_files and name not in scan["internal_uses"]:
                continue
            if declaring_files:
                for use in uses:
                    conflicting_files = self._check_lookup(file, name, use, visibility)
                    if conflicting_files:
                        return conflicting_files
        return 0

    def _check_lookup(self, file: int, name: str, use: tuple[str, str, str], visibility: Visibility) -> int:
        use_namespace, qualifier, use_kind = use
        visible_files = visibility.plain_files | visibility.pch_files
        declarations = [
            declaration
            for declaration in self._get_declarations(name)
            if declaration.file & visible_files and (declaration.kind, use_kind) != (FUNCTION, NON_FUNCTION_REFERENCE)
        ]
        found_namespaces = {
            declaration.namespace
            for declaration in declarations
            if declaration.file & visibility.common_files and declaration.kind != SPECIALIZATION
        }
        namespaces = self._get_searched_namespaces(use_namespace, qualifier)
        hidden_namespaces = _list_hidden_namespaces(use_namespace, qualifier, namespaces, found_namespaces)
        has_common_result = not found_namespaces.isdisjoint(namespaces)
        files_by_namespace: dict[str, int] = {}
        for declaration in declarations:
            namespace = declaration.namespace
            is_searched = namespace in namespaces and namespace not in hidden_namespaces
            is_standard = declaration.file & self._toolchain_files
            if declaration.kind in (CLASS, ALIAS) or (is_standard and namespace):
                # A type can be declared repeatedly, and the overloads in `std` do not depend on the order.
                if is_searched and (qualifier or not is_standard):
                    files_by_namespace[namespace] = files_by_namespace.get(namespace, 0) | declaration.file
                    if namespaces[namespace] & visibility.moved_files and has_common_result:
                        return namespaces[namespace] & visibility.moved_files
                continue
            moved_files = (declaration.file | (namespaces[namespace] if is_searched else 0)) & visibility.moved_files
            if not moved_files:
                continue
            is_ordinary_lookup = is_searched and name.isidentifier() and declaration.kind != SPECIALIZATION
            if not moved_files & ~visibility.reordered_files and not (is_ordinary_lookup and has_common_result):
                # Another source has these two headers in the PCH's order, so the one-definition rule applies.
                continue
            if is_standard and use_kind == NON_FUNCTION_REFERENCE:
                continue
            if is_searched or (declaration.kind, use_kind) == (FUNCTION, CALL):
                targets = _resolve_using_declaration(declaration, declarations, found_namespaces & namespaces.keys())
                if any(self._may_be_selected(target, file, visibility, is_ordinary_lookup) for target in targets):
                    return moved_files
        for files in files_by_namespace.values():
            is_found_in_one_order = bool(files & visibility.plain_files) != bool(files & visibility.pch_files)
            if is_found_in_one_order and (has_common_result or not visibility.reordered_files):
                return files & visibility.moved_files
        return 0

    def _may_be_selected(
        self, declaration: _Declaration, file: int, visibility: Visibility, is_ordinary_lookup: bool
    ) -> bool:
        """Return whether `file` can have arguments of the classes that `declaration` takes."""
        names = {*declaration.parameters}
        if not is_ordinary_lookup:
            # Such a declaration is selected by a class, which an alias may denote.
            names.update(*map(self._get_aliased_names, declaration.parameters))
        classes = [name for name in names if self._is_class(name)]
        common_files = visibility.plain_files & visibility.pch_files
        if any(not self._files_by_name[name] & common_files for name in classes):
            return False
        if is_ordinary_lookup:
            return True
        classes = [name for name in classes if self._files_by_name[name] & ~self._toolchain_files]
        aliases = [name for name in declaration.parameters if self._get_aliased_names(name).intersection(classes)]
        return not classes or any(name in self._scans[file]["uses"] for name in (*classes, *aliases))

    def _get_aliased_names(self, name: str) -> set[str]:
        """Return the identifiers that all declarations of the alias `name` contain, or none if it is not an alias."""
        declarations = self._get_declarations(name)
        if not declarations or any(declaration.kind != ALIAS for declaration in declarations):
            return set()
        return set.intersection(*(set(declaration.parameters) for declaration in declarations))

    def _is_class(self, name: str) -> bool:
        return any(
            declaration.kind == CLASS and declaration.namespace != _OPERATOR_NAMESPACE
            for declaration in self._get_declarations(name)
        )

    def _get_declarations(self, name: str) -> list[_Declaration]:
        if name not in self._declarations_by_name:
            declarations = []
            files = self._files_by_name.get(name, 0)
            while files:
                file = files & -files
                files ^= file
                declarations += [_Declaration(file, *fields) for fields in self._scans[file]["declarations"][name]]
            self._declarations_by_name[name] = declarations
        return self._declarations_by_name[name]

    def _get_searched_namespaces(self, namespace: str, qualifier: str) -> dict[str, int]:
        """Return the namespaces that a lookup searches, each with the files whose using-directives lead there."""
        key = (namespace, qualifier)
        if key not in self._searched_namespaces:
            namespaces = dict.fromkeys(_list_candidate_namespaces(namespace, qualifier), 0)
            queue = list(namespaces)
            for current in queue:
                for nominated, file in self._directives.get(current, ()):
                    for candidate in _list_candidate_namespaces(current, f"{nominated}::"):
                        if candidate not in namespaces:
                            namespaces[candidate] = namespaces[current] | file
                            queue.append(candidate)
            self._searched_namespaces[key] = namespaces
        return self._searched_namespaces[key]

    @cached_property
    def _directive_files(self) -> int:
        return sum(file for file, scan in self._scans.items() if scan["using_directives"])

    @cached_property
    def _directives(self) -> dict[str, list[tuple[str, int]]]:
        """By enclosing namespace, the nominated namespace and the file of each using-directive."""
        directives: dict[str, list[tuple[str, int]]] = {}
        for file, scan in self._scans.items():
            for namespace, nominated in sorted(scan["using_directives"]):
                directives.setdefault(namespace, []).append((nominated, file))
        return directives


def _resolve_using_declaration(
    declaration: _Declaration, declarations: list[_Declaration], found_namespaces: set[str]
) -> list[_Declaration]:
    """Return those of `declarations` that `declaration` adds to a lookup which has found `found_namespaces` anyway."""
    if declaration.kind != USING_DECLARATION:
        return [declaration]
    suffixes = tuple(f"::{name}" for name in declaration.parameters)
    if any(namespace.endswith(suffixes) for namespace in found_namespaces):
        return []
    return [target for target in declarations if target.namespace.endswith(suffixes)] or [declaration]


def _list_candidate_namespaces(namespace: str, qualifier: str) -> list[str]:
    """Return the namespaces that `qualifier` can denote inside `namespace`. An empty one denotes all enclosing ones."""
    if qualifier.startswith("::"):
        return [qualifier[:-2]]
    components = namespace.split("::")
    suffix = f"::{qualifier}"[:-2]
    return ["::".join(components[:length]) + suffix for length in range(len(components), 0, -1)]


def _list_hidden_namespaces(
    namespace: str, qualifier: str, visible_namespaces: dict[str, int], found_namespaces: set[str]
) -> set[str]:
    """Return the `visible_namespaces` that a lookup does not reach, because it ends in one of `found_namespaces`."""
    candidates = _list_candidate_namespaces(namespace, qualifier)
    for candidate in candidates:
        if candidate in found_namespaces:
            # A using-directive adds a namespace's names to the innermost one that encloses both.
            reached = candidates[: candidates.index(candidate) + 1]
            return {
                visible
                for visible in visible_namespaces
                if visible not in reached and (qualifier or not visible.startswith(f"{candidate}::"))
            }
    return set()
