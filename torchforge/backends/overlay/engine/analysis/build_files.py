"""Determines how an edit of the CMake files or of `build_variables.bzl` changes the wheel's build configuration.

An overlay supports changes to source lists, macro definitions, warning flags and messages, and any change to commands
that the wheel's build did not run. To detect other changes, the supported arguments are removed from the commands of
both versions, and the remainders are compared.
"""

from __future__ import annotations

import fnmatch
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.cmake_model.evaluator import TracedCommand, trace_commands
from torchforge.backends.overlay.engine.cmake_model.model import Definitions, read_definitions
from torchforge.backends.overlay.engine.cmake_model.values import BUILD_ROOT, RECURSIVE_WILDCARD, get_checkout_path
from torchforge.backends.overlay.engine.tree import SourceTree

_CODE_FILE = re.compile(r"[^\s=]*\.(?:cpp|cc|cu|c|h|hpp|cuh|mm|hip|py|pyi)")
_WARNING_FLAGS = re.compile(r"(\s*(-Xcompiler[ =])?-W(?![lap],)\S+)+\s*")
_DEFINITION_FLAGS = re.compile(r"(\s*-D\w+(=[^\s$]*)?)+\s*")
_BZL_LIST_ITEM = re.compile(r'^[^#\n]*?"([^"\n]+)"', re.M)

_IGNORED_COMMANDS = ("message", "install", "mark_as_advanced", "return", "foreach", "endforeach", "cmake_policy")
_SOURCE_LIST_COMMANDS = ("set", "list", "file", "target_sources", "add_library")
_DEFINITION_COMMANDS = ("add_compile_definitions", "target_compile_definitions")
_COMPILE_FLAG_COMMANDS = (
    "add_compile_options",
    "add_definitions",
    "set_property",
    "set_source_files_properties",
    "target_compile_options",
)
_FORWARDING_COMMANDS = (
    "add_compile_options",
    "add_definitions",
    "append_cxx_flag_if_supported",
    "file",
    "list",
    "set",
    "set_source_files_properties",
    "string",
    "target_compile_options",
    "target_compile_options_if_supported",
    "target_sources",
)
"""The commands that only pass their arguments on to a variable, a target or a source."""
_OUTPUT_VARIABLE_INDEXES = {"set": 0, "list": 1, "file": 1}
"""By command, the index of the argument that names the variable it assigns."""


@dataclass(frozen=True)
class BuildEdit:
    added_sources: set[str]
    """The files of the checkout that only the edited build files list as sources."""
    removed_sources: set[str]
    """The files of the checkout that only the base commit's build files list as sources."""
    macros: Definitions
    """The changed macros. The value of one that is no longer defined is ""."""
    unsupported_commands: dict[str, str]
    """By edited file, the first changed command that has any other effect."""


class _Remainder(NamedTuple):
    """A command without the arguments that an overlay can change."""

    file: str
    text: str
    unknown_conditions: tuple[tuple[str, ...], ...]


def read_build_edit(tree: SourceTree, edited_paths: Collection[str], options: Mapping[str, str]) -> BuildEdit:
    """Compare the build files at the base commit with those in the working tree, under the wheel's `options`."""
    files = tree.base_files | tree.differences.keys()
    old_commands = _trace_reachable_commands(tree.read_base_text, edited_paths, options, files)
    new_commands = _trace_reachable_commands(tree.read_current_text, edited_paths, options, files)

    old_patterns = _collect_source_patterns(tree.read_base_text, edited_paths, old_commands)
    new_patterns = _collect_source_patterns(tree.read_current_text, edited_paths, new_commands)
    old_sources = _match_patterns(files, old_patterns - new_patterns)
    new_sources = _match_patterns(files, new_patterns - old_patterns)
    removed_sources = old_sources - new_sources
    if removed_sources:
        # An unchanged pattern may still list a source. One that is only a suffix, such as `*.cpp`, says nothing.
        specific_patterns = {pattern for pattern in new_patterns if not pattern.startswith("*.")}
        removed_sources -= _match_patterns(removed_sources, specific_patterns)

    return BuildEdit(
        added_sources=new_sources - old_sources,
        removed_sources=removed_sources,
        macros=_diff_definitions(read_definitions(old_commands), read_definitions(new_commands)),
        unsupported_commands=_find_unsupported_commands(old_commands, new_commands, edited_paths),
    )


