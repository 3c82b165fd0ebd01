"""Preprocess the source of one compiler command, to find the headers that a PCH could supply."""

from __future__ import annotations

import os

from torchforge.runtime.files import read_bytes_or_empty, remove_files
from torchforge.runtime.launcher.invocation import (
    capture_output,
    get_option_value,
    is_simple_compile,
    read_dependencies,
    remove_options,
)
from torchforge.runtime.launcher.pch.include_tree import SOURCE_SUFFIXES, IncludeTree
from torchforge.runtime.launcher.pch.store import PchStore

_UNSUPPORTED_ARGUMENT_PREFIXES = ("-include", "-imacros", "@")


class SourceScan:
    def __init__(self, command: list[str], store: PchStore, includes: IncludeTree, preprocessed_output: bytes) -> None:
        self.command = command
        """The compiler, its options and the source, without the outputs."""
        self.store = store
        self.includes = includes
        self.preprocessed_output = preprocessed_output


def scan_source(command: list[str]) -> SourceScan | None:
    """Preprocess the source of `command`. Return None if that fails, or if `command` cannot use a PCH.

    This writes the final depfile, which therefore lists the real headers and no PCH.
    """
    # Recent versions of ccache reorder the arguments, so the source can be at any index.
    input_arguments = remove_options(command, "-o", "-MF", "-MT")
    sources = [
        argument for argument in input_arguments if argument.endswith(SOURCE_SUFFIXES) and not argument.startswith("-")
    ]
    depfile = get_option_value(command, "-MF")
    if len(sources) != 1 or not depfile or "-MD" not in command or not is_simple_compile(command):
        return None
    if any(argument.startswith(_UNSUPPORTED_ARGUMENT_PREFIXES) for argument in command):
        return None
    source = sources[0]
    object_path = get_option_value(command, "-o")
    flags = [argument for argument in input_arguments if argument not in ("-c", "-MD", source)]

    depfile_target = get_option_value(command, "-MT") or object_path
    preprocessed_path = f"{object_path}.ii"
    dependency_options = ["-MD", "-MT", depfile_target, "-MF", depfile]
    store = PchStore(flags, is_clang=os.environ.get("FORGE_COMPILER") == "clang")
    scan_command = [*store.make_relocatable([*flags, source]), "-w", "-H", "-E", *dependency_options]
    try:
        include_trace = capture_output([*scan_command, "-o", preprocessed_path])
        preprocessed_output = read_bytes_or_empty(preprocessed_path)
    finally:
        remove_files(preprocessed_path)
    if include_trace is None:
        return None
    includes = IncludeTree(read_dependencies(depfile), os.fsdecode(include_trace), store.get_signature)
    if not includes.headers:
        return None
    return SourceScan([*flags, source], store, includes, preprocessed_output)
