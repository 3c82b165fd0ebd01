"""Find the untracked files that a checkout would overwrite. git overwrites them silently if they are ignored."""

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath

from torchforge.common.errors import ForgeError
from torchforge.common.units import format_count
from torchforge.workflows.sync.trees import Change, is_gitlink

_MAX_LISTED_PATHS = 20


def require_no_collisions(root: Path, changes: Iterable[tuple[str, Change]], tracked_paths: Collection[str]) -> None:
    """Raise ForgeError if applying `changes` would overwrite or delete a file that is not in `tracked_paths`."""
    collisions = sorted(
        {
            existing_path
            for path, change in changes
            if change.new
            for existing_path in _iter_replaced_files(root, path, is_submodule=is_gitlink(change.new))
            if existing_path not in tracked_paths
        }
    )
    if collisions:
        raise ForgeError(
            "untracked-collision",
            f"Moving the branch would overwrite {format_count(len(collisions), 'untracked or ignored file')}.",
            evidence="\n".join(collisions[:_MAX_LISTED_PATHS]),
            fix="Move or delete each file, and run the command again.",
        )


def find_non_directory_parent(root: Path, path: str) -> str:
    """Return the parent of `path` that is a file or a symbolic link, or "" if there is none."""
    for parent in reversed(PurePosixPath(path).parents[:-1]):
        if (root / parent).is_symlink() or (root / parent).is_file():
            return str(parent)
    return ""


def _iter_replaced_files(root: Path, path: str, *, is_submodule: bool) -> Iterator[str]:
    """Yield the existing files that git removes in order to write `path`."""
    parent = find_non_directory_parent(root, path)
    target = root / path
    if parent:
        yield parent
    elif target.is_symlink() or not target.is_dir():
        if os.path.lexists(target):
            yield path
    elif not is_submodule:
        for directory, _subdirectories, file_names in target.walk():
            yield from (str((directory / name).relative_to(root)) for name in file_names)
