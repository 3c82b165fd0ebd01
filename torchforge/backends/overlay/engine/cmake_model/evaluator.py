"""Interpret the tree's CMake files with the wheel's options, and record a trace of their commands.

The result of a search or a trial compile is unknown, and a command under an unknown condition may have run.
"""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.cmake_model.scope import ReadFile, VariableScope
from torchforge.backends.overlay.engine.cmake_model.values import (
    BUILD_ROOT,
    PYTHON_EXECUTABLE,
    SOURCE_ROOT,
    expand_variables,
    get_checkout_path,
    is_resolved,
    make_absolute,
    split_list,
)
from torchforge.backends.overlay.engine.syntax.cmake import Command, QuotedArgument, parse_commands

_MAX_CALL_DEPTH = 30
_BLOCK_COMMANDS = ("if", "foreach", "while", "function", "macro")
_INITIAL_VARIABLES = {
    **dict.fromkeys(("CMAKE_SOURCE_DIR", "PROJECT_SOURCE_DIR"), SOURCE_ROOT),
    **dict.fromkeys(("CMAKE_BINARY_DIR", "PROJECT_BINARY_DIR"), BUILD_ROOT),
}


class TracedCommand(NamedTuple):
    file: str
    directory: str
    """The directory of the current CMakeLists.txt, relative to the checkout."""
    command: Command
    expanded_arguments: tuple[str, ...]
    """The arguments with lists split and with variables expanded, except those whose value is unknown."""
    has_run: bool | None
    """Whether the wheel's build ran the command; None if that depends on `unknown_conditions`."""
    unknown_conditions: tuple[tuple[str, ...], ...]
    is_definition: bool
    """The body of a function, macro or loop is traced once as it is written, without effect."""
    is_invocation: bool
    """The body is then traced again for each call or iteration."""

    @property
    def may_take_effect(self) -> bool:
        return self.has_run is not False and not self.is_definition


class _Clause(NamedTuple):
    command: Command
    body: list[_Statement]


_Statement = list[_Clause]
"""One clause, or one for each branch of an `if`."""


@dataclass(frozen=True)
class _EvaluationContext:
    file: str
    directory: str
    scope: VariableScope
    is_skipped: bool = False
    unknown_conditions: tuple[tuple[str, ...], ...] = ()
    is_definition: bool = False
    is_invocation: bool = False
    call_depth: int = 0

    @property
    def has_effect(self) -> bool:
        return not (self.is_skipped or self.is_definition)

    def enter_unknown_branch(self, condition: tuple[str, ...]) -> _EvaluationContext:
        """Return the context for code that may run under `condition`. It has a copy of the scope, to merge later."""
        return replace(self, scope=self.scope.copy(), unknown_conditions=(*self.unknown_conditions, condition))


def trace_commands(
    read_file: ReadFile, options: Mapping[str, str], tracked_files: Collection[str], start: str = "CMakeLists.txt"
) -> list[TracedCommand]:
    """Return the commands of the file `start` and of the files that it includes, under the wheel's `options`.

    Only the subdirectories in `tracked_files` are entered, so the result is the same with or without submodules.
    """
    evaluator = _Evaluator(read_file, tracked_files)
    scope = VariableScope({**options, "Python_EXECUTABLE": PYTHON_EXECUTABLE}, dict(_INITIAL_VARIABLES))
    evaluator.run_directory(start, _EvaluationContext(start, "", scope))
    return evaluator.trace


