"""The wheel's CMake options, and the macros that each of its targets and sources was compiled with.

The wheel's headers, flags and symbols determine the options. The macros follow from those and the tree's CMake files.
"""

from __future__ import annotations

import mmap
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.cmake_model.model import ALL_TARGETS, CMakeModel, Definitions
from torchforge.backends.overlay.engine.cmake_model.targets import parse_macros
from torchforge.backends.overlay.engine.cmake_model.values import BUILD_ROOT, is_resolved, matches_pattern
from torchforge.backends.overlay.engine.wheel import Wheel, WheelLibraries


def read_wheel_options(wheel: Wheel, libraries: WheelLibraries, flags: Iterable[str]) -> dict[str, str]:
    """Return the CMake options that `wheel` was built with. `flags` are its compiler flags."""
    macros = wheel.read_configured_macros() | dict.fromkeys(parse_macros((), flags), "1")
    for public_macros in wheel.read_public_definitions().values():
        macros |= dict.fromkeys(public_macros, "1")
    file_names = [posixpath.basename(path) for path in wheel.list_files() if ".so" in path]
    for target in torch_layout.EVIDENCE_LIBRARIES:
        if target in libraries:
            file_names += [*libraries[target].object_ranges, *libraries[target].file.linkage.needed]
    options = infer_options(macros, file_names, lambda symbol: bool(libraries[torch_layout.CPU].find_symbol(symbol)))
    return options | {"USE_CUDA": _format_switch(bool(wheel.cuda_version))}


def infer_options(
    macros: Mapping[str, str], file_names: Iterable[str], has_symbol: Callable[[str], bool]
) -> dict[str, str]:
    """Return the CMake options of a build. `file_names` names its sources, its libraries and their dependencies."""
    listing = "\n".join(file_names)
    switches = {}
    for option, pattern in torch_layout.OPTION_EVIDENCE.items():
        switches[option] = re.search(f"^({pattern})$", listing, re.M) is not None
    for option, symbol in torch_layout.OPTION_IF_SYMBOL.items():
        switches[option] = has_symbol(symbol)
    for option, macro in torch_layout.OPTION_IF_MACRO.items():
        switches[option] = macros.get(macro, "0") != "0"
    switches |= {macro: True for macro in macros if macro.startswith("USE_")}
    return torch_layout.COMMON_WHEEL_OPTIONS | {option: _format_switch(is_on) for option, is_on in switches.items()}


def complete_definitions(wheel: Wheel, libraries: WheelLibraries, model: CMakeModel) -> Definitions:
    """Add to the model's macros those that only the wheel determines, and drop those whose value remains unknown."""
    public_definitions = wheel.read_public_definitions()
    # An empty text removes the macro at the end.
    probed_macros = dict.fromkeys(torch_layout.DEFINITION_IF_SYMBOL, "")
    for macro, symbol in torch_layout.DEFINITION_IF_SYMBOL.items():
        if libraries[torch_layout.CPU].find_symbol(symbol):
            probed_macros[macro] = macro
    definitions: Definitions = {}
    for owner, declared_macros in model["definitions"].items():
        macros = {name: text for name, text in declared_macros.items() if name not in torch_layout.OMITTED_DEFINITIONS}
        if owner in model["targets"]:
            macros |= parse_macros([*torch_layout.EXTRA_DEFINITIONS, *public_definitions.get(owner, ())], ())
            macros |= probed_macros
        for name, text in macros.items():
            if not is_resolved(text) or BUILD_ROOT in text:
                macros[name] = _read_macro_from_library(wheel, name)
        definitions[owner] = {name: text for name, text in macros.items() if text}
    return definitions


def select_macros(definitions: Definitions, target: str, path: str) -> dict[str, str]:
    """Return the macros for the source `path` in `target`."""
    macros = definitions.get(ALL_TARGETS, {}) | definitions.get(target, {})
    for owner, source_macros in definitions.items():
        if owner.startswith("/") and matches_pattern(path, owner[1:]):
            macros |= source_macros
    return macros


def _read_macro_from_library(wheel: Wheel, macro: str) -> str:
    """Return `macro=VALUE` from a string in a library, or "" if there is none. A source that uses it then fails."""
    if macro not in torch_layout.DEFINITION_FROM_STRING:
        return ""
    target, pattern = torch_layout.DEFINITION_FROM_STRING[macro]
    path = wheel.find_library(target)
    if path is None:
        return ""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        match = re.search(pattern, content)
        if match is None:
            return ""
        return f"{macro}={match[1].decode()}"


def _format_switch(is_on: bool) -> str:
    return "ON" if is_on else "OFF"
