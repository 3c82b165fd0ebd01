"""List the definitions of a Python test file or test helper, with their lines, without importing it."""

import re
from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
lazy import ast
lazy import warnings

from torchforge.common.files import read_text_if_readable
from torchforge.runtime.digest import compute_digest
from torchforge.workflows.testing.index_cache import load_index, save_index
from torchforge.workflows.testing.suite import is_test_file

COMMENT = re.compile(r"#(?: .*|$)", re.MULTILINE)
_TABLE_DECORATOR = re.compile(r"^\s*@_?(?:ops|modules|optims)\(", re.MULTILINE)


class DefinitionKind(IntEnum):
    TEST = 1
    HELPER = 2
    """A function, method or variable that is not a test."""
    CLASS_HEADER = 3
    """The decorators and bases of a class. Its `scope` is the class itself, and `detail` has the names of its bases."""
    IMPORT = 4
    """One imported name. `detail` is its origin."""
    TABLE_ENTRY = 5
    """An `OpInfo`, `ModuleInfo` or similar entry. `detail` is the name of its class."""
    ENTRY_DECORATOR = 6
    """A `DecorateInfo` of the entry `name`. `detail` is `CLASS::function`, where an empty part matches any test."""
    STATEMENT = 7


class Definition(NamedTuple):
    kind: int
    scope: str
    """The enclosing classes, joined by `::`."""
    name: str
    first_line: int
    last_line: int
    detail: str = ""

    @property
    def qualified_name(self) -> str:
        return f"{self.scope}::{self.name}" if self.scope else self.name


class Outline:
    """The definitions in `text`, which is the content of `path`. `version` separates the cache entries of one path."""

    def __init__(self, root: Path, path: str, text: str, version: str = "current") -> None:
        self.path = path
        self.text = text
        index_name = f"outlines/{compute_digest(f'{version} {path}')}"
        cache_key = compute_digest(text)
        index = load_index(root, index_name, cache_key)
        if index is None:
            index = {"definitions": _parse_definitions(path, text)}
            save_index(root, index_name, index, cache_key)
        self.has_syntax_error = index["definitions"] is None
        self.definitions = [Definition(*fields) for fields in index["definitions"] or ()]

    @classmethod
    def from_file(cls, root: Path, path: str) -> Outline:
        return cls(root, path, read_text_if_readable(root / path))

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def list_definitions(self, kind: DefinitionKind) -> list[Definition]:
        return [definition for definition in self.definitions if definition.kind == kind]

    def get_source(self, definition: Definition) -> str:
        return "\n".join(self.lines[definition.first_line - 1 : definition.last_line])

    def is_table_test(self, test: Definition) -> bool:
        """Return whether the harness generates a variant of `test` for each entry of a table such as `op_db`."""
        return bool(_TABLE_DECORATOR.search(self.get_source(test)))


