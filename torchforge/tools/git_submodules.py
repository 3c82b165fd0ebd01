"""Inspects the submodules of a checkout."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from torchforge.common.files import glob_sorted, read_text_if_readable
from torchforge.tools import git


@dataclass(frozen=True)
class RevisionMismatch:
    """A submodule that is checked out at another commit than its superproject's index records."""

    path: str
    recorded_commit: str
    actual_commit: str
    is_ahead: bool
    """Whether `actual_commit` descends from `recorded_commit`, as when the user is working on the submodule."""


def read_submodule_paths(repository: Path) -> list[str]:
    return re.findall(r"^\s*path\s*=\s*(.*\S)", read_text_if_readable(repository / ".gitmodules"), re.M)


def iter_declared_submodules(root: Path, parent_path: str = "") -> Iterator[str]:
    """Yield the submodules that `parent_path` declares, recursively, as paths relative to `root`."""
    for declared_path in read_submodule_paths(root / parent_path):
        path = os.path.normpath(os.path.join(parent_path, declared_path))
        is_outside_parent = not path.startswith(parent_path) or path.startswith((os.pardir, os.sep))
        if not is_outside_parent and path not in (parent_path, "."):
            yield path
            yield from iter_declared_submodules(root, path)


def is_empty_checkout(directory: Path) -> bool:
    """Return whether `directory` has no files. An interrupted clone, which leaves only `.git`, is empty too."""
    return all(entry.name == ".git" for entry in glob_sorted(directory, "*"))


def is_repository(directory: Path) -> bool:
    return os.path.exists(directory / ".git")


def find_superproject(root: Path, path: str) -> Path | None:
    """Return the repository whose index records the submodule at `path`, or None outside git."""
    parents = (root / path).parents
    return next((parent for parent in parents if parent.is_relative_to(root) and is_repository(parent)), None)


def find_revision_mismatches(root: Path, paths: Iterable[str]) -> Iterator[RevisionMismatch]:
    """Yield the submodules among `paths` whose HEAD differs from the recorded commit.

    This reads the index directly, because `git submodule status` also describes every commit, which takes seconds.
    """
    paths_by_superproject: dict[Path, list[str]] = {}
    for path in paths:
        superproject = find_superproject(root, path)
        if superproject and is_repository(root / path):
            paths_by_superproject.setdefault(superproject, []).append(str((root / path).relative_to(superproject)))
    for superproject, relative_paths in paths_by_superproject.items():
        index_entries = git.run_command(superproject, "ls-files", "--stage", "-z", "--", *relative_paths).stdout
        for recorded_commit, relative_path in re.findall(r"160000 (\w+) 0\t([^\0]+)", index_entries):
            submodule = superproject / relative_path
            actual_commit = git.resolve_commit(submodule, "HEAD")
            if actual_commit and actual_commit != recorded_commit:
                is_ahead = git.run_command(submodule, "merge-base", "--is-ancestor", recorded_commit, actual_commit).ok
                yield RevisionMismatch(str(submodule.relative_to(root)), recorded_commit, actual_commit, is_ahead)
