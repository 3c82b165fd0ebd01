"""Finds what the edits of headers change in the binary interface between torch and its extensions.

That interface has the data members, bases and virtual functions of classes, the values of enumerators and constants,
aliases, macros and the signatures of functions. Function bodies and new declarations are no part of it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.analysis.declarations import parse_declarations
from torchforge.backends.overlay.engine.compile_plan import CompilePlan
from torchforge.backends.overlay.engine.syntax import heads
from torchforge.backends.overlay.engine.syntax.outline import OutlineDeclaration, mask_string_literals, split_tokens
from torchforge.runtime.digest import compute_json_digest

# A change that reaches more headers than this, as one of TensorImpl does, affects every user of the C++ API.
_MAX_SEARCHED_HEADERS = 400
_VIRTUAL_SPECIFIERS = {"virtual", "override", "final"}
_NON_DATA_MEMBER_WORDS = {"static", "friend", "static_assert"}
_ACCESS_SPECIFIER = re.compile(r"\b(?:public|private|protected)\s*:(?!:)")
_PACK_PRAGMA = re.compile(r"#\s*pragma\s+pack\b.*")
_TYPE_KEYWORD = re.compile(r"\b(?:class|struct|union|enum)\b")

QualifiedName = tuple[str, ...]


class LayoutChange(NamedTuple):
    digest: str
    """Identifies the current version of the header's changed declarations."""
    names: list[QualifiedName] | None
    """The declarations that changed or depend on one that did. None if they are too many to list."""
    changes_data: bool
    """Whether a type or a constant changed. Inlined code can depend on one without a trace in any symbol."""


class _Entry(NamedTuple):
    """One declaration's part of the binary interface."""

    name: QualifiedName
    kind: str
    text: str


def find_layout_changes(plan: CompilePlan) -> dict[str, LayoutChange]:
    """Return the change of each edited header that alters the binary interface."""
    tree = plan.context.tree
    headers = [path for path in sorted(plan.analysis.changed_headers) if not _only_gains_functions(plan, path)]
    current_entries = {path: _read_entries(plan, path, in_base=False) for path in headers}
    # A declaration that moves to another header is unchanged.
    all_current_entries = {entry for entries in current_entries.values() for entry in entries}
    changes = {}
    for path in headers:
        base_entries = _read_entries(plan, path, in_base=True)
        changed_entries = _remove_retained_entries(base_entries, all_current_entries)
        # A new macro can select other members of a class.
        changed_entries += {entry for entry in current_entries[path] if entry.kind == heads.DEFINE} - {*base_entries}
        includes = _list_includes(tree.get_outline(path).declarations)
        if includes != _list_includes(tree.get_outline(path, in_base=True).declarations):
            # The same text can now have another meaning, which only the preprocessor's output shows.
            changed_entries += [entry for entry in base_entries if entry.name[-1] in plan.affected_names]
        else:
            includes = []
        dependents = _find_dependents(plan, path, changed_entries)
        if dependents is None or dependents:
            changed_names = {entry.name for entry in changed_entries}
            versions = sorted(entry for entry in all_current_entries if entry.name in changed_names)
            digest = compute_json_digest([sorted(changed_names), versions, includes])
            names = sorted({entry.name for entry in dependents}) if dependents else None
            changes_data = dependents is None or any(entry.kind != heads.FUNCTION for entry in dependents)
            changes[path] = LayoutChange(digest, names, changes_data)
    return changes


def _only_gains_functions(plan: CompilePlan, path: str) -> bool:
    """Return whether `path` is a generated list of functions that lost none. Parsing those takes seconds."""
    tree = plan.context.tree
    if path not in tree.generated_files:
        return False
    base_text = tree.read_base_text(path)
    if "#define" in base_text or _TYPE_KEYWORD.search(base_text):
        return False
    return set(base_text.splitlines()) <= set(tree.read_current_text(path).splitlines())


def _list_includes(declarations: Iterable[OutlineDeclaration]) -> list[tuple[str, ...]]:
    return [(*item.conditions, *split_tokens(item.text)) for item in declarations if item.kind == heads.INCLUDE]


def _remove_retained_entries(base_entries: Iterable[_Entry], current_entries: set[_Entry]) -> list[_Entry]:
    """Return the `base_entries` that are not among `current_entries`, in any equivalent form."""
    entries_by_name: dict[QualifiedName, list[_Entry]] = {}
    for entry in current_entries:
        entries_by_name.setdefault(entry.name, []).append(entry)
    return [
        entry
        for entry in base_entries
        if entry not in current_entries
        and not any(_is_compatible(entry, candidate) for candidate in entries_by_name.get(entry.name, ()))
    ]


def _is_compatible(old: _Entry, new: _Entry) -> bool:
    if old.kind == new.kind == heads.FUNCTION:
        # This form has no parameter names.
        old_texts, new_texts = ([item.text for item in parse_declarations(f"{side.text};")] for side in (old, new))
        return old_texts == new_texts
    if old.kind == new.kind == heads.ENUM:
        # Enumerators that are appended change neither the other values nor a fixed underlying type.
        has_fixed_type = re.search(r" (?:class|struct|:) ", old.text.partition("{")[0])
        return bool(has_fixed_type) and new.text.startswith(old.text.rstrip(" ,};") + " ,")
    return False


