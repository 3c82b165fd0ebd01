"""The command line and the declared inputs of each code generator, from the tree's `add_custom_command` calls."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypedDict

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.cmake_model.evaluator import TracedCommand
from torchforge.backends.overlay.engine.cmake_model.values import (
    PYTHON_EXECUTABLE,
    evaluate_expressions,
    get_checkout_path,
    is_resolved,
    split_sections,
)

_KEYWORDS = (
    *("OUTPUT", "COMMAND", "DEPENDS", "BYPRODUCTS", "WORKING_DIRECTORY", "COMMENT", "MAIN_DEPENDENCY", "DEPFILE"),
    *("VERBATIM", "USES_TERMINAL", "COMMAND_EXPAND_LISTS", "JOB_POOL"),
)
_INTERPRETERS = (PYTHON_EXECUTABLE, "Python::Interpreter")


class GeneratorRule(TypedDict):
    commands: list[list[str]]
    """The arguments after the Python executable, for each rule that runs the generator."""
    dependencies: list[str]
    """Paths and glob patterns, relative to the checkout."""


def read_generator_rules(trace: Iterable[TracedCommand]) -> dict[str, GeneratorRule]:
    """Return the rule of each generator by name. A generator is omitted if its command has an unknown argument."""
    names_by_script = {generator.script: name for name, generator in torch_layout.GENERATORS.items()}
    rules: dict[str, GeneratorRule] = {}
    for traced in trace:
        if traced.command.name != "add_custom_command" or not traced.may_take_effect:
            continue
        sections = split_sections(traced.expanded_arguments, _KEYWORDS)
        python_arguments = _get_python_arguments(sections["COMMAND"])
        script = get_script_path(python_arguments)
        if script in names_by_script and all(map(is_resolved, python_arguments)):
            rule = rules.setdefault(names_by_script[script], {"commands": [], "dependencies": [script]})
            rule["commands"].append(evaluate_expressions(python_arguments))
            paths = (get_checkout_path(value, traced.directory) for value in sections["DEPENDS"])
            rule["dependencies"] = list(dict.fromkeys([*rule["dependencies"], *filter(None, paths)]))
    return rules


def get_script_path(arguments: Sequence[str]) -> str:
    """Return the file that Python runs for `arguments` in the checkout's root."""
    if not arguments:
        return ""
    if arguments[0].startswith("-m"):
        module = arguments[0][2:] or "".join(arguments[1:2])
        return f"{module.replace('.', '/')}.py"
    return get_checkout_path(arguments[0], "") or ""


def get_overlay_arguments(name: str, command: Sequence[str]) -> list[str]:
    """Adapt `command` of generator `name` so that one run writes all of its output below BUILD_ROOT."""
    generator = torch_layout.GENERATORS[name]
    arguments = []
    # The values of a removed option are removed too.
    is_removed = False
    for argument in command:
        if argument.startswith("-"):
            is_removed = argument.partition("=")[0] in generator.removed_options
        if not is_removed:
            arguments.append(argument)
    return [*arguments, *generator.added_arguments]


def _get_python_arguments(command: list[str]) -> list[str]:
    """Return the arguments after the Python executable in `command`, or none if it does not run Python."""
    for index, argument in enumerate(command):
        if argument in _INTERPRETERS:
            return command[index + 1 :]
    return []
