"""Read, merge and write the entries of git trees and index files without modifying the working tree."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from torchforge.tools import git
from torchforge.workflows.sync.git_process import get_git_paths, run_git_checked

GITLINK_MODE = "160000"
_ABSENT_MODE = "000000"
_REGULAR_FILE_MODES = ("100644", "100755")
_PATHS_PER_COMMAND = 1000
_PAGE_SIZE = 4096


class Entry(NamedTuple):
    mode: str
    object_id: str


class Change(NamedTuple):
    """The entries of a path in two trees. None means that the tree lacks the path."""

    old: Entry | None
    new: Entry | None


class MergeResult(NamedTuple):
    entry: Entry | None
    is_clean: bool


def is_gitlink(entry: Entry | None) -> bool:
    return entry is not None and entry.mode == GITLINK_MODE


def may_be_truncated(root: Path, entry: Entry) -> bool:
    """Return whether the blob of `entry` ends at a page boundary, as a write that a signal cuts short does."""
    return int(git.check_output(root, "cat-file", "-s", entry.object_id)) % _PAGE_SIZE == 0


@lru_cache(maxsize=8)
def read_tree(root: Path, tree_id: str) -> Mapping[str, Entry]:
    """Return the files and submodules of a tree or commit by path. It is cached, so `tree_id` must not be a ref."""
    entries = {}
    for line in git.split_paths(git.check_output(root, "ls-tree", "-r", "-z", tree_id)):
        metadata, _, path = line.partition("\t")
        mode, _object_type, object_id = metadata.split()
        entries[path] = Entry(mode, object_id)
    return entries


@lru_cache(maxsize=64)
def read_changes(root: Path, *object_ids: str) -> Mapping[str, Change]:
    """Return, by path, the changes between two trees or commits, or those of one non-merge commit.

    The result is cached, so `object_ids` must not be refs.
    """
    options = ("-r", "-z", "--root", "--no-commit-id", "--no-renames", "--ignore-submodules=none")
    fields = git.split_paths(git.check_output(root, "diff-tree", *options, *object_ids, "--"))
    changes = {}
    for metadata, path in batched(fields, 2, strict=True):
        old_mode, new_mode, old_id, new_id, _status = metadata.removeprefix(":").split()
        changes[path] = Change(_create_entry(old_mode, old_id), _create_entry(new_mode, new_id))
    return changes


@contextmanager
def open_temporary_index(root: Path, tree: str = "") -> Iterator[Path]:
    """Yield a temporary index file with the entries of `tree`, by default a copy of the repository's index."""
    with tempfile.TemporaryDirectory(prefix="forge-") as directory:
        index = Path(directory, "index")
        if tree:
            git.check_output(root, "read-tree", "--no-recurse-submodules", tree, index=index)
        else:
            # git compares the modification time of the index with those of its entries, so the copy must keep it.
            shutil.copy2(get_git_paths(root, "index")[0], index)
        yield index


@contextmanager
def open_input_file(text: str) -> Iterator[str]:
    """Yield the path of a temporary file that contains `text`, which may be too long for a git argument."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", errors="surrogateescape", prefix="forge-") as file:
        file.write(text)
        file.flush()
        yield file.name


def update_index(root: Path, options: Iterable[str], paths: Iterable[str], index: Path | None = None) -> None:
    """Run `git update-index` with `options` on `paths`, in `index` or by default in the repository's index."""
    for batch in batched(paths, _PATHS_PER_COMMAND, strict=False):
        _run_update_index(root, [*options, "--", *batch], index)


def set_entries(root: Path, entries: Mapping[str, Entry | None], index: Path | None = None) -> None:
    """Write `entries` to `index`, by default the repository's. An entry of None removes its path."""
    update_index(root, ["--force-remove"], [path for path, entry in entries.items() if entry is None], index)
    values = [f"{entry.mode},{entry.object_id},{path}" for path, entry in entries.items() if entry]
    for batch in batched(values, _PATHS_PER_COMMAND, strict=False):
        options = [option for value in batch for option in ("--cacheinfo", value)]
        _run_update_index(root, ["--add", "--replace", *options], index)


def read_index(root: Path) -> Mapping[str, Entry]:
    """Return the merged entries of the repository's index by path, without those that are only intended to be added."""
    with open_temporary_index(root) as index:
        return read_tree(root, git.check_output(root, "write-tree", index=index))


def create_tree(root: Path, base_tree: str, entries: Mapping[str, Entry | None]) -> str:
    """Return the ID of the tree that is `base_tree` with `entries` replaced."""
    with open_temporary_index(root, base_tree) as index:
        set_entries(root, entries, index)
        return git.check_output(root, "write-tree", index=index)


def merge_entries(root: Path, base: Entry | None, ours: Entry | None, theirs: Entry | None) -> MergeResult:
    """Apply the change from `base` to `theirs` to `ours`. On a conflict, the resulting entry is `ours`."""
    if theirs in (base, ours):
        return MergeResult(ours, is_clean=True)
    if ours == base:
        return MergeResult(theirs, is_clean=True)
    if not (base and ours and theirs) or any(entry.mode not in _REGULAR_FILE_MODES for entry in (base, ours, theirs)):
        return MergeResult(ours, is_clean=False)
    git_directory_option = f"--git-dir={git.check_output(root, 'rev-parse', '--absolute-git-dir')}"
    with tempfile.TemporaryDirectory(prefix="forge-") as directory_name:
        directory = Path(directory_name)
        file_names = [
            git.check_output(directory, git_directory_option, "unpack-file", entry.object_id)
            for entry in (ours, base, theirs)
        ]
        if not git.run_command(directory, "merge-file", "--quiet", *file_names).ok:
            return MergeResult(ours, is_clean=False)
        object_id = git.check_output(root, "hash-object", "-w", "--no-filters", str(directory / file_names[0]))
    mode = theirs.mode if ours.mode == base.mode else ours.mode
    return MergeResult(Entry(mode, object_id), is_clean=True)


def _run_update_index(root: Path, arguments: list[str], index: Path | None) -> None:
    if index:
        git.check_output(root, "update-index", *arguments, index=index)
    else:
        run_git_checked(root, "update-index", *arguments)


def _create_entry(mode: str, object_id: str) -> Entry | None:
    if mode == _ABSENT_MODE:
        return None
    return Entry(mode, object_id)
