"""Queries on `compile_commands.json` and the build graph, for `forge bench` and `forge inspect`."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from torchforge.backends.jobs import allocate_jobs
from torchforge.backends.ninja_runner import run_ninja
from torchforge.reporter import Reporter
from torchforge.resolve.configuration import Configuration
from torchforge.settings.layer import parse_boolean
from torchforge.tools import compile_commands
from torchforge.tools.compile_commands import CompileCommand

_HEADER_SUFFIXES = (".h", ".hpp", ".cuh", ".inl")
_OBJECT_DIRECTORY = re.compile(r"CMakeFiles/(?P<target>[^/]+)\.dir/")


def find_sources_to_optimize(configuration: Configuration, changed_paths: Collection[str]) -> list[str]:
    """Return the sources that are in `changed_paths` or include one of them. An optimised preset needs none.

    All paths are relative to the checkout. The includers of a header are available only after they were compiled.
    """
    if configuration.build_type != "Debug" and not parse_boolean(configuration.variables.get("FORGE_DEV", "")):
        return []
    root = configuration.root
    build_dir = configuration.build_dir
    sources = set(compile_commands.find_objects_by_source(build_dir, {root / path for path in changed_paths}))
    dependent_objects: set[str] = set()
    for path in changed_paths:
        if path.endswith(_HEADER_SUFFIXES):
            dependent_objects.update(configuration.ninja.find_objects_including(root / path))
    if dependent_objects:
        for entry in compile_commands.iter_entries(build_dir):
            if entry["output"].removeprefix(f"{entry['directory']}/") in dependent_objects:
                sources.add(compile_commands.resolve_wrapped_source(Path(entry["file"])))
    return sorted(
        str(source.relative_to(root))
        for source in sources
        if source.is_relative_to(root) and not source.is_relative_to(build_dir)
    )


def generate_compile_inputs(
    configuration: Configuration, commands: Iterable[CompileCommand], reporter: Reporter
) -> None:
    """Build the generated files that `commands` may include."""
    # For each target, CMake defines a phony target with everything that must exist before its objects compile.
    order_only_targets = set()
    for command in commands:
        match = _OBJECT_DIRECTORY.search(command.output)
        if match:
            order_only_targets.add(f"cmake_object_order_depends_target_{match['target']}")
    if order_only_targets:
        configuration, job_count = allocate_jobs(configuration, None, reporter)
        run_ninja(configuration, configuration.build_dir, sorted(order_only_targets), job_count, reporter)
