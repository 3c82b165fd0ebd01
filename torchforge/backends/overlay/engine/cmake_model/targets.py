"""The targets that CMake commands define, with their sources and the settings that each compiles with."""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.cmake_model.evaluator import TracedCommand
from torchforge.backends.overlay.engine.cmake_model.values import (
    evaluate_expressions,
    get_checkout_path,
    split_sections,
)

# The names of CMake properties.
DEFINITIONS = "COMPILE_DEFINITIONS"
OPTIONS = "COMPILE_OPTIONS"
INCLUDES = "INCLUDE_DIRECTORIES"
LINKS = "LINK_LIBRARIES"
SOURCES = "SOURCES"
CXX_STANDARD = "CXX_STANDARD"
C_STANDARD = "C_STANDARD"

_INTERFACE = "INTERFACE_"
_TARGET_COMMANDS = {
    "target_compile_definitions": DEFINITIONS,
    "target_compile_options": OPTIONS,
    "target_include_directories": INCLUDES,
    "target_link_libraries": LINKS,
    "target_sources": SOURCES,
}
_DIRECTORY_COMMANDS = {
    "add_compile_definitions": DEFINITIONS,
    "add_definitions": OPTIONS,
    "add_compile_options": OPTIONS,
    "include_directories": INCLUDES,
}
_KEYWORDS = ("SYSTEM", "BEFORE", "AFTER", "SHARED", "STATIC", "MODULE", "OBJECT", "IMPORTED", "GLOBAL", "WITH_SOABI")
_PROPERTY_NAME = re.compile(rf"({_INTERFACE}|COMPILE_|C_|CXX_|CUDA_|LINK_|IMPORTED_)[A-Z_]+|{INCLUDES}")
_MACRO = re.compile(r"(?:-D)?([A-Za-z_]\w*)(=.*)?", re.S)

Properties = dict[str, list[str]]
"""The values of each property, by its CMake name. Paths are relative to the checkout."""


@dataclass
class Target:
    directory: str | None = None
    """None for a target that only a submodule or a package defines."""
    properties: Properties = field(default_factory=dict)


class TargetGraph:
    def __init__(self, trace: Iterable[TracedCommand]) -> None:
        self.targets: defaultdict[str, Target] = defaultdict(Target)
        self.source_properties: defaultdict[str, Properties] = defaultdict(dict)
        """By path or glob pattern."""
        self._directory_properties: defaultdict[str, Properties] = defaultdict(dict)
        for traced in trace:
            if traced.may_take_effect and traced.expanded_arguments:
                self._apply_command(traced)

    def get_values(self, name: str, property_name: str) -> list[str]:
        """Return the values of `property_name` from the directory, from target `name` and from the targets it links."""
        target = self.targets[name]
        values = list(self._directory_properties[target.directory or ""].get(property_name, ()))
        values += target.properties.get(property_name, ())
        # Breadth-first search: the loop extends the list.
        dependencies = list(target.properties.get(LINKS, ()))
        for dependency in dependencies:
            properties = self.targets[dependency].properties
            values += properties.get(_INTERFACE + property_name, ())
            dependencies += [link for link in properties.get(_INTERFACE + LINKS, ()) if link not in dependencies]
        return values

    def get_macros(self, name: str) -> dict[str, str]:
        return parse_macros(self.get_values(name, DEFINITIONS), self.get_values(name, OPTIONS))

    def get_components(self, library: str, shared_libraries: Sequence[str]) -> list[str]:
        """Return `library` and the first-party object and static libraries that are linked into it."""
        # Breadth-first search: the loop extends the list.
        components = [library]
        for name in components:
            properties = self.targets[name].properties
            for link in (*properties.get(LINKS, ()), *properties.get(_INTERFACE + LINKS, ())):
                if self._is_first_party(link) and link not in components and link not in shared_libraries:
                    components.append(link)
        return [name for name in components if name == library or self.targets[name].properties.get(SOURCES)]

    def _is_first_party(self, name: str) -> bool:
        directory = self.targets[name].directory
        return directory is not None and not f"{directory}/".startswith(torch_layout.THIRD_PARTY_PREFIXES)

    def _apply_command(self, traced: TracedCommand) -> None:
        command_name = traced.command.name
        subject, *arguments = traced.expanded_arguments
        directory = traced.directory
        directory_properties = self._directory_properties[directory]
        if command_name in ("add_library", "python_add_library"):
            self.targets[subject].directory = directory
            if arguments[:1] == ["ALIAS"]:
                _add_values(self.targets[subject].properties, _INTERFACE + LINKS, arguments[1:], directory)
            elif "IMPORTED" not in arguments:
                self._add_to_target(subject, SOURCES, ["PRIVATE", *arguments], directory)
        elif command_name in _TARGET_COMMANDS:
            self._add_to_target(subject, _TARGET_COMMANDS[command_name], arguments, directory)
        elif command_name in _DIRECTORY_COMMANDS:
            _add_values(directory_properties, _DIRECTORY_COMMANDS[command_name], traced.expanded_arguments, directory)
        elif command_name == "add_subdirectory":
            subdirectory = get_checkout_path(subject, directory)
            if subdirectory:
                self._directory_properties[subdirectory] = copy.deepcopy(directory_properties)
        elif command_name == "set" and subject in (f"CMAKE_{CXX_STANDARD}", f"CMAKE_{C_STANDARD}"):
            _add_values(directory_properties, subject.removeprefix("CMAKE_"), arguments[:1], directory)
        elif command_name == "set_target_properties" or (command_name, subject) == ("set_property", "TARGET"):
            names, properties = _parse_properties(traced)
            for name in names:
                for property_name, values in properties.items():
                    self._set_target_property(name, property_name, values, directory)
        elif command_name == "set_source_files_properties" or (command_name, subject) == ("set_property", "SOURCE"):
            names, properties = _parse_properties(traced)
            for path in _get_checkout_paths(names, directory):
                for property_name, values in properties.items():
                    _add_values(self.source_properties[path], property_name, values, directory)

    def _add_to_target(self, name: str, property_name: str, values: Sequence[str], directory: str) -> None:
        """Apply the arguments `values` of a `target_*` command, which can contain visibility keywords."""
        sections = split_sections(values, ("PUBLIC", "PRIVATE", "INTERFACE"), initial_keyword="PUBLIC")
        properties = self.targets[name].properties
        _add_values(properties, property_name, sections["PRIVATE"] + sections["PUBLIC"], directory)
        _add_values(properties, _INTERFACE + property_name, sections["INTERFACE"] + sections["PUBLIC"], directory)
        if property_name == SOURCES:
            object_libraries = [value for value in values if value.startswith("$<TARGET_OBJECTS:")]
            _add_values(properties, LINKS, object_libraries, directory)

    def _set_target_property(self, name: str, property_name: str, values: Sequence[str], directory: str) -> None:
        properties = self.targets[name].properties
        # A usage requirement that is copied from another target is recorded as a link to that target.
        references = [value for value in values if value.startswith("$<TARGET_PROPERTY:")]
        _add_values(properties, _INTERFACE + LINKS, references, directory)
        _add_values(properties, property_name, [value for value in values if value not in references], directory)


