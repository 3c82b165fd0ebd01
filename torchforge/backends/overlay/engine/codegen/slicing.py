"""Reduces a generated source to the definitions that an edit affects.

Such a source takes minutes to compile, and an edit changes a few of its thousands of functions. The slice has those
functions, the definitions in the file that use them, and the helpers that they need. The wheel's object supplies the
rest.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from torchforge.backends.overlay.engine.syntax import heads
from torchforge.backends.overlay.engine.syntax.heads import IDENTIFIER
from torchforge.backends.overlay.engine.syntax.outline import (
    Outline,
    OutlineDeclaration,
    diff_declarations,
    split_tokens,
)

IMPORT_LABEL_PREFIX = "forge.import."
"""A slice refers to a local symbol of the wheel's object by the assembler label `forge.import.FILE_NAME.IDENTIFIER`."""

_REGISTRATION_MACRO = "TORCH_LIBRARY_IMPL"
_REGISTRATION_STATEMENT = re.compile(r'\s*m\.impl\(\s*"([^"]+)"[^;]*;')
_OPERATOR_HEADER = re.compile(r"ATen/ops/(\w+?)(?:_(?:ops|native|meta|[a-z]+_dispatch))?\.h")
_SEPARATOR_AND_IDENTIFIER = re.compile(r"(?:((?<=\w)::|\.|->)\s*)?\b([A-Za-z_]\w*)")
_SUPPORTED_MACRO = re.compile(rf"{_REGISTRATION_MACRO}|C10_\w*DIAGNOSTIC_\w+")


class Slice(NamedTuple):
    text: str
    """Empty if the edits affect nothing in the source."""
    replaced_kernels: list[str]
    """The operator name of each kernel that the wheel's object must no longer register. A name may repeat."""


class _KernelRegistration(NamedTuple):
    """One `m.impl(...)` statement."""

    operator: str
    block_head_tokens: tuple[str, ...]
    statement_tokens: tuple[str, ...]


def slice_source(
    base: Outline,
    current: Outline,
    affected_identifiers: Collection[str],
    file_name: str,
    local_identifiers: Collection[str],
) -> Slice | None:
    """Return the slice of the source `file_name`, or None if it has to be compiled in full.

    `affected_identifiers` are those that edits of headers affect. `local_identifiers` name the local symbols of the
    wheel's object, which the slice may import.
    """
    declarations = current.declarations
    removed: list[OutlineDeclaration] = []
    added: list[OutlineDeclaration] = []
    if base is not current:
        removed, added = diff_declarations(base.declarations, declarations)
    changed = [item for item in (*removed, *added) if not _get_included_operator(item)]
    header_users = [item for item in declarations if _uses_any(item, affected_identifiers)]
    if not changed and not header_users:
        return Slice("", [])
    if not (base.is_balanced and current.is_balanced) or any(map(_is_unsupported_macro_use, declarations)):
        return None
    if not all(map(_is_separable, (*changed, *header_users))):
        return None
    if any(
        _is_registration_block(item) and item.head_identifiers.intersection(affected_identifiers)
        for item in header_users
    ):
        return None

    builder = _SliceBuilder(current, f"{IMPORT_LABEL_PREFIX}{file_name}.", local_identifiers)
    definitions = [item for item in (*added, *header_users) if not _is_registration_block(item)]
    definitions = builder.find_transitive_users(definitions, removed)
    affected_names = set(affected_identifiers)
    for declaration in (*definitions, *removed):
        if not _is_registration_block(declaration):
            affected_names.update(declaration.names)
    base_registrations = _parse_registrations(base.declarations)
    operators = _get_affected_operators(base_registrations, _parse_registrations(declarations), affected_names)
    builder.add_registrations(operators)
    builder.add_definitions(definitions)
    builder.add_helpers()
    replaced_kernels = [kernel.operator for kernel in base_registrations if kernel.operator in operators]
    return Slice(builder.render_text(), replaced_kernels)


