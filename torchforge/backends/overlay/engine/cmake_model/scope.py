"""A CMake variable scope, and the commands that assign to it."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from io import StringIO
from typing import NamedTuple

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.cmake_model.values import (
    RECURSIVE_WILDCARD,
    expand_variables,
    get_checkout_path,
    is_resolved,
    make_absolute,
    split_list,
    split_sections,
)
from torchforge.backends.overlay.engine.syntax.cmake import Command, evaluate_if_condition

ReadFile = Callable[[str], str]
"""Returns the text of a path relative to the checkout; empty for a missing file."""

_SEARCH_KEYWORDS = ("NAMES", "PATHS", "HINTS", "PATH_SUFFIXES", "DOC", "REQUIRED", "NO_DEFAULT_PATH")
# These write a value that is not evaluated here to a variable that their arguments name.
_OPAQUE_COMMAND = re.compile(
    r"find_(library|program|file)|(check|try|get)_\w+|execute_process|string|math|file|list|separate_arguments"
)
_PARENT_PREFIX = "PARENT_SCOPE "


class FindPathCall(NamedTuple):
    """The arguments of a `find_path` command."""

    header_names: list[str]
    directories: list[str]
    """The search directories that are inside the checkout, as paths below SOURCE_ROOT."""


@dataclass
class VariableScope:
    options: Mapping[str, str]
    """The wheel's options, which no command can change."""
    variables: dict[str, str | None] = field(default_factory=dict)
    """None for a value that is unknown."""
    list_names: set[str] = field(default_factory=set)
    """The variables that `list(APPEND)` has extended in any scope."""

    def get_value(self, name: str) -> str | None:
        """Return the value of the variable `name`: "" if it is unset, and None if it is unknown."""
        if name in self.options:
            return self.options[name]
        # A list of sources can have such a name too.
        if torch_layout.OTHER_PLATFORM_OPTION.fullmatch(name) and "/" not in (self.variables.get(name) or ""):
            return ""
        if name in self.variables:
            return self.variables[name]
        if torch_layout.SWITCH_NAME.fullmatch(name):
            return ""
        return None

    def evaluate_condition(self, arguments: Sequence[str]) -> bool | None:
        """Return the result of `if(arguments)`, or None if it is unknown."""

        def get_resolved_value(name: str) -> str | None:
            value = self.get_value(name)
            if value is None or not is_resolved(value):
                return None
            return value

        return evaluate_if_condition(arguments, get_resolved_value)

    def copy(self) -> VariableScope:
        return replace(self, variables=dict(self.variables))

    def create_child(self) -> VariableScope:
        """Return the scope for a function call or a subdirectory."""
        inherited = {name: value for name, value in self.variables.items() if not name.startswith(_PARENT_PREFIX)}
        return replace(self, variables=inherited)

    def import_from_child(self, child: VariableScope) -> None:
        """Apply the assignments that `child` made with PARENT_SCOPE."""
        for name, value in child.variables.items():
            if name.startswith(_PARENT_PREFIX):
                self.variables[name.removeprefix(_PARENT_PREFIX)] = value

    def merge_branches(self, branches: Sequence[VariableScope]) -> None:
        """Combine the results of the branches of an unknown condition.

        A list gets the items of every branch, and a path the first new value. Any other difference is unknown.
        """
        changed_names = {name for branch in branches for name, _ in branch.variables.items() - self.variables.items()}
        for name in changed_names:
            values = [branch.get_value(name) for branch in branches]
            if len(set(values)) == 1:
                self.variables[name] = values[0]
            elif name.removeprefix(_PARENT_PREFIX) in self.list_names:
                self.variables[name] = ";".join(dict.fromkeys(item for value in values for item in split_list(value)))
            else:
                new_paths = (value for value in values if value and "/" in value and value != self.variables.get(name))
                self.variables[name] = next(new_paths, None)

    def apply_command(self, command: Command, values: Sequence[str], directory: str, read_file: ReadFile) -> None:
        """Apply `command`, whose expanded arguments are `values`, if it sets a variable."""
        # The first argument is the variable, or the subcommand of `list`, `file` and `string`.
        first, *operands = values
        if command.name == "set":
            self._set_variable(first, operands)
        elif command.name == "unset":
            self.variables[first] = ""
        elif command.name in ("option", "cmake_dependent_option"):
            self._declare_option(first, command.arguments)
        elif command.name == "project":
            self._declare_project(first)
        elif command.name == "list" and operands and first in ("APPEND", "PREPEND", "INSERT"):
            self._extend_list(first, operands[0], operands[1:])
        elif command.name == "list" and first.startswith(("REMOVE_", "FILTER", "SORT", "REVERSE")):
            # The list stays a superset. The wheel's symbol tables decide which of its sources were compiled.
            return
        elif command.name == "file" and operands and first in ("GLOB", "GLOB_RECURSE"):
            self.variables[operands[0]] = ";".join(_get_glob_patterns(operands[1:], directory, first == "GLOB_RECURSE"))
        elif command.name == "get_filename_component" and _is_component_request(operands, "ABSOLUTE", "REALPATH"):
            self.variables[first] = make_absolute(operands[0], directory)
        elif command.name == "get_filename_component" and _is_component_request(operands, "DIRECTORY", "PATH"):
            self.variables[first] = posixpath.dirname(operands[0])
        elif command.name == "find_path":
            self.variables[first] = ";".join(parse_header_search(values, directory).directories) or None
        elif _is_newline_removal(command, values):
            # The empty replacement is not among the expanded arguments, and the values contain no newlines.
            self.variables[operands[1]] = ";".join(operands[2:])
        elif _OPAQUE_COMMAND.fullmatch(command.name):
            for name in self.variables.keys() & set(values):
                self.variables[name] = None
            if command.name == "execute_process" and "OUTPUT_VARIABLE" in values[:-1]:
                output_name = values[values.index("OUTPUT_VARIABLE") + 1]
                self.variables[output_name] = self._read_bazel_list(command, directory, read_file)

    def _set_variable(self, name: str, arguments: list[str]) -> None:
        if "CACHE" in arguments:
            if name in self.variables and "FORCE" not in arguments:
                return
            arguments = arguments[: arguments.index("CACHE")]
        elif arguments[-1:] == ["PARENT_SCOPE"]:
            name = _PARENT_PREFIX + name
            arguments = arguments[:-1]
        value = ";".join(arguments)
        if re.fullmatch(r"\$\{\w+\}", value):
            self.variables[name] = None
        else:
            self.variables[name] = value

    def _extend_list(self, operation: str, name: str, arguments: list[str]) -> None:
        """Apply `list(operation name arguments)`. The items are always appended; their order is not modelled."""
        items = arguments[1:] if operation == "INSERT" else arguments
        self.variables[name] = ";".join(filter(None, [self.variables.get(name), *items]))
        self.list_names.add(name)

    def _declare_project(self, name: str) -> None:
        self.variables["PROJECT_NAME"] = name
        for directory_kind in ("SOURCE", "BINARY"):
            for prefix in ("PROJECT", name):
                self.variables[f"{prefix}_{directory_kind}_DIR"] = self.get_value(f"CMAKE_CURRENT_{directory_kind}_DIR")

    def _declare_option(self, name: str, arguments: Sequence[str]) -> None:
        """Apply `option(NAME HELP DEFAULT)` or `cmake_dependent_option(NAME HELP DEFAULT REQUIREMENTS FALLBACK)`."""
        if name in self.variables:
            return
        default, requirements, fallback = (*arguments[2:], "", "", "")[:3]
        is_available: bool | None = True
        if requirements:
            condition = f"({requirements.replace(';', ') AND (')})"
            is_available = self.evaluate_condition(re.findall(r"[()]|[^\s()]+", condition))
        value = expand_variables(default if is_available else fallback, self.get_value)
        if is_available is not None and is_resolved(value):
            self.variables[name] = value
        else:
            self.variables[name] = None

    def _read_bazel_list(self, command: Command, directory: str, read_file: ReadFile) -> str | None:
        """Evaluate a `python -c "exec(open(FILE).read());print(...)"`, by which CMake reads a `.bzl` file's lists."""
        script = next((argument for argument in command.arguments if argument.startswith("exec(open(")), None)
        if script is None:
            return None
        output: list[str] = []

        def open_file(path: str) -> StringIO:
            return StringIO(read_file(get_checkout_path(path, directory) or ""))

        try:
            exec(expand_variables(script, self.get_value), {"open": open_file, "print": output.append})
        except Exception:
            # The file is the user's, and can raise anything.
            return None
        return "".join(output)