def _find_dependents(plan: CompilePlan, edited_header: str, changed_entries: list[_Entry]) -> set[_Entry] | None:
    """Return `changed_entries` and the entries that depend on them, without macros, or None if there are too many."""
    scope = plan.analysis.scope
    dependents = {entry for entry in changed_entries if entry.kind != heads.DEFINE}
    entries_by_header: dict[str, list[tuple[_Entry, set[str]]]] = {}
    includers = {edited_header, *scope.include_graph.get_transitive_includers(edited_header)}
    pending_words = sorted({entry.name[-1] for entry in changed_entries if entry.kind != heads.FUNCTION})
    for word in pending_words:
        spelling_files = scope.identifier_index.find_spelling_files(word)
        headers = sorted(path for path in spelling_files if is_shipped_header(plan, path))
        if len(entries_by_header.keys() | includers.intersection(headers)) > _MAX_SEARCHED_HEADERS:
            return None
        forward_declaration = re.compile(rf"\b(?:class|struct|union)\s+(?:\w+\s+)?{word}\s*;")
        for path in headers:
            if path not in includers and forward_declaration.search(plan.context.tree.read_base_text(path)):
                includers.update({path}, scope.include_graph.get_transitive_includers(path))
        for path in includers.intersection(headers):
            if path not in entries_by_header:
                entries = _read_entries(plan, path, in_base=True)
                entries_by_header[path] = [(entry, set(heads.IDENTIFIER.findall(entry.text))) for entry in entries]
            for entry, words in entries_by_header[path]:
                if word not in words:
                    continue
                if entry.kind != heads.DEFINE:
                    dependents.add(entry)
                if entry.kind != heads.FUNCTION and entry.name[-1] not in pending_words:
                    pending_words.append(entry.name[-1])
    return dependents


def is_shipped_header(plan: CompilePlan, path: str) -> bool:
    if not path.endswith(torch_layout.HEADER_SUFFIXES):
        return False
    return (plan.context.wheel.site_packages / plan.analysis.header_search.get_shipped_path(path)).exists()


def _read_entries(plan: CompilePlan, path: str, *, in_base: bool) -> list[_Entry]:
    outline = plan.context.tree.get_outline(path, in_base=in_base)
    return list(_iter_entries(outline.declarations, (), " ".join(_PACK_PRAGMA.findall(outline.text))))


def _iter_entries(declarations: Iterable[OutlineDeclaration], classes: QualifiedName, pragmas: str) -> Iterator[_Entry]:
    for declaration in declarations:
        kind = declaration.kind
        if kind in (heads.INCLUDE, heads.FORWARD) or (classes and _is_part_of_object(declaration, classes[-1])):
            continue
        if kind == heads.CLASS:
            class_name = "".join(declaration.names)
            yield from _iter_entries(declaration.members, (*classes, class_name), pragmas)
            text = f"{pragmas} {_format_class(declaration)}"
        else:
            text = _format_tokens(declaration, declaration.head_text if kind == heads.FUNCTION else declaration.text)
        qualifiers = (*declaration.scope[-1:], *classes[-1:]) if kind != heads.DEFINE else ()
        for name in _list_declared_names(declaration):
            yield _Entry((*filter(_is_in_symbols, qualifiers), name), kind, text)


def _list_declared_names(declaration: OutlineDeclaration) -> list[str]:
    if declaration.kind == heads.MACRO_USE:
        # A macro that declares something usually takes its name first.
        return heads.IDENTIFIER.findall(declaration.text.partition("(")[2])[:1]
    if not declaration.names and declaration.kind == heads.ENUM:
        return heads.IDENTIFIER.findall(declaration.body)
    if not declaration.names and declaration.kind == heads.CLASS:
        # This is `typedef struct {...} name;`.
        return heads.IDENTIFIER.findall(declaration.text.rpartition("}")[2])[-1:]
    # The symbol of an operator or a destructor has only the identifiers of its class and its parameters.
    return [name for name in declaration.names if name != heads.OPERATOR and not name.startswith("~")]


def _is_in_symbols(qualifier: str) -> bool:
    return bool(qualifier) and qualifier != "std" and not heads.MACRO_NAME.fullmatch(qualifier)


def _is_part_of_object(member: OutlineDeclaration, class_name: str) -> bool:
    """Return whether `member` can affect the layout, the vtable or the calling convention of its class."""
    if member.kind == heads.FUNCTION:
        is_copy_constructor = member.names == (class_name,) and class_name in member.head_text.partition("(")[2]
        is_special = is_copy_constructor or member.names == (f"~{class_name}",)
        return is_special or not _VIRTUAL_SPECIFIERS.isdisjoint(member.head_identifiers)
    if member.kind in (heads.CLASS, heads.ENUM):
        has_declarator = bool(heads.IDENTIFIER.search(member.text.rpartition("}")[2]))
        return has_declarator or (member.kind == heads.CLASS and not member.names)
    is_data = member.kind in (heads.VARIABLE, heads.MACRO_USE, heads.OTHER)
    return is_data and _NON_DATA_MEMBER_WORDS.isdisjoint(member.head_identifiers)


def _format_class(declaration: OutlineDeclaration) -> str:
    parts = [_format_tokens(declaration, f"{declaration.head_text} {declaration.text.rpartition('}')[2]}")]
    for member in declaration.members:
        if not _is_part_of_object(member, "".join(declaration.names)):
            continue
        text = member.head_text if member.kind == heads.FUNCTION else member.text
        if member.kind == heads.VARIABLE and len(member.names) == 1:
            # A default member initializer is code, like the body of a constructor.
            text = re.sub(rf"(\b{member.names[0]}\s*)[={{].*", r"\1;", text, flags=re.DOTALL)
        parts.append(_format_tokens(member, text))
    return " ".join(parts)


def _format_tokens(declaration: OutlineDeclaration, text: str) -> str:
    """Return the tokens of `text`, preceded by the conditions of the `#if` blocks around `declaration`."""
    tokens = split_tokens(_ACCESS_SPECIFIER.sub("", mask_string_literals(text)).strip().rstrip(";"))
    return " ".join([*(f"{condition} ;" for condition in declaration.conditions), *tokens])
