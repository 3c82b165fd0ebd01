"""Splits the preprocessed text of one file into a flat list of declarations."""

from __future__ import annotations

from typing import NamedTuple

from torchforge.backends.overlay.engine.analysis.declaration_head import (
    NAMESPACE_DEFINITION,
    TYPE_DEFINITION,
    DeclarationHead,
    read_head,
)
from torchforge.backends.overlay.engine.analysis.naming_rules import (
    IMPLICIT_NAMES,
    DeclarationSyntax,
    find_names,
    format_instantiation_name,
    is_always_emitted,
)
from torchforge.backends.overlay.engine.analysis.parameter_names import normalize_parameter_names
from torchforge.backends.overlay.engine.analysis.tokens import find_words, match_brackets, tokenize

INCLUDE_PLACEHOLDER = "#include"
"""The line that stands where the preprocessor entered another file."""

_ACCESS_SPECIFIERS = ("public", "protected", "private")


class Declaration(NamedTuple):
    """A declaration at namespace scope, a member of a class, or the head of a class or namespace."""

    scope: str
    """The enclosing namespaces and classes, with the access level of a member."""
    text: str
    """The tokens, with parameter names normalized."""
    words: frozenset[str]
    """The identifiers that the declaration mentions."""
    names: frozenset[str] | None
    """The names of which code must mention one to depend on this declaration. None if it needs no mention."""
    class_names: tuple[str, ...] = ()
    """The enclosing classes that are used only through their names."""
    namespace: str = ""
    """The name of the namespace, if this is the head of a named namespace that is not inline."""
    include_index: int | None = None
    """For a placeholder at namespace scope, its position among the file's placeholders."""


class _Scope(NamedTuple):
    path: str = ""
    class_name: str | None = None
    class_names: tuple[str, ...] = ()
    fallback_names: frozenset[str] | None = None
    """The names of a member that is used through its class."""
    is_in_unnamed_namespace: bool = False


def parse_declarations(text: str) -> list[Declaration]:
    """Return the declarations in the preprocessed `text`. Unbalanced text is one declaration without names."""
    tokens = tokenize(text)
    closing_indexes = match_brackets(tokens)
    if closing_indexes is None:
        return [create_opaque_declaration(text)]
    parser = _Parser(tokens, closing_indexes)
    parser.parse_scope(0, len(tokens), _Scope())
    return parser.declarations


def create_opaque_declaration(text: str) -> Declaration:
    """Return all of `text` as one declaration that takes effect without being named."""
    return Declaration("", " ".join(tokenize(text)), frozenset(find_words(text)), None)


class _Parser:
    def __init__(self, tokens: list[str], closing_indexes: dict[int, int]) -> None:
        self.declarations: list[Declaration] = []
        self._tokens = tokens
        self._closing_indexes = closing_indexes
        placeholder_indexes = [index for index, token in enumerate(tokens) if token == INCLUDE_PLACEHOLDER]
        self._include_indexes = {token_index: number for number, token_index in enumerate(placeholder_indexes)}

    def parse_scope(self, index: int, limit: int, scope: _Scope) -> None:
        tokens = self._tokens
        path_without_access = scope.path
        while index < limit:
            token = tokens[index]
            if token == ";":
                index += 1
            elif token in _ACCESS_SPECIFIERS and tokens[index + 1] == ":":
                scope = scope._replace(path=f"{path_without_access}({token})")
                index += 2
            elif token.startswith("#"):
                include_index = self._include_indexes.get(index) if scope.class_name is None else None
                self.declarations.append(Declaration(scope.path, token, frozenset(), None, include_index=include_index))
                index += 1
            else:
                head = read_head(tokens, self._closing_indexes, index, limit)
                self._add_declaration(index, head, scope)
                index = head.end

    def _add_declaration(self, start: int, head: DeclarationHead, scope: _Scope) -> None:
        tokens = self._tokens[start : head.end]
        syntax = DeclarationSyntax(
            self._tokens, self._closing_indexes, start, head, scope.class_name, scope.is_in_unnamed_namespace
        )
        if NAMESPACE_DEFINITION.fullmatch(head.text):
            self._add_namespace(start, head, scope)
            return
        if not head.is_complete or not head.parts or is_always_emitted(syntax):
            self._append(scope, tokens, None)
            return
        match = TYPE_DEFINITION.fullmatch(head.text)
        if match and not match["key"].startswith("enum") and (match["name"] or scope.class_name is not None):
            self._add_class(start, head, scope, match["name"] or "")
            return
        names = find_names(syntax)
        if names is not None:
            names.update(map(format_instantiation_name, scope.class_names))
            self._append(scope, normalize_parameter_names(syntax), frozenset(names))
        elif scope.class_name is not None or head.parts[-1] == "{}":
            self._append(scope, normalize_parameter_names(syntax), scope.fallback_names)
        else:
            # What looks like a parameter list may be the initializer of a variable.
            self._append(scope, tokens, None)

    def _add_namespace(self, start: int, head: DeclarationHead, scope: _Scope) -> None:
        body_start = head.indexes[-1]
        names = [part for part in head.parts[1:-1] if part not in ("::", "namespace")]
        if head.parts[0] == "namespace" and names and "inline" not in names:
            for name in names:
                self.declarations.append(Declaration(scope.path, "namespace", frozenset([name]), None, namespace=name))
                scope = scope._replace(path=f"{scope.path}::{name}")
            attributes = [self._tokens[index] for index in range(start, body_start) if index not in head.indexes]
            scope = scope._replace(path=scope.path + "".join(attributes))
        else:
            head_tokens = self._tokens[start:body_start]
            self._append(scope, head_tokens, None)
            is_unnamed = scope.is_in_unnamed_namespace or not names
            scope = scope._replace(path=f"{scope.path}::{' '.join(head_tokens)}", is_in_unnamed_namespace=is_unnamed)
        self.parse_scope(body_start + 1, self._closing_indexes[body_start], scope)

    def _add_class(self, start: int, head: DeclarationHead, scope: _Scope, name: str) -> None:
        body_start = head.indexes[-1]
        body_end = self._closing_indexes[body_start]
        # Attributes such as `packed` can follow the body.
        head_tokens = self._tokens[start:body_start] + self._tokens[body_end + 1 : head.end]
        member_scope = scope._replace(path=f"{scope.path}::{' '.join(head_tokens)}", class_name=name)
        if name and name not in IMPLICIT_NAMES:
            names = frozenset([name, *map(format_instantiation_name, scope.class_names)])
            member_scope = member_scope._replace(class_names=(*scope.class_names, name), fallback_names=names)
        self._append(scope, head_tokens, member_scope.fallback_names)
        self.parse_scope(body_start + 1, body_end, member_scope)

    def _append(self, scope: _Scope, tokens: list[str], names: frozenset[str] | None) -> None:
        words = set(tokens)
        for token in tokens:
            if token[0] == "#":
                words.update(find_words(token))
        self.declarations.append(Declaration(scope.path, " ".join(tokens), frozenset(words), names, scope.class_names))
