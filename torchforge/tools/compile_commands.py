"""Reads a build's `compile_commands.json`."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torchforge.common.files import read_text_if_readable


class CompileCommand(NamedTuple):
    directory: Path
    arguments: list[str]
    """The compiler's command line, without a launcher."""
    file: Path
    """The source, or the wrapper that includes it."""
    output: str


def find_objects_by_source(build_dir: Path, sources: Collection[Path]) -> dict[Path, list[str]]:
    """Return the object files of each of `sources` that the build compiles."""
    objects: dict[Path, list[str]] = {}
    for source, command in _iter_commands(build_dir, sources):
        objects.setdefault(source, []).append(command.output)
    return objects


def find_compile_commands(build_dir: Path, source: Path) -> list[CompileCommand]:
    return [command for _, command in _iter_commands(build_dir, [source])]


def resolve_wrapped_source(file: Path) -> Path:
    """Return the source that the wrapper `file` includes, or `file` itself if it is not a wrapper.

    A CPU kernel is compiled once for each vector width, through a wrapper named like `Kernel.cpp.AVX2.cpp`.
    """
    include = re.fullmatch(r'#include "(.+)"\s*', read_text_if_readable(file))
    if include:
        file = file.parent / include[1]
    return file.resolve()


def iter_entries(build_dir: Path) -> Iterator[dict[str, Any]]:
    """Yield the entries one at a time, because the file is tens of megabytes. CMake puts each brace on its own line."""
    member_lines: list[str] = []
    with (build_dir / "compile_commands.json").open(encoding="utf-8", errors="surrogateescape") as database:
        for line in database:
            if line.startswith(" "):
                member_lines.append(line)
                continue
            if line.startswith("}"):
                yield json.loads("{" + "".join(member_lines) + "}")
            member_lines = []


def _iter_commands(build_dir: Path, sources: Collection[Path]) -> Iterator[tuple[Path, CompileCommand]]:
    stems = {source.name.partition(".")[0] for source in sources}
    for entry in iter_entries(build_dir):
        if os.path.basename(entry["file"]).partition(".")[0] not in stems:
            continue
        file = Path(entry["file"])
        source = file.resolve() if file in sources else resolve_wrapped_source(file)
        if source in sources:
            arguments = entry.get("arguments") or shlex.split(entry["command"])
            output = entry.get("output") or arguments[arguments.index("-o") + 1]
            relative_output = output.removeprefix(f"{entry['directory']}/")
            yield source, CompileCommand(Path(entry["directory"]), arguments, file, relative_output)