class _Evaluator:
    def __init__(self, read_file: ReadFile, tracked_files: Collection[str]) -> None:
        self._read_file = read_file
        self._tracked_files = tracked_files
        self._functions: dict[str, _Clause] = {}
        self._open_files: set[str] = set()
        self._included_modules: set[str] = set()
        self.trace: list[TracedCommand] = []

    def run_directory(self, file: str, context: _EvaluationContext) -> None:
        context.scope.variables["CMAKE_CURRENT_SOURCE_DIR"] = make_absolute("", context.directory)
        context.scope.variables["CMAKE_CURRENT_BINARY_DIR"] = f"{BUILD_ROOT}/{context.directory}"
        self._run_file(file, context)

    def _run_file(self, file: str, context: _EvaluationContext) -> None:
        if file in self._open_files:
            return
        self._open_files.add(file)
        variables = context.scope.variables
        outer_directory = variables.get("CMAKE_CURRENT_LIST_DIR")
        variables["CMAKE_CURRENT_LIST_DIR"] = make_absolute("", posixpath.dirname(file))
        self._run_body(_parse_statements(parse_commands(self._read_file(file))), replace(context, file=file))
        variables["CMAKE_CURRENT_LIST_DIR"] = outer_directory
        self._open_files.remove(file)

    def _run_body(self, body: Sequence[_Statement], context: _EvaluationContext) -> bool:
        """Run `body` and return whether it is certain to reach a `return()`. Later commands are traced as skipped."""
        has_returned = False
        for statement in body:
            command = statement[0].command
            is_return = False
            if command.name == "if":
                is_return = self._run_branches(statement, context)
            elif command.name in _BLOCK_COMMANDS:
                self._run_block(statement[0], context)
            else:
                self._run_command(command, context)
                is_return = command.name == "return" and not context.is_skipped
            if is_return:
                has_returned = True
                context = replace(context, is_skipped=True)
        return has_returned

    def _run_branches(self, clauses: _Statement, context: _EvaluationContext) -> bool:
        """Run an `if` statement and return whether it is certain to reach a `return()`."""
        possible_scopes: list[VariableScope] = []
        # The condition of a branch includes those of the earlier branches.
        condition: tuple[str, ...] = ()
        is_decided = context.is_skipped
        has_returned = False
        for command, body in clauses:
            condition += (command.name,)
            if command.name != "else":
                condition += command.arguments
            is_taken: bool | None = False
            if not is_decided:
                is_taken = command.name == "else" or context.scope.evaluate_condition(command.arguments)
            if is_taken is False:
                if not context.is_invocation:
                    self._run_body(body, replace(context, is_skipped=True))
            elif is_taken and not possible_scopes:
                has_returned = self._run_body(body, context)
            else:
                branch_context = context.enter_unknown_branch(condition)
                possible_scopes.append(branch_context.scope)
                self._run_body(body, branch_context)
            if is_taken:
                is_decided = True
        if possible_scopes:
            if not is_decided:
                # It is also possible that no branch ran.
                possible_scopes.append(context.scope.copy())
            context.scope.merge_branches(possible_scopes)
        return has_returned

    def _run_block(self, clause: _Clause, context: _EvaluationContext) -> None:
        """Trace the definition of a function, macro or loop. Then register the function or macro, or run the loop."""
        name, arguments = clause.command
        is_loop = name in ("foreach", "while")
        if not context.is_invocation:
            condition = (name,) if is_loop else (name, *arguments)
            conditions = (*context.unknown_conditions, condition)
            self._run_body(clause.body, replace(context, is_definition=True, unknown_conditions=conditions))
        if not context.has_effect or not arguments:
            return
        if is_loop:
            self._run_loop(clause, replace(context, is_invocation=True))
        else:
            self._functions[arguments[0].lower()] = clause

    def _run_loop(self, loop: _Clause, context: _EvaluationContext) -> None:
        variable = loop.command.arguments[0]
        for item in _get_loop_items(loop.command, context.scope):
            if is_resolved(item):
                context.scope.variables[variable] = item
                self._run_body(loop.body, context)
            else:
                iteration_context = context.enter_unknown_branch((loop.command.name,))
                iteration_context.scope.variables[variable] = None
                self._run_body(loop.body, iteration_context)
                context.scope.merge_branches([iteration_context.scope, context.scope.copy()])

    def _run_command(self, command: Command, context: _EvaluationContext) -> None:
        arguments = _expand_arguments(command.arguments, context.scope)
        self._record_command(command, arguments, context)
        if command.name in self._functions:
            if context.has_effect and context.call_depth < _MAX_CALL_DEPTH:
                self._call_function(self._functions[command.name], command, context)
        elif not arguments:
            return
        elif command.name == "include":
            path = get_checkout_path(arguments[0], context.directory)
            if path:
                self._run_file(path, context)
        elif command.name == "find_package":
            module = f"{torch_layout.CMAKE_MODULES}/Find{arguments[0]}.cmake"
            if context.has_effect and module not in self._included_modules:
                self._included_modules.add(module)
                self._run_file(module, context)
        elif command.name == "add_subdirectory":
            path = get_checkout_path(arguments[0], context.directory)
            if path and f"{path}/CMakeLists.txt" in self._tracked_files:
                child_scope = context.scope.create_child()
                self.run_directory(f"{path}/CMakeLists.txt", replace(context, directory=path, scope=child_scope))
                context.scope.import_from_child(child_scope)
        elif context.has_effect:
            context.scope.apply_command(command, arguments, context.directory, self._read_file)

    def _record_command(self, command: Command, arguments: tuple[str, ...], context: _EvaluationContext) -> None:
        has_run: bool | None = not context.is_skipped
        if has_run and context.unknown_conditions:
            has_run = None
        self.trace.append(
            TracedCommand(
                file=context.file,
                directory=context.directory,
                command=command,
                expanded_arguments=arguments,
                has_run=has_run,
                unknown_conditions=context.unknown_conditions,
                is_definition=context.is_definition,
                is_invocation=context.is_invocation,
            )
        )

    def _call_function(self, function: _Clause, call: Command, context: _EvaluationContext) -> None:
        """Run the body of the function or macro `function` with the arguments of `call`."""
        parameters = function.command.arguments[1:]
        values: list[str] = []
        for argument in call.arguments:
            text = expand_variables(argument, context.scope.get_value)
            if isinstance(argument, QuotedArgument):
                values.append(text)
            else:
                values += split_list(text)
        bindings = dict.fromkeys(parameters, "") | dict(zip(parameters, values))
        bindings |= {"ARGN": ";".join(values[len(parameters) :]), "ARGV": ";".join(values)}
        context = replace(context, is_invocation=True, call_depth=context.call_depth + 1)
        if function.command.name == "macro":
            self._run_body(_substitute_parameters(function.body, bindings), context)
            return
        child_scope = context.scope.create_child()
        child_scope.variables.update(bindings)
        self._run_body(function.body, replace(context, scope=child_scope))
        context.scope.import_from_child(child_scope)


