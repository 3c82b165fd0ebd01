"""Follow references within one file, from changed definitions to the tests and table entries that use them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from torchforge.runtime.graph_search import compute_closure
from torchforge.workflows.testing.outline import COMMENT, Definition, DefinitionKind, Outline

# An attribute keeps its leading dot, which distinguishes it from a global name.
_REFERENCE = re.compile(r"\.?[A-Za-z_]\w*")
_FIXTURE_METHOD = re.compile(r"(async)?(set_?up|tear_?down)_?(class|module|method|function)?|run|__init__", re.I)
_LEAF_KINDS = (DefinitionKind.TABLE_ENTRY, DefinitionKind.ENTRY_DECORATOR)


class ReferenceGraph:
    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._tests = outline.list_definitions(DefinitionKind.TEST)
        self._class_headers = outline.list_definitions(DefinitionKind.CLASS_HEADER)

    def find_dependents(self, definitions: Iterable[Definition]) -> set[Definition]:
        """Return `definitions` and every definition that depends on one of them, directly or through helpers."""
        dependents = set(definitions)
        pending_definitions = list(dependents)
        while pending_definitions:
            for user in self._find_direct_users(pending_definitions.pop()):
                if user not in dependents:
                    dependents.add(user)
                    pending_definitions.append(user)
        return dependents

    def find_users(self, reference: str) -> list[Definition]:
        """Return the definitions that contain `reference`, which is a global `name` or an attribute `.name`."""
        return self._users_by_reference.get(reference, [])

    def find_class_tests(self, scope: str) -> list[Definition]:
        """Return the tests that the class `scope` or a subclass defines or inherits."""
        related_classes = self._find_related_classes(scope)
        return [test for test in self._tests if _get_class_name(test.scope) in related_classes]

    def get_reference(self, definition: Definition) -> str:
        """Return the reference through which other code depends on `definition`."""
        if not definition.scope:
            return definition.name
        if definition.kind != DefinitionKind.CLASS_HEADER and self._is_test_class(definition.scope):
            return f".{definition.name}"
        # The members of a class such as a model are mostly called implicitly, so all its users depend on them.
        return definition.scope.partition("::")[0]

    def _find_direct_users(self, definition: Definition) -> list[Definition]:
        kind, scope, name = definition[:3]
        if kind in _LEAF_KINDS or (kind == DefinitionKind.STATEMENT and not scope):
            return []
        if not scope:
            if name.endswith(("Module", "_module", "_function")) and _FIXTURE_METHOD.fullmatch(name):
                return self._tests
            return self.find_users(name)
        if not self._is_test_class(scope):
            outer_scope, _, class_name = scope.rpartition("::")
            return self.find_users(f".{class_name}" if outer_scope else class_name)
        if kind in (DefinitionKind.CLASS_HEADER, DefinitionKind.STATEMENT) or _FIXTURE_METHOD.fullmatch(name):
            return self.find_class_tests(scope)
        users = self.find_users(f".{name}")
        related_classes = self._find_related_classes(scope)
        # A decorator refers to a member of its own class without a dot.
        related_users = [user for user in users if not user.scope or _get_class_name(user.scope) in related_classes]
        if kind == DefinitionKind.HELPER:
            related_users += [user for user in self.find_users(name) if user.scope == scope and user != definition]
        if kind == DefinitionKind.TEST or related_users:
            return related_users
        # A template's tests are copied into unrelated classes, and only the harness reads a member such as `precision`.
        is_variable = not re.search(rf"\bdef {name}\b", self._outline.get_source(definition))
        return users or (self.find_class_tests(scope) if is_variable else [])

    def _is_test_class(self, scope: str) -> bool:
        return _get_class_name(scope) in self._test_class_names

    @cached_property
    def _test_class_names(self) -> set[str]:
        names = {header.name for header in self._class_headers if "TestCase" in f"{header.name} {header.detail}"}
        names.update(_get_class_name(test.scope) for test in self._tests if test.scope)
        return {related_name for name in names for related_name in self._find_related_classes(name)}

    def _find_related_classes(self, scope: str) -> set[str]:
        """Return the name of the class `scope`, of its subclasses, and of the bases of all those in this file."""
        bases, subclasses = self._inheritance_edges
        return compute_closure(bases, compute_closure(subclasses, [_get_class_name(scope)]))

    @cached_property
    def _inheritance_edges(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        """The direct bases and the direct subclasses of each class."""
        bases: dict[str, list[str]] = defaultdict(list)
        subclasses: dict[str, list[str]] = defaultdict(list)
        class_names = {header.name for header in self._class_headers}
        for header in self._class_headers:
            for base in class_names.intersection(header.detail.split()):
                bases[header.name].append(base)
                subclasses[base].append(header.name)
        return bases, subclasses

    @cached_property
    def _users_by_reference(self) -> dict[str, list[Definition]]:
        users_by_reference = defaultdict(list)
        for definition in self._outline.definitions:
            if definition.kind != DefinitionKind.IMPORT:
                for reference in set(_REFERENCE.findall(COMMENT.sub("", self._outline.get_source(definition)))):
                    users_by_reference[reference].append(definition)
        return dict(users_by_reference)


def _get_class_name(scope: str) -> str:
    return scope.rpartition("::")[2]