class _SliceBuilder:
    def __init__(self, source: Outline, label_prefix: str, local_identifiers: Collection[str]) -> None:
        self._source = source
        self._label_prefix = label_prefix
        self._local_identifiers = local_identifiers
        self._selected_texts: dict[int, str] = {}
        """The text that each selected declaration has in the slice, by `id`."""
        self._definitions = [
            item for item in source.declarations if _is_removable(item) and not _is_registration_block(item)
        ]
        self._definitions_by_name: dict[str, list[OutlineDeclaration]] = {}
        for definition in self._definitions:
            for name in definition.names:
                self._definitions_by_name.setdefault(name, []).append(definition)

    def find_transitive_users(
        self, changed: list[OutlineDeclaration], removed: list[OutlineDeclaration]
    ) -> list[OutlineDeclaration]:
        """Return `changed` and the definitions that use one of `changed` or `removed`, directly or not.

        The wheel's code for a user may have inlined the old definition, or may contain its address.
        """
        affected = {id(declaration): declaration for declaration in changed}
        pending = [*changed, *removed]
        while pending:
            declaration = pending.pop()
            if _is_registration_block(declaration) or declaration.head.qualifier:
                continue
            for name in declaration.names:
                for user in self._definitions:
                    if name in user.text and id(user) not in affected and _has_reference(user.text, name, declaration):
                        affected[id(user)] = user
                        pending.append(user)
        return list(affected.values())

    def add_registrations(self, operators: Collection[str]) -> None:
        """Select each registration block, reduced to the kernels of `operators`."""
        for block in filter(_is_registration_block, self._source.declarations):
            statements = "".join(
                match[0] for match in _REGISTRATION_STATEMENT.finditer(block.body) if match[1] in operators
            )
            self._selected_texts[id(block)] = f"{block.head_text}{{{statements}\n}}" if statements else ""

    def add_definitions(self, definitions: list[OutlineDeclaration]) -> None:
        for definition in definitions:
            self._selected_texts[id(definition)] = definition.text

    def add_helpers(self) -> None:
        """Select the definitions that the slice refers to, directly or not."""
        selected_texts = self._selected_texts
        pending = [item for item in self._source.declarations if id(item) in selected_texts or not _is_removable(item)]
        while pending:
            user = pending.pop()
            text = selected_texts.get(id(user), user.text)
            for name in self._definitions_by_name.keys() & set(IDENTIFIER.findall(text)):
                for helper in self._definitions_by_name[name]:
                    if id(helper) in selected_texts or not _has_reference(text, name, helper):
                        continue
                    # A table needs only addresses, and a variable must remain the one that the wheel's code uses.
                    import_label = None
                    if name in self._local_identifiers and heads.VARIABLE in (user.kind, helper.kind):
                        import_label = self._label_prefix + name
                    selected_texts[id(helper)] = self._render_helper(helper, import_label)
                    pending.append(helper)

    def render_text(self) -> str:
        """Return the slice. Namespaces and conditional directives lie between the declarations, and so are retained."""
        source_text = self._source.text
        selected_code = "\n".join(self._selected_texts.values())
        pieces = []
        offset = 0
        for declaration in sorted(self._source.declarations, key=lambda item: item.start):
            if declaration.start >= offset:
                pieces.append(source_text[offset : declaration.start])
                pieces.append(self._render_declaration(declaration, selected_code))
                offset = declaration.start + len(declaration.text)
        pieces.append(source_text[offset:])
        text = re.sub(r"\n\s*\n", "\n", "".join(pieces))
        return re.sub(r"\bnamespace \{\s*\}\s*", "", text)

    def _render_declaration(self, declaration: OutlineDeclaration, selected_code: str) -> str:
        operator = _get_included_operator(declaration)
        if operator and operator not in selected_code:
            return ""
        if id(declaration) in self._selected_texts:
            return self._selected_texts[id(declaration)]
        if _is_removable(declaration):
            return ""
        return declaration.text

    def _render_helper(self, helper: OutlineDeclaration, import_label: str | None) -> str:
        """Return a declaration that links to the wheel's copy of `helper` if possible, otherwise its definition."""
        if helper.head_identifiers & {"template", "inline", "constexpr"}:
            return helper.text
        head = helper.head_text.rstrip("; \n")
        is_in_anonymous_namespace = "" in helper.scope
        if "static" not in helper.head_identifiers and not is_in_anonymous_namespace:
            if helper.kind == heads.FUNCTION:
                # A function with a qualified name is already declared in its class or namespace.
                return "" if helper.head.qualifier else f"{head};"
            if helper.kind == heads.VARIABLE and "extern" not in helper.head_identifiers:
                return f"extern {head.partition('=')[0]};"
        is_overloaded = sum(bool(other.body) for other in self._definitions_by_name[helper.names[0]]) > 1
        if import_label is None or is_overloaded or is_in_anonymous_namespace:
            return helper.text
        is_mutable_scalar = helper.kind == heads.VARIABLE and not helper.body and not re.search(r"\bconst\b|\[", head)
        if is_mutable_scalar:
            head = head.partition("=")[0]
        elif helper.kind != heads.FUNCTION:
            return helper.text
        head = re.sub(r"\bstatic\b", "", head, count=1)
        return f'extern {head} __asm__("{import_label}");'