def _parse_definitions(path: str, text: str) -> list[tuple[object, ...]] | None:
    """Return the fields of each definition in `text` as built-in types, or None if `text` is not valid Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(text.encode(errors="replace"))
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return None
    definitions = _iter_definitions(module.body, "", has_tests=is_test_file(path))
    return [(int(definition.kind), *definition[1:]) for definition in definitions]


def _iter_definitions(statements: Iterable[ast.stmt], scope: str, *, has_tests: bool) -> Iterator[Definition]:
    for node in statements:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                is_test = has_tests and node.name.startswith("test")
                local_classes = [child for child in node.body if isinstance(child, ast.ClassDef)]
                kind = DefinitionKind.TEST if is_test else DefinitionKind.HELPER
                yield Definition(kind, scope, node.name, _get_first_line(node), _get_last_line(node))
                if not is_test and not scope:
                    # A factory function may define a test class.
                    local_definitions = _iter_definitions(local_classes, "", has_tests=has_tests)
                    yield from (local for local in local_definitions if local.kind == DefinitionKind.TEST)
            case ast.ClassDef():
                class_scope = f"{scope}::{node.name}" if scope else node.name
                last_line = max([node.lineno, *map(_get_last_line, node.bases), *map(_get_last_line, node.keywords)])
                bases = " ".join(map(_get_last_name, node.bases))
                first_line = _get_first_line(node)
                yield Definition(DefinitionKind.CLASS_HEADER, class_scope, node.name, first_line, last_line, bases)
                yield from _iter_definitions(node.body, class_scope, has_tests=has_tests)
            case ast.If() | ast.With() | ast.Try():
                blocks = [node, *getattr(node, "handlers", ())]
                for block in blocks:
                    for field in ("body", "orelse", "finalbody"):
                        yield from _iter_definitions(getattr(block, field, ()), scope, has_tests=has_tests)
            case ast.Import() | ast.ImportFrom():
                for alias in node.names:
                    name = alias.asname or alias.name
                    origin = f"{getattr(node, 'module', '')} {alias.name}"
                    yield Definition(DefinitionKind.IMPORT, scope, name, node.lineno, node.lineno, origin)
            case ast.Assign() | ast.AnnAssign() | ast.AugAssign():
                yield from _iter_assigned_definitions(node, scope, has_tests=has_tests)
            case ast.Expr(value=ast.Constant()) | ast.Pass():
                pass
            case _:
                yield Definition(DefinitionKind.STATEMENT, scope, "", node.lineno, _get_last_line(node))


def _iter_assigned_definitions(
    node: ast.Assign | ast.AnnAssign | ast.AugAssign, scope: str, *, has_tests: bool
) -> Iterator[Definition]:
    if not has_tests and isinstance(node.value, ast.List) and any(map(_get_entry_name, node.value.elts)):
        for element in node.value.elts:
            yield from _iter_entry_definitions(element)
        return
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    may_be_function = isinstance(node.value, ast.Call | ast.Lambda | ast.Attribute | ast.Name)
    for target in targets:
        # `table[key] = value` changes `table`.
        for name in (child.id for child in ast.walk(target) if isinstance(child, ast.Name)):
            is_test = has_tests and bool(scope) and may_be_function and name.startswith("test_")
            kind = DefinitionKind.TEST if is_test else DefinitionKind.HELPER
            yield Definition(kind, scope, name, node.lineno, _get_last_line(node))


def _iter_entry_definitions(node: ast.expr) -> Iterator[Definition]:
    """Yield the table entry `node`, followed by its `DecorateInfo` decorators."""
    name = _get_entry_name(node)
    if not name or not isinstance(node, ast.Call):
        yield Definition(DefinitionKind.STATEMENT, "", "", node.lineno, _get_last_line(node))
        return
    class_name = _get_last_name(node.func)
    if class_name.startswith("Foreach"):
        name = f"foreach_{name}"
    yield Definition(DefinitionKind.TABLE_ENTRY, "", name, node.lineno, _get_last_line(node), class_name)
    for keyword in node.keywords:
        for call in getattr(keyword.value, "elts", ()):
            if isinstance(call, ast.Call) and _get_last_name(call.func) == "DecorateInfo":
                arguments = dict(zip(("cls_name", "test_name"), call.args[1:], strict=False))
                arguments |= {option.arg or "": option.value for option in call.keywords}
                target = "::".join(_get_string(arguments.get(parameter)) for parameter in ("cls_name", "test_name"))
                yield Definition(DefinitionKind.ENTRY_DECORATOR, "", name, call.lineno, _get_last_line(call), target)


def _get_entry_name(node: ast.expr) -> str:
    """Return `add` for `OpInfo("add")` and `Linear` for `ModuleInfo(nn.Linear)`, or "" if `node` is no table entry."""
    if not isinstance(node, ast.Call) or not _get_last_name(node.func).endswith("Info"):
        return ""
    names = [*node.args[:1], *(keyword.value for keyword in node.keywords if keyword.arg == "name")]
    if not names:
        return ""
    return _get_string(names[0]) or _get_last_name(names[0])


def _get_string(node: ast.expr | None) -> str:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    return ""


def _get_last_name(node: ast.expr) -> str:
    """Return `c` for the expression `a.b.c`, or "" if `node` is not a name."""
    return getattr(node, "attr", "") or getattr(node, "id", "")


def _get_first_line(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])


def _get_last_line(node: ast.stmt | ast.expr | ast.keyword) -> int:
    return node.end_lineno or node.lineno