def parse_macros(definitions: Iterable[str], options: Iterable[str]) -> dict[str, str]:
    """Return the text after `-D` of each macro in `definitions` and in the compiler flags `options`, by name."""
    flags = [flag for option in options for flag in re.findall(r'(?<!\S)-D(?:\\".*?\\"|\S)+', option)]
    macros: dict[str, str] = {}
    for macro in filter(None, map(_MACRO.fullmatch, (*definitions, *flags))):
        # Of two branches of an unknown condition, the first is the one where a search succeeded.
        macros.setdefault(macro[1], macro[1] + (macro[2] or "").replace('\\"', '"'))
    return macros


def _add_values(properties: Properties, name: str, values: Iterable[str], directory: str) -> None:
    """Append `values` to the property `name`. Relative paths are resolved against `directory`."""
    evaluated_values = [value for value in evaluate_expressions(values) if value not in _KEYWORDS]
    if name.endswith((SOURCES, INCLUDES)):
        evaluated_values = _get_checkout_paths(evaluated_values, directory)
    properties.setdefault(name.replace("COMPILE_FLAGS", OPTIONS), []).extend(evaluated_values)


def _get_checkout_paths(values: Iterable[str], directory: str) -> list[str]:
    paths = (get_checkout_path(value, directory) for value in values)
    return [path for path in paths if path is not None]


def _parse_properties(traced: TracedCommand) -> tuple[list[str], Properties]:
    """Return the targets or sources that a `set_*propert*` command names, and the properties that it sets."""
    arguments = traced.expanded_arguments
    keyword = "PROPERTY" if traced.command.name == "set_property" else "PROPERTIES"
    if keyword not in arguments:
        return [], {}
    keyword_index = arguments.index(keyword)
    properties: Properties = {}
    current_values: list[str] = []
    for argument in arguments[keyword_index + 1 :]:
        # A value can be a list, so the next property is recognized by its name.
        if not properties or (keyword == "PROPERTIES" and current_values and _PROPERTY_NAME.fullmatch(argument)):
            current_values = properties.setdefault(argument, [])
        else:
            current_values.append(argument)
    return [name for name in arguments[:keyword_index] if name not in ("TARGET", "SOURCE", "APPEND")], properties