@lru_cache(maxsize=64)
def get_identifier_qualifiers(text: str) -> dict[str, set[str]]:
    """Return what qualifies each identifier in `text`: a namespace or class, "." for a member access, or ""."""
    qualifiers: dict[str, set[str]] = {}
    previous_identifier = ""
    for separator, identifier in _SEPARATOR_AND_IDENTIFIER.findall(text):
        qualifier = ""
        if separator == "::":
            qualifier = previous_identifier
        elif separator:
            qualifier = "."
        qualifiers.setdefault(identifier, set()).add(qualifier)
        previous_identifier = identifier
    return qualifiers


def _has_reference(text: str, name: str, declaration: OutlineDeclaration) -> bool:
    """Return whether `name` in `text` can refer to `declaration`. `at::redispatch::add` and `self.add` cannot."""
    qualifiers = get_identifier_qualifiers(text).get(name, set())
    return not declaration.head.qualifier and not qualifiers.isdisjoint(["", *declaration.scope[-2:]])


def _uses_any(declaration: OutlineDeclaration, identifiers: Collection[str]) -> bool:
    if declaration.kind == heads.INCLUDE:
        return False
    # The substring test avoids tokenizing most declarations.
    return any(identifier in declaration.text and identifier in declaration.identifiers for identifier in identifiers)


def _get_included_operator(declaration: OutlineDeclaration) -> str | None:
    """Return the operator's name if `declaration` is the `#include` of a per-operator header."""
    if declaration.kind == heads.INCLUDE:
        match = _OPERATOR_HEADER.search(declaration.text)
        if match:
            return match[1]
    return None


def _is_removable(declaration: OutlineDeclaration) -> bool:
    """Return whether a slice may omit `declaration`. Others, such as `#include` and `using`, are in every slice."""
    if _is_registration_block(declaration):
        return True
    if declaration.kind not in (heads.FUNCTION, heads.VARIABLE, heads.CLASS) or not declaration.names:
        return False
    return declaration.names != (heads.OPERATOR,) and not declaration.head.is_specialization


def _is_separable(declaration: OutlineDeclaration) -> bool:
    """Return whether a change of `declaration` can be compiled without the rest of the source."""
    if _is_registration_block(declaration):
        return not _REGISTRATION_STATEMENT.sub("", declaration.body).strip("{}; \n")
    return _is_removable(declaration) and not (declaration.kind == heads.VARIABLE and declaration.head.qualifier)


def _is_unsupported_macro_use(declaration: OutlineDeclaration) -> bool:
    return declaration.kind == heads.MACRO_USE and not _SUPPORTED_MACRO.match(declaration.names[0])


def _is_registration_block(declaration: OutlineDeclaration) -> bool:
    return declaration.kind == heads.MACRO_USE and declaration.names == (_REGISTRATION_MACRO,)


def _parse_registrations(declarations: list[OutlineDeclaration]) -> list[_KernelRegistration]:
    registrations = []
    for block in filter(_is_registration_block, declarations):
        head_tokens = split_tokens(block.head_text)
        for match in _REGISTRATION_STATEMENT.finditer(block.body):
            registrations.append(_KernelRegistration(match[1], head_tokens, split_tokens(match[0])))
    return registrations


def _get_affected_operators(
    base: list[_KernelRegistration], current: list[_KernelRegistration], affected_names: set[str]
) -> set[str]:
    """Return the operators with a registration that was added or removed, or that uses one of `affected_names`."""
    operators = {kernel.operator for kernel in set(base) ^ set(current)}
    operators.update(kernel.operator for kernel in current if affected_names.intersection(kernel.statement_tokens))
    return operators