def _trace_reachable_commands(
    read_file: Callable[[str], str], edited_paths: Collection[str], options: Mapping[str, str], files: Collection[str]
) -> list[TracedCommand]:
    """Return the commands that the wheel's build may have run, in the version that `read_file` reads."""
    commands = trace_commands(read_file, options, files)
    cmake_paths = {path for path in edited_paths if not path.endswith(".bzl")}
    # The trace does not enter a module that only `find_package` loads, but that module may have run.
    for path in sorted(cmake_paths - {traced.file for traced in commands}):
        commands += trace_commands(read_file, options, files, path)
    return [traced for traced in commands if traced.has_run is not False]


def _collect_source_patterns(
    read_file: Callable[[str], str], edited_paths: Collection[str], commands: list[TracedCommand]
) -> set[str]:
    """Return the source paths and patterns that `commands` and the edited `.bzl` files list."""
    patterns: set[str] = set()
    for traced in commands:
        if traced.command.name in _SOURCE_LIST_COMMANDS and traced.expanded_arguments[:1] != ("REMOVE_ITEM",):
            patterns.update(_convert_to_pattern(traced, argument) for argument in traced.expanded_arguments)
    for path in edited_paths:
        if path.endswith(".bzl"):
            patterns.update(_BZL_LIST_ITEM.findall(read_file(path)))
    return {pattern for pattern in patterns if pattern.endswith(torch_layout.SOURCE_SUFFIXES)}


def _convert_to_pattern(traced: TracedCommand, argument: str) -> str:
    """Return the pattern for `_match_patterns` that selects the files which `argument` of `traced` can denote."""
    if "}" in argument:
        # The text up to the last unexpanded variable is unknown.
        pattern = posixpath.normpath(f"*{argument.rpartition('}')[2]}")
    else:
        pattern = get_checkout_path(argument, traced.directory) or BUILD_ROOT
    if RECURSIVE_WILDCARD in pattern or "GLOB_RECURSE" in traced.expanded_arguments:
        return pattern.replace(RECURSIVE_WILDCARD, "")
    return pattern.replace("/*.", "/?.")


def _match_patterns(files: Collection[str], patterns: Collection[str]) -> set[str]:
    """Return the `files` that match any of `patterns`, where `*` matches any text and `?` any text without a slash."""
    matches: set[str] = set()
    for pattern in patterns:
        if "*" in pattern or "?" in pattern:
            # NUL is a placeholder that `fnmatch.translate` leaves unchanged.
            expression = fnmatch.translate(pattern.replace("?", "\0")).replace("\0", "[^/]*")
            matches.update(filter(re.compile(expression).match, files))
        elif pattern in files:
            matches.add(pattern)
    return matches


def _diff_definitions(old_definitions: Definitions, new_definitions: Definitions) -> Definitions:
    differences: Definitions = {}
    for owner in old_definitions.keys() | new_definitions.keys():
        old_macros = old_definitions.get(owner, {})
        new_macros = new_definitions.get(owner, {})
        for name in old_macros.keys() | new_macros.keys():
            if old_macros.get(name) != new_macros.get(name):
                differences.setdefault(owner, {})[name] = new_macros.get(name, "")
    return differences


