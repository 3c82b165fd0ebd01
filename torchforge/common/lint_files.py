"""The files in `build/` where lintrunner's clang-tidy expects a source build. A file of another origin is preserved.

`pip install -e .` builds in that directory too. It can overwrite these files safely, which it could not with a link to
a directory of the wheel's headers.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from torchforge.runtime.files import read_bytes_or_empty, write_if_changed

LINT_DATABASE_NAME = "lint_commands.json"
"""The name of clang-tidy's compilation database in a preset's build directory."""
LINT_HEADERS = ("c10/macros/cmake_macros.h", "torch/headeronly/macros/cmake_macros.h")
"""The configured headers of the linter that checks headers for C++17. It uses no compilation database."""

_DATABASE_LINK = "build/compile_commands.json"
# This first line identifies a generated header, so its text must not change.
_GENERATED_MARKER = b"// Written by forge for lintrunner.\n"


def write_lint_files(root: Path, build_dir: Path, headers: Mapping[str, Path]) -> None:
    """Point clang-tidy at the database in `build_dir`, and copy `headers`, whose keys are among `LINT_HEADERS`."""
    if (root / "build/CMakeCache.txt").exists():
        # The user's own build provides all of these.
        return
    link = root / _DATABASE_LINK
    target = Path(build_dir.name, LINT_DATABASE_NAME)
    if _is_generated_link(link) and link.readlink() != target:
        link.unlink()
    if not os.path.lexists(link):
        link.symlink_to(target)
    for name, source in headers.items():
        path = root / "build" / name
        if _is_generated_header(path) or not os.path.lexists(path):
            write_if_changed(path, _GENERATED_MARKER + read_bytes_or_empty(source))


def remove_lint_files(root: Path, *, kept_build_dir: Path | None = None) -> None:
    """Remove the files that `write_lint_files` wrote, unless they are those of `kept_build_dir`."""
    link = root / _DATABASE_LINK
    if _is_generated_link(link):
        if kept_build_dir and link.readlink().parent.name == kept_build_dir.name:
            return
        link.unlink()
    for name in LINT_HEADERS:
        if _is_generated_header(root / "build" / name):
            (root / "build" / name).unlink()
            with suppress(OSError):
                for parent in list(Path(name).parents)[:-1]:
                    (root / "build" / parent).rmdir()


def _is_generated_link(path: Path) -> bool:
    return path.is_symlink() and path.readlink().name == LINT_DATABASE_NAME


def _is_generated_header(path: Path) -> bool:
    return read_bytes_or_empty(path).startswith(_GENERATED_MARKER)