def parse_header_search(values: Sequence[str], directory: str) -> FindPathCall:
    """Parse the expanded arguments `values` of a `find_path` command in `directory`."""
    sections = split_sections(values[1:], _SEARCH_KEYWORDS, initial_keyword="NAMES")
    roots = [
        root
        for root in (*sections["HINTS"], *sections["PATHS"])
        if root.startswith("/") and get_checkout_path(root, directory) is not None
    ]
    suffixes = sections["PATH_SUFFIXES"] or [""]
    return FindPathCall(sections["NAMES"], [posixpath.join(root, suffix) for root in roots for suffix in suffixes])


def _is_component_request(operands: Sequence[str], *components: str) -> bool:
    """Return whether the `operands` of `get_filename_component` are a resolved path and one of `components`."""
    return len(operands) > 1 and operands[1] in components and is_resolved(operands[0])


def _is_newline_removal(command: Command, values: Sequence[str]) -> bool:
    """Return whether `command` is a `string(REPLACE ...)` that deletes newlines, as after `execute_process`."""
    is_replacement = command.name == "string" and values[0] == "REPLACE"
    return is_replacement and command.arguments[1:3] == (r"\n", "") and len(values) > 2


def _get_glob_patterns(arguments: Sequence[str], directory: str, is_recursive: bool) -> list[str]:
    """Return the absolute patterns in `arguments`. They are not expanded, so that they also match added files."""
    patterns = []
    for argument in arguments:
        if "." in argument or "*" in argument:
            parent, name = posixpath.split(make_absolute(argument.replace("\\", ""), directory))
            if is_recursive:
                name = RECURSIVE_WILDCARD + name
            patterns.append(f"{parent}/{name}")
    return patterns
