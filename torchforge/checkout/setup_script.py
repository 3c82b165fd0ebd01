"""Extracts the declarations of a `setup.py` from its syntax tree, without running it."""

import ast
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

_EXTENDING_METHODS = ("append", "extend", "update")


class _Binding(NamedTuple):
    """A value that is assigned, added or appended to `target`, or passed as a keyword argument of that name."""

    target: ast.expr
    value: ast.expr


class SetupScript:
    def __init__(self, text: str) -> None:
        """Parse the Python source `text`. Raise SyntaxError or ValueError if it is invalid."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = ast.parse(text)
        self._bindings = sorted(_find_bindings(module), key=lambda binding: binding.value.lineno)

    def get_first_literal(self, name: str) -> Any:
        """Return the first literal bound to `name`, or (). Later ones depend on conditions evaluated at run time."""
        return next(self._iterate_literals(name), ())

    def get_entry_points(self) -> dict[str, tuple[str, ...]]:
        """Return the entry points by group. Conditional ones are included: an entry point is only loaded on demand."""
        lines_by_group: dict[str, list[str]] = {}
        for literal in self._iterate_literals("entry_points"):
            if isinstance(literal, dict):
                for group, lines in literal.items():
                    lines_by_group.setdefault(group, []).extend(lines)
        for target, value in self._bindings:
            if isinstance(target, ast.Subscript) and _is_variable(target.value, "entry_points"):
                for group in _find_string_literals(target.slice):
                    lines_by_group.setdefault(group, []).extend(_find_string_literals(value))
        return {group: tuple(dict.fromkeys(lines)) for group, lines in lines_by_group.items()}

    def get_package_data(self) -> tuple[str, ...]:
        """Return the distinct `package_data` glob patterns of all packages."""
        patterns: list[str] = []
        for target, value in self._bindings:
            if _is_package_data_variable(target):
                patterns.extend(_find_string_literals(value))
        return tuple(pattern for pattern in dict.fromkeys(patterns) if pattern and not pattern.startswith(("/", ".")))

    def _iterate_literals(self, name: str) -> Iterator[Any]:
        for target, value in self._bindings:
            if _is_variable(target, name):
                try:
                    yield ast.literal_eval(value)
                except ValueError:
                    continue


def _find_bindings(module: ast.Module) -> Iterator[_Binding]:
    for node in ast.walk(module):
        match node:
            case ast.Assign():
                yield _Binding(node.targets[0], node.value)
            case ast.AnnAssign() | ast.AugAssign() if node.value:
                yield _Binding(node.target, node.value)
            case ast.keyword(arg=str(name)):
                yield _Binding(ast.Name(name), node.value)
            case ast.Call(func=ast.Attribute(value=receiver, attr=method)) if method in _EXTENDING_METHODS:
                yield from (_Binding(receiver, argument) for argument in node.args)


def _find_string_literals(node: ast.expr) -> Iterator[str]:
    """Yield `node` if it is a string literal, or the literals nested in its list or tuple items or dict values."""
    match node:
        case ast.Constant(value=str(text)):
            yield text
        case ast.List(elts=children) | ast.Tuple(elts=children) | ast.Dict(values=children):
            for child in children:
                yield from _find_string_literals(child)


def _is_variable(node: ast.expr, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _is_package_data_variable(node: ast.expr) -> bool:
    if not isinstance(node, ast.Name):
        return False
    return node.id.endswith("package_data") and not node.id.startswith(("exclude", "include"))
