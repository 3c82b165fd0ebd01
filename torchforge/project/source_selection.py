"""Resolves operator names and file paths to the sources that the active build compiles."""

import os
from collections.abc import Sequence
from pathlib import Path

from torchforge.checkout.operators import OperatorIndex
from torchforge.common.errors import ForgeError
from torchforge.reporter import Reporter
from torchforge.resolve.configuration import Configuration
from torchforge.tools.compile_commands import find_objects_by_source


def find_operator_sources(configuration: Configuration, operators: Sequence[str], reporter: Reporter) -> list[str]:
    """Log and return the absolute paths of the compiled sources of `operators`."""
    if not operators:
        return []
    operator_index = OperatorIndex(configuration.root)
    all_sources: list[str] = []
    for operator in operators:
        sources = sorted(find_objects_by_source(configuration.build_dir, operator_index.find_sources(operator)))
        if not sources:
            raise ForgeError(
                "unknown-operator",
                f"No source of '{operator}' was found in the {configuration.preset} build.",
                fix="It may be generated or defined by a macro. Pass the path of its source file instead.",
            )
        relative_paths = [str(source.relative_to(configuration.root)) for source in sources]
        reporter.log_info(f"{operator}: {', '.join(relative_paths)}")
        all_sources += map(str, sources)
    return all_sources


def resolve_compiled_sources(configuration: Configuration, base_directory: Path, paths: Sequence[str]) -> list[str]:
    """Convert `paths`, which are relative to `base_directory`, to paths relative to the checkout.

    Raise ForgeError for a path that is not a source of the checkout that the build compiles.
    """
    if not paths:
        return []
    sources = [Path(os.path.realpath(base_directory / path)) for path in paths]
    objects_by_source = find_objects_by_source(configuration.build_dir, sources)
    for path, source in zip(paths, sources, strict=True):
        if source not in objects_by_source or not source.is_relative_to(configuration.root):
            raise ForgeError(
                "file-not-in-build",
                f"{path} is not a source file that the {configuration.preset} build compiles.",
                fix="Pass a .cpp or .cu file. For a header, pass the sources that include it.",
            )
    return [str(source.relative_to(configuration.root)) for source in sources]
