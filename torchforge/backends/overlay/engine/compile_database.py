"""Writes `compile_commands.json`, and the variant of it that lintrunner's clang-tidy reads."""

from __future__ import annotations

import json
import re
from pathlib import Path

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.analysis.changes import NEW
from torchforge.backends.overlay.engine.build_context import NO_VARIANT
from torchforge.backends.overlay.engine.compile_plan import CompilePlan, CompileUnit
from torchforge.backends.overlay.engine.compiler_commands import CommandFactory
from torchforge.common.lint_files import LINT_DATABASE_NAME, LINT_HEADERS, write_lint_files
from torchforge.runtime.digest import compute_json_digest
from torchforge.runtime.files import read_text_or_empty, write_if_changed

_PREPROCESSOR_FLAG_PREFIXES = ("-std=", "-D", "-U", "-I", "-isystem", "-include")
_PREPROCESSOR_OPTIONS_WITH_VALUE = ("-D", "-U", "-I", "-isystem", "-include")
_VARIANT_MACRO = re.compile(r"(-DCPU_CAPABILITY[=_])\w+")


def write_compile_database(plan: CompilePlan) -> None:
    """Write an entry for every source, so that an editor has its flags before the first edit."""
    config = plan.config
    header_search = plan.analysis.header_search
    database_path = config.build_dir / "compile_commands.json"
    lint_database_path = config.build_dir / LINT_DATABASE_NAME
    stamp_path = config.work_directory / "database.stamp"
    tree = plan.context.tree
    lint_headers = tree.wheel_generated_headers.intersection(LINT_HEADERS) - tree.base_files
    write_lint_files(config.root, config.build_dir, {name: tree.get_location(name) for name in lint_headers})
    generated_files = tree.generated_files
    new_sources = [
        path for path, reason in plan.source_reasons.items() if reason == NEW and path not in generated_files
    ]
    changed_macros = plan.analysis.scope.changes.macros
    key = compute_json_digest(
        [new_sources, header_search.include_flags, changed_macros, sorted(config.variables.items())]
    )
    if read_text_or_empty(stamp_path) == key and database_path.exists() and lint_database_path.exists():
        return
    header_search.update_generated_includes()
    commands = CommandFactory(plan)
    directory = str(config.work_directory)
    entries: list[dict[str, object]] = []
    lint_entries = []
    for path in dict.fromkeys((*plan.context.baseline.sources, *new_sources)):
        if path.endswith(".cu") and not config.has_cuda:
            continue
        unit = _create_representative_unit(plan, path)
        arguments = commands.create_command(unit)
        entries.append(
            {"directory": directory, "file": arguments[-1], "output": unit.object_path, "arguments": arguments}
        )
        if not path.endswith(".cu"):
            lint_entries.append(entries[-1] | {"arguments": _create_lint_command(arguments)})
    _write_entries(database_path, entries)
    _write_entries(lint_database_path, lint_entries)
    write_if_changed(stamp_path, key)


def _write_entries(path: Path, entries: list[dict[str, object]]) -> None:
    # The braces are on separate lines, as in the database that CMake writes.
    texts = [f"{{\n  {json.dumps(entry)[1:-1]}\n}}" for entry in entries]
    write_if_changed(path, "[\n" + ",\n".join(texts) + "\n]\n")


def _create_lint_command(command: list[str]) -> list[str]:
    """Return `command` with only its preprocessor flags, for the scalar variant.

    Upstream's linter gives clang-tidy the intrinsics headers of whichever compiler is installed, and discards the
    errors in them. At the default error limit, clang-tidy would stop there and the linter would report a clean file.
    """
    flags = [
        _VARIANT_MACRO.sub(r"\1DEFAULT", argument) if argument.startswith("-DCPU_") else argument
        for previous, argument in zip(command, command[1:])
        if argument.startswith(_PREPROCESSOR_FLAG_PREFIXES) or previous in _PREPROCESSOR_OPTIONS_WITH_VALUE
    ]
    return [command[0], *flags, "-ferror-limit=0", "-c", command[-1]]


def _create_representative_unit(plan: CompilePlan, path: str) -> CompileUnit:
    """Return one unit for `path`. A CPU kernel gets the first vectorized variant, if this CPU can run one."""
    selector = plan.analysis.library_selector
    library = selector.find_for_existing_source(path) or selector.find_for_new_source(path) or torch_layout.CPU
    variant = NO_VARIANT
    if torch_layout.KERNEL_SOURCE.match(path):
        variant = plan.context.runnable_variants[:2][-1]
    return CompileUnit(path, library, variant)
