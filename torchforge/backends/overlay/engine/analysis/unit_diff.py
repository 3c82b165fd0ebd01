"""Compares a translation unit before and after the edits."""

from __future__ import annotations

from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import NamedTuple

from torchforge.backends.overlay.engine.analysis.declarations import Declaration
from torchforge.backends.overlay.engine.analysis.preprocessed import TranslationUnit
from torchforge.backends.overlay.engine.analysis.tokens import tokenize


class UnitDifference(NamedTuple):
    names: frozenset[str] | None
    """The names of the declarations that were added, removed, changed or moved. None if one of them has no name."""
    paths: frozenset[str] = frozenset()
    """The files whose tokens differ."""
    added_words: frozenset[str] = frozenset()
    """The words that the new declarations mention and the old ones did not."""


class _Item(NamedTuple):
    """A declaration, or a whole included file that is the same in both units and need not be parsed."""

    key: tuple[object, ...]
    position: int
    scope: str
    declaration: Declaration | None


class _FlattenedUnit:
    def __init__(self, unit: TranslationUnit) -> None:
        self.unit = unit
        self._children = unit.list_children()
        self.subtree_keys: list[object] = [None] * len(unit.files)
        for position in reversed(range(len(unit.files))):
            children = tuple(self.subtree_keys[child] for child in self._children[position])
            self.subtree_keys[position] = hash((unit.files[position].digest, children))

    def list_items(self, shared_subtrees: set[object]) -> list[_Item]:
        """Return the items of the headers in order, with a file in `shared_subtrees` as one item."""
        if self.unit.files[0].namespace_scope_includes >= set(range(len(self._children[0]))):
            return [item for child in self._children[0] for item in self.iter_items(child, "", shared_subtrees)]
        return list(self._iter_opaque_items(0, ""))[1:]

    def iter_items(self, position: int, scope: str, shared_subtrees: set[object]) -> Iterator[_Item]:
        if self.subtree_keys[position] in shared_subtrees:
            yield _Item((scope, self.subtree_keys[position]), position, scope, None)
            return
        children = self._children[position]
        file = self.unit.files[position]
        for declaration in file.declarations:
            inner_scope = scope + declaration.scope
            if declaration.include_index is None:
                yield _Item((inner_scope, declaration.text, declaration.namespace), position, inner_scope, declaration)
            else:
                yield from self.iter_items(children[declaration.include_index], inner_scope, shared_subtrees)
        for include_index, child in enumerate(children):
            if include_index not in file.namespace_scope_includes:
                yield from self._iter_opaque_items(child, scope)

    def _iter_opaque_items(self, position: int, scope: str) -> Iterator[_Item]:
        declaration = self.unit.files[position].opaque_declaration
        yield _Item((scope, declaration.text), position, scope, declaration)
        for child in self._children[position]:
            yield from self._iter_opaque_items(child, scope)

    def is_namespace_open_before(self, item: _Item, items: list[_Item]) -> bool:
        """Return whether the namespace that `item` opens was already declared, so that `item` declares nothing."""
        name = item.declaration.namespace if item.declaration else ""
        for earlier in items[: items.index(item)]:
            if earlier.key == item.key:
                return True
            if earlier.declaration is None and self._has_namespace(earlier.position, earlier.scope, item.scope, name):
                return True
        return False

    def _has_namespace(self, position: int, scope: str, parent_scope: str, name: str) -> bool:
        file = self.unit.files[position]
        if f" {name} " in file.index_terms:
            for declaration in file.declarations:
                if declaration.namespace == name and scope + declaration.scope == parent_scope:
                    return True
        children = self._children[position]
        return any(self._has_namespace(child, scope, parent_scope, name) for child in children)


def compare_units(before: TranslationUnit, after: TranslationUnit, *, compares_source: bool = True) -> UnitDifference:
    """Return what differs between the units. With `compares_source` false, the source file's own text is ignored."""
    old_source = before.files[0]
    new_source = after.files[0]
    if compares_source and old_source is not new_source and tokenize(old_source.code) != tokenize(new_source.code):
        return UnitDifference(None)
    old_unit = _FlattenedUnit(before)
    new_unit = _FlattenedUnit(after)
    shared_subtrees = set(old_unit.subtree_keys).intersection(new_unit.subtree_keys)
    old_items = old_unit.list_items(shared_subtrees)
    new_items = new_unit.list_items(shared_subtrees)
    matcher = SequenceMatcher(None, [item.key for item in old_items], [item.key for item in new_items], autojunk=False)
    removed: list[Declaration] = []
    added: list[Declaration] = []
    for tag, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if tag != "equal":
            removed += _list_declarations(old_unit, old_items, old_items[old_start:old_end])
            added += _list_declarations(new_unit, new_items, new_items[new_start:new_end])
    added_words = frozenset().union(*(entry.words for entry in added)).difference(*(entry.words for entry in removed))
    return UnitDifference(_collect_names(removed + added), _find_changed_paths(before, after), added_words)


def _list_declarations(unit: _FlattenedUnit, all_items: list[_Item], changed_items: list[_Item]) -> list[Declaration]:
    declarations = []
    for item in changed_items:
        if item.declaration is None:
            nested_items = unit.iter_items(item.position, item.scope, set())
            declarations += [nested.declaration for nested in nested_items if nested.declaration]
        elif not (item.declaration.namespace and unit.is_namespace_open_before(item, all_items)):
            declarations.append(item.declaration)
    return declarations


def _collect_names(declarations: list[Declaration]) -> frozenset[str] | None:
    """Return the names of `declarations`, without those of members whose class is itself among the names."""
    names: set[str] = set()
    for declaration in sorted(declarations, key=lambda entry: len(entry.class_names)):
        if declaration.namespace:
            names.add(declaration.namespace)
        elif declaration.names is None:
            return None
        elif names.isdisjoint(declaration.class_names):
            names.update(declaration.names)
    return frozenset(names)


def _find_changed_paths(before: TranslationUnit, after: TranslationUnit) -> frozenset[str]:
    old_files = set(before.files[1:])
    new_files = set(after.files[1:])
    old_tokens = {(file.path, *tokenize(file.code)) for file in old_files - new_files}
    new_tokens = {(file.path, *tokenize(file.code)) for file in new_files - old_files}
    # A file without tokens changes nothing. The empty stand-in for a missing header has another path in each unit.
    return frozenset(path for path, *tokens in old_tokens ^ new_tokens if tokens)
