"""The summary of a CMake evaluation that the overlay compiles from. It holds only types that `marshal` can store."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypedDict

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.cmake_model import targets
from torchforge.backends.overlay.engine.cmake_model.custom_commands import GeneratorRule, read_generator_rules
from torchforge.backends.overlay.engine.cmake_model.evaluator import TracedCommand
from torchforge.backends.overlay.engine.cmake_model.scope import parse_header_search
from torchforge.backends.overlay.engine.cmake_model.targets import TargetGraph, parse_macros
from torchforge.backends.overlay.engine.cmake_model.values import get_checkout_path, is_resolved

ALL_TARGETS = ""
Definitions = dict[str, dict[str, str]]
"""By target name, or by `/` and a source's path or glob pattern: each macro's name, and its text after `-D`."""


class CompiledTarget(TypedDict):
    library: str
    """The target of the shared library that its objects are linked into."""
    sources: list[str]
    """Paths and glob patterns. They can include sources that the wheel was built without."""
    cxx_options: list[str]
    c_options: list[str]


class CMakeModel(TypedDict):
    targets: dict[str, CompiledTarget]
    definitions: Definitions
    include_directories: list[str]
    """The include directories of all targets, relative to the checkout."""
    subprojects: list[str]
    """The third-party directories that CMake builds. A submodule's own CMake files are not evaluated."""
    header_locations: dict[str, str]
    """By header name, the directory where a `find_path` searches for it."""
    cuda_options: list[str]
    extra_architectures: dict[str, list[str]]
    """By file name, the GPU architectures such as `90a` that CMake adds for that source alone."""
    generators: dict[str, GeneratorRule]


def create_model(trace: Iterable[TracedCommand], is_library: Callable[[str], bool]) -> CMakeModel:
    """Summarize `trace`. `is_library` returns whether the wheel has the shared library for a target name."""
    effective_trace = [traced for traced in trace if traced.may_take_effect and traced.expanded_arguments]
    graph = TargetGraph(effective_trace)
    libraries = [name for name in dict.fromkeys([torch_layout.CPU, *graph.targets]) if is_library(name)]
    compiled_targets: dict[str, CompiledTarget] = {}
    for library in libraries:
        for name in graph.get_components(library, libraries):
            compiled_targets.setdefault(name, _describe_target(graph, name, library))
    return {
        "targets": compiled_targets,
        "definitions": _get_definitions(graph, compiled_targets),
        "include_directories": _get_include_directories(graph, compiled_targets),
        "subprojects": _get_subprojects(effective_trace),
        "header_locations": _get_header_locations(effective_trace),
        "cuda_options": _get_cuda_options(effective_trace),
        "extra_architectures": _get_extra_architectures(effective_trace),
        "generators": read_generator_rules(effective_trace),
    }


def read_definitions(trace: Sequence[TracedCommand]) -> Definitions:
    """Return the macros of every target. Those in CMAKE_CXX_FLAGS are under ALL_TARGETS."""
    graph = TargetGraph(trace)
    names = [name for name, target in graph.targets.items() if target.directory is not None]
    flags = _get_assigned_values(trace, ["CMAKE_CXX_FLAGS"])
    return _get_definitions(graph, names) | {ALL_TARGETS: parse_macros((), flags)}


def _describe_target(graph: TargetGraph, name: str, library: str) -> CompiledTarget:
    def get_standard_flags(property_name: str, dialect: str) -> list[str]:
        versions = list(filter(str.isdigit, graph.get_values(name, property_name)))
        if not versions:
            return []
        return [f"-std={dialect}{versions[-1]}"]

    options = [option for value in graph.get_values(name, targets.OPTIONS) for option in value.split()]
    sources = graph.targets[name].properties.get(targets.SOURCES, [])
    return {
        "library": library,
        "sources": [path for path in dict.fromkeys(sources) if path.endswith((*torch_layout.SOURCE_SUFFIXES, "*"))],
        "cxx_options": [
            *get_standard_flags(targets.CXX_STANDARD, "c++"),
            *filter(torch_layout.TARGET_OPTION.fullmatch, options),
        ],
        "c_options": get_standard_flags(targets.C_STANDARD, "gnu"),
    }


def _get_definitions(graph: TargetGraph, target_names: Iterable[str]) -> Definitions:
    definitions = {name: graph.get_macros(name) for name in target_names}
    for pattern, properties in graph.source_properties.items():
        macros = parse_macros(properties.get(targets.DEFINITIONS, ()), properties.get(targets.OPTIONS, ()))
        if macros:
            definitions[f"/{pattern}"] = macros
    return definitions


def _get_include_directories(graph: TargetGraph, target_names: Iterable[str]) -> list[str]:
    directories: list[str] = []
    for name in target_names:
        directories += graph.get_values(name, targets.INCLUDES)
    for properties in graph.source_properties.values():
        directories += properties.get(targets.INCLUDES, ())
    return list(dict.fromkeys(directories))


def _get_assigned_values(trace: Iterable[TracedCommand], variables: Sequence[str]) -> list[str]:
    """Return every value that a command assigns or appends to one of `variables`."""
    values: list[str] = []
    for traced in trace:
        is_assignment = traced.may_take_effect and traced.command.name in ("set", "string", "list")
        # The variable is the first argument of `set`, and the second of `string` and `list`.
        if is_assignment and any(name in variables for name in traced.expanded_arguments[:2]):
            values += traced.expanded_arguments[1:]
    return values


def _get_cuda_options(trace: Iterable[TracedCommand]) -> list[str]:
    values = _get_assigned_values(trace, torch_layout.CUDA_FLAG_VARIABLES)
    options = (option for value in values for option in value.split() if is_resolved(option))
    return list(dict.fromkeys(filter(torch_layout.CUDA_OPTION.fullmatch, options)))


def _get_subprojects(trace: Iterable[TracedCommand]) -> list[str]:
    subprojects = []
    for traced in trace:
        if traced.command.name == "add_subdirectory":
            path = get_checkout_path(traced.expanded_arguments[0], traced.directory)
            if path and path.startswith(torch_layout.THIRD_PARTY_DIRECTORY):
                subprojects.append(path)
    return list(dict.fromkeys(subprojects))


def _get_header_locations(trace: Iterable[TracedCommand]) -> dict[str, str]:
    locations: dict[str, str] = {}
    for traced in trace:
        if traced.command.name == "find_path":
            search = parse_header_search(traced.expanded_arguments, traced.directory)
            if search.directories:
                locations |= dict.fromkeys(search.header_names, get_checkout_path(search.directories[0], "") or "")
    return locations


def _get_extra_architectures(trace: Iterable[TracedCommand]) -> dict[str, list[str]]:
    """Associate each `.cu` file with the architectures, such as `90a`, that occur in the same command."""
    architectures_by_file: dict[str, list[str]] = {}
    for traced in trace:
        text = " ".join(traced.expanded_arguments)
        architectures = re.findall(r"(?<![0-9.])([0-9]{2,3}a)\b", text)
        if architectures:
            for file_name in re.findall(r"(\w+\.cu)\b", text):
                architectures_by_file.setdefault(file_name, []).extend(architectures)
    return architectures_by_file
