"""Removes files and the directories that their removal leaves empty."""

import contextlib
import shutil
from pathlib import Path


def remove_path(path: Path) -> None:
    """Remove the file, symbolic link or directory tree at `path`, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_empty_parents(root: Path, path: Path) -> None:
    """Remove the parent directories of `path` below `root`, stopping at the first that cannot be removed."""
    parent_count = len(path.parents) - len(root.parents) - 1
    with contextlib.suppress(OSError):
        for directory in path.parents[:parent_count]:
            directory.rmdir()