def _find_unsupported_commands(
    old_commands: list[TracedCommand], new_commands: list[TracedCommand], edited_paths: Collection[str]
) -> dict[str, str]:
    """Return the value of `BuildEdit.unsupported_commands`."""
    base_identifiers: set[str] = set()
    for traced in old_commands:
        base_identifiers.update(re.findall(r"\w+", " ".join(traced.command.arguments)))
    list_variables = map(_get_file_list_variable, [*old_commands, *new_commands])
    list_references = {f"${{{variable}}}" for variable in list_variables if variable}

    old_remainders = _count_remainders(old_commands, list_references, base_identifiers)
    new_remainders = _count_remainders(new_commands, list_references, base_identifiers)
    unsupported_commands: dict[str, str] = {}
    for remainder in (new_remainders - old_remainders) + (old_remainders - new_remainders):
        path = remainder.file
        if path not in edited_paths:
            # An edit elsewhere has changed whether this command runs.
            path = min(edited_paths)
        unsupported_commands.setdefault(path, remainder.text)
    return unsupported_commands


def _get_file_list_variable(traced: TracedCommand) -> str:
    """Return the variable to which `traced` assigns file names, or "" if it is another kind of command."""
    name, arguments = traced.command
    index = _OUTPUT_VARIABLE_INDEXES.get(name)
    if index is not None and any(_CODE_FILE.fullmatch(argument) for argument in arguments[index + 1 :]):
        return arguments[index]
    return ""


def _count_remainders(
    commands: list[TracedCommand], list_references: Collection[str], base_identifiers: Collection[str]
) -> Counter[_Remainder]:
    """Count the non-empty remainders of `commands`. The body of a function or loop counts once, as it is written."""
    counts: Counter[_Remainder] = Counter()
    for traced in commands:
        if traced.is_invocation or _is_supported_command(traced, base_identifiers):
            continue
        remainder = _remove_supported_arguments(traced, list_references)
        if remainder:
            counts[remainder] += 1
    return counts


def _is_supported_command(traced: TracedCommand, base_identifiers: Collection[str]) -> bool:
    """Return whether an overlay supports adding or removing all of `traced`."""
    name, arguments = traced.command
    if name in _IGNORED_COMMANDS:
        return True
    if name in ("option", "cmake_dependent_option"):
        # A new option has an effect only through the commands that use it, which are compared themselves.
        return "".join(arguments[:1]) not in base_identifiers
    is_definition_list = name == "list" and len(arguments) > 1 and arguments[1].endswith("COMPILE_DEFINITIONS")
    if name in _DEFINITION_COMMANDS or is_definition_list:
        has_unknown_value = any("${" in argument for argument in traced.expanded_arguments[1:])
        return not (traced.is_definition or has_unknown_value)
    return False


def _remove_supported_arguments(traced: TracedCommand, list_references: Collection[str]) -> _Remainder | None:
    """Return the remainder of `traced`, or None if its only effect is to forward supported arguments."""
    name, arguments = traced.command
    remaining = [argument for argument in arguments if not _is_supported_argument(traced, argument, list_references)]
    # `set` needs one argument to name the destination, and the others up to two, as in `list(APPEND name ...)`.
    destination_length = 1 if name == "set" else 2
    if name in _FORWARDING_COMMANDS and len(remaining) < len(arguments) and len(remaining) <= destination_length:
        return None
    if "option" in name:
        # The second argument of `option` is its help text.
        del remaining[1:2]
    return _Remainder(traced.file, f"{name}({' '.join(remaining)})", traced.unknown_conditions)


def _is_supported_argument(traced: TracedCommand, argument: str, list_references: Collection[str]) -> bool:
    name, arguments = traced.command
    if _CODE_FILE.fullmatch(argument) and arguments[0] != "REMOVE_ITEM" and name != "configure_file":
        return True
    if argument in list_references or _WARNING_FLAGS.fullmatch(argument):
        return True
    return bool(_DEFINITION_FLAGS.fullmatch(argument)) and _has_readable_definitions(traced)


def _has_readable_definitions(traced: TracedCommand) -> bool:
    """Return whether `read_definitions` reads the `-D` flags of `traced`."""
    name = traced.command.name
    sets_global_flags = name in ("set", "string") and "CMAKE_CXX_FLAGS" in traced.expanded_arguments[:2]
    return not traced.is_definition and (sets_global_flags or name in _COMPILE_FLAG_COMMANDS)
