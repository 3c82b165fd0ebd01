"""Save the index and the tracked files as a commit that `git stash apply --index` accepts.

Unlike `git stash create`, this works during a conflict and after `git add -N`, and it includes the edits that
`assume-unchanged` and `skip-worktree` hide.
"""

import json
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from torchforge.reporter import Reporter
from torchforge.tools import git
from torchforge.workflows.sync import trees
from torchforge.workflows.sync.collisions import find_non_directory_parent
from torchforge.workflows.sync.git_process import run_git_checked

# Creating a snapshot must not depend on the user's identity or signing key.
_COMMIT_CONFIG = ("user.name=forge", "user.email=forge@localhost", "commit.gpgSign=false", "i18n.commitEncoding=UTF-8")
_SUBJECT = "forge sync: uncommitted changes"
_FLAGS_PREFIX = "Index-Flags: "


class IndexFlags(NamedTuple):
    """The paths that have each flag in the index. A tree cannot store these."""

    intent_to_add: Sequence[str] = ()
    assume_unchanged: Sequence[str] = ()
    skip_worktree: Sequence[str] = ()
    """Only files that exist, which excludes those outside a sparse checkout."""


class Snapshot(NamedTuple):
    head: str
    index_tree: str
    working_tree: str
    flags: IndexFlags


def capture_snapshot(root: Path, index: Path, extra_paths: Collection[str] = ()) -> Snapshot:
    """Return the current state, including the untracked files among `extra_paths`.

    `index` must be a copy of the repository's index. Afterwards it has the entries of the working tree.
    """
    _add_working_files(root, list_unmerged_paths(root), index)
    index_tree = git.check_output(root, "write-tree", index=index)
    indexed_paths = trees.read_tree(root, index_tree).keys()
    flags = _read_index_flags(root, index, indexed_paths)
    clear_index_flags(root, flags, index)
    head = git.resolve_commit(root, "HEAD")
    modified_paths = git.check_output(root, "diff-files", "--name-only", "--ignore-submodules", "-z", index=index)
    # After `git rm --cached`, a file of HEAD still exists and is not in the index.
    unindexed_paths = {*trees.read_changes(root, head, index_tree), *extra_paths} - indexed_paths
    _add_working_files(root, [*git.split_paths(modified_paths), *sorted(unindexed_paths)], index)
    return Snapshot(head, index_tree, git.check_output(root, "write-tree", index=index), flags)


def commit_snapshot(root: Path, snapshot: Snapshot) -> str:
    """Store `snapshot` as a stash commit, and return the commit."""
    index_options = ("-p", snapshot.head, "-m", "forge sync: index")
    index_commit = git.check_output(root, "commit-tree", *index_options, snapshot.index_tree, config=_COMMIT_CONFIG)
    with trees.open_input_file(f"{_SUBJECT}\n\n{_FLAGS_PREFIX}{json.dumps(snapshot.flags._asdict())}\n") as file:
        options = ("-p", snapshot.head, "-p", index_commit, "-F", file)
        return git.check_output(root, "commit-tree", *options, snapshot.working_tree, config=_COMMIT_CONFIG)


def save_snapshot(root: Path, snapshot: Snapshot, ref: str, reporter: Reporter) -> str:
    """Point `ref` at a stash commit of `snapshot` and return it. Without changes, point it at HEAD and return ""."""
    stash = ""
    if snapshot != load_snapshot(root, snapshot.head, ""):
        stash = commit_snapshot(root, snapshot)
    commit = stash or snapshot.head
    run_git_checked(root, "update-ref", "--create-reflog", ref, commit)
    content = "the commits and the uncommitted edits" if stash else "the commits"
    reporter.log_info(f"Saved {content} as {ref} ({commit[:10]}).")
    return stash


def load_snapshot(root: Path, head: str, stash: str) -> Snapshot:
    """Return the snapshot in the commit `stash`, or that of a clean checkout of `head` if `stash` is empty."""
    if not stash:
        tree = git.check_output(root, "rev-parse", f"{head}^{{tree}}")
        return Snapshot(head, tree, tree, IndexFlags())
    index_tree, working_tree = git.check_output(root, "rev-parse", f"{stash}^2^{{tree}}", f"{stash}^{{tree}}").split()
    # A stash that git created has no flags.
    _, has_flags, flags_json = git.check_output(root, "cat-file", "commit", stash).partition(f"\n{_FLAGS_PREFIX}")
    flags = IndexFlags(**json.loads(flags_json)) if has_flags else IndexFlags()
    return Snapshot(head, index_tree, working_tree, flags)


def list_unmerged_paths(root: Path) -> list[str]:
    lines = git.split_paths(git.check_output(root, "ls-files", "--unmerged", "-z"))
    return list(dict.fromkeys(line.partition("\t")[2] for line in lines))


def clear_index_flags(root: Path, flags: IndexFlags, index: Path | None = None) -> None:
    """Make intent-to-add files untracked and hidden edits visible. `git stash` fails on or discards them otherwise."""
    trees.update_index(root, ["--no-assume-unchanged"], flags.assume_unchanged, index)
    trees.update_index(root, ["--no-skip-worktree"], flags.skip_worktree, index)
    trees.update_index(root, ["--force-remove"], flags.intent_to_add, index)


def restore_index_flags(root: Path, flags: IndexFlags) -> None:
    """Set `flags` on the paths to which they still apply."""
    if not any(flags):
        return
    tracked_paths = (git.list_tracked_files(root) or set()) - set(list_unmerged_paths(root))
    trees.update_index(root, ["--assume-unchanged"], tracked_paths.intersection(flags.assume_unchanged))
    trees.update_index(root, ["--skip-worktree"], tracked_paths.intersection(flags.skip_worktree))
    new_paths = [path for path in flags.intent_to_add if path not in tracked_paths and _is_file(root, path)]
    if new_paths:
        run_git_checked(root, "add", "--intent-to-add", "--force", "--", *(f":(literal){path}" for path in new_paths))


def _read_index_flags(root: Path, index: Path, tree_paths: Collection[str]) -> IndexFlags:
    """Return the flags in `index`. `tree_paths` are the paths of its tree, which omits intent-to-add entries."""
    lines = git.split_paths(git.check_output(root, "ls-files", "-v", "-z", index=index))
    tags = {line[2:]: line[0] for line in lines}
    return IndexFlags(
        tuple(path for path in tags if path not in tree_paths),
        tuple(path for path, tag in tags.items() if tag.islower()),
        tuple(path for path, tag in tags.items() if tag in "Ss" and os.path.lexists(root / path)),
    )


def _add_working_files(root: Path, paths: Collection[str], index: Path) -> None:
    existing_paths = {path for path in paths if _is_file(root, path)}
    trees.update_index(root, ["--force-remove"], set(paths) - existing_paths, index)
    trees.update_index(root, ["--add", "--replace"], existing_paths, index)


def _is_file(root: Path, path: str) -> bool:
    """Return whether `path` is a regular file or a symbolic link, and not behind a symbolic link."""
    file = root / path
    return (file.is_symlink() or file.is_file()) and not find_non_directory_parent(root, path)