def _parse_statements(file_commands: Iterator[Command]) -> list[_Statement]:
    """Nest `file_commands` by their blocks. An unmatched `end*` command is ignored."""
    top_level: list[_Statement] = []
    open_blocks: list[_Statement] = []
    for command in file_commands:
        if command.name in ("elseif", "else") and open_blocks:
            open_blocks[-1].append(_Clause(command, []))
        elif command.name.startswith("end") and command.name.removeprefix("end") in _BLOCK_COMMANDS:
            if open_blocks:
                open_blocks.pop()
        else:
            statement = [_Clause(command, [])]
            if open_blocks:
                open_blocks[-1][-1].body.append(statement)
            else:
                top_level.append(statement)
            if command.name in _BLOCK_COMMANDS:
                open_blocks.append(statement)
    return top_level


def _expand_arguments(arguments: Sequence[str], scope: VariableScope) -> tuple[str, ...]:
    return tuple(value for argument in arguments for value in split_list(expand_variables(argument, scope.get_value)))


def _get_loop_items(command: Command, scope: VariableScope) -> Sequence[str]:
    """Return the values of the loop variable. An unresolved item represents any number of unknown values."""
    values = _expand_arguments(command.arguments[1:], scope)
    if command.name == "while" or values[:1] == ("RANGE",) or "ZIP_LISTS" in values:
        return ["${unknown}"]
    if values[:2] == ("IN", "LISTS"):
        return _expand_arguments([f"${{{name}}}" for name in values[2:]], scope)
    if values[:2] == ("IN", "ITEMS"):
        return values[2:]
    return values


def _substitute_parameters(body: Sequence[_Statement], bindings: Mapping[str, str]) -> list[_Statement]:
    """Return the `body` of a macro with its parameters replaced textually by their `bindings`."""

    def substitute_clause(clause: _Clause) -> _Clause:
        # A QuotedArgument retains its type.
        arguments = tuple(type(text)(expand_variables(text, bindings.get)) for text in clause.command.arguments)
        return _Clause(Command(clause.command.name, arguments), _substitute_parameters(clause.body, bindings))

    return [list(map(substitute_clause, statement)) for statement in body]
