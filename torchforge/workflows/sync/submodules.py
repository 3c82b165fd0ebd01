"""Move submodules to the commits that the moved branch pins, without overwriting anything of the user's."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from torchforge.common.errors import Finding
from torchforge.reporter import Reporter
from torchforge.runtime.files import read_text_or_empty, write_atomically
from torchforge.tools import git
from torchforge.tools.git_submodules import is_repository
from torchforge.workflows.sync import trees
from torchforge.workflows.sync.git_process import (
    GitRun,
    get_git_paths,
    require_no_lock_files,
    run_git,
    run_git_checked,
)
from torchforge.workflows.sync.snapshot import capture_snapshot


class _PendingCheckout(NamedTuple):
    """A checkout in a submodule, which is stored while git runs. The field names are the stored keys."""

    submodule: str
    """The path relative to the top-level repository."""
    old_commit: str
    new_commit: str
    paths: list[str]
    """The paths that git may write. Those with changes of the user's are omitted, because git does not write them."""


def update_submodules(root: Path, previous_commits: Iterable[str], reporter: Reporter) -> None:
    """Update, recursively, each submodule that is still at the commit that one of `previous_commits` pinned.

    A submodule that the user has moved to another commit is left alone.
    """
    recover_pending_checkout(root)
    for previous_commit in dict.fromkeys(filter(None, previous_commits)):
        _update_repository_submodules(root, root, previous_commit, reporter)


def recover_pending_checkout(root: Path) -> None:
    """Revert the files that an interrupted checkout wrote in a submodule. They would look like edits of the user's."""
    record_path = _get_record_path(root)
    if not record_path.exists():
        return
    checkout = _PendingCheckout(**json.loads(read_text_or_empty(record_path)))
    submodule = root / checkout.submodule
    # git moves HEAD last.
    if is_repository(submodule) and git.resolve_commit(submodule, "HEAD") == checkout.old_commit:
        _restore_files(submodule, checkout)
    record_path.unlink()


def _get_record_path(root: Path) -> Path:
    return get_git_paths(root, "forge-submodule-checkout.json")[0]


def _update_repository_submodules(root: Path, repository: Path, previous_commit: str, reporter: Reporter) -> None:
    head = git.resolve_commit(repository, "HEAD")
    for path, (old, new) in trees.read_changes(repository, previous_commit, head).items():
        submodule = repository / path
        if not (old and new and trees.is_gitlink(old) and trees.is_gitlink(new) and is_repository(submodule)):
            continue
        if git.resolve_commit(submodule, "HEAD") == old.object_id:
            with reporter.start_activity(f"Updating submodule {path}"):
                run = _check_out_commit(root, submodule, old.object_id, new.object_id)
            if run.exit_status:
                cause = f"git could not move the submodule {submodule} to {new.object_id[:10]}."
                fix = "Fix that error, then run: git submodule update --recursive"
                reporter.report_findings([Finding("submodules-behind", "warning", cause, run.output_tail, fix)])
        # An interrupted run may have moved this submodule, but not those inside it.
        if git.resolve_commit(submodule, "HEAD") == new.object_id and git.resolve_commit(submodule, old.object_id):
            _update_repository_submodules(root, submodule, old.object_id, reporter)


def _check_out_commit(root: Path, submodule: Path, old_commit: str, new_commit: str) -> GitRun:
    """Check out `new_commit`. `git submodule update` would overwrite ignored files and move nested submodules."""
    fetch_arguments = ("fetch", "--quiet", "--no-recurse-submodules")
    if not git.resolve_commit(submodule, new_commit):
        run_git(submodule, *fetch_arguments)
    if not git.resolve_commit(submodule, new_commit):
        # The commit is on no branch that the submodule fetches.
        run = run_git(submodule, *fetch_arguments, "origin", new_commit)
        if run.exit_status:
            return run
    require_no_lock_files(submodule, "")
    paths = _list_unmodified_paths(submodule, old_commit, new_commit)
    checkout = _PendingCheckout(str(submodule.relative_to(root)), old_commit, new_commit, paths)
    write_atomically(_get_record_path(root), json.dumps(checkout._asdict()))
    try:
        return run_git(submodule, "checkout", "--quiet", "--detach", "--no-overwrite-ignore", new_commit, "--")
    finally:
        recover_pending_checkout(root)


def _list_unmodified_paths(submodule: Path, old_commit: str, new_commit: str) -> list[str]:
    """Return the paths that differ between the commits, and have no staged, unstaged or untracked work."""
    with trees.open_temporary_index(submodule) as index:
        snapshot = capture_snapshot(submodule, index)
    modified_paths = {
        *trees.read_changes(submodule, old_commit, snapshot.index_tree),
        *trees.read_changes(submodule, old_commit, snapshot.working_tree),
    }
    return [
        path
        for path, change in trees.read_changes(submodule, old_commit, new_commit).items()
        if path not in modified_paths and (change.old or not os.path.lexists(submodule / path))
    ]


def _restore_files(submodule: Path, checkout: _PendingCheckout) -> None:
    """Give the paths of `checkout` their old version, unless the user has edited them since."""
    require_no_lock_files(submodule, "")
    changes = trees.read_changes(submodule, checkout.old_commit, checkout.new_commit)
    with trees.open_temporary_index(submodule) as index:
        current = capture_snapshot(submodule, index, checkout.paths)
        files = trees.read_tree(submodule, current.working_tree)
        restored_entries = {
            path: changes[path].old
            for path in checkout.paths
            if _is_written_by_git(submodule, files.get(path), changes[path])
        }
        target_tree = trees.create_tree(submodule, current.working_tree, restored_entries)
        run_git_checked(submodule, "read-tree", "-m", "-u", current.working_tree, target_tree, index=index)
    trees.set_entries(submodule, restored_entries)
    run_git_checked(submodule, "update-index", "-q", "--unmerged", "--refresh")


def _is_written_by_git(submodule: Path, entry: trees.Entry | None, change: trees.Change) -> bool:
    """Return whether `entry` is missing, is a side of `change`, or is the start of one that a signal cut short."""
    if entry is None or entry in change:
        return True
    if trees.is_gitlink(entry) or not trees.may_be_truncated(submodule, entry):
        return False
    content = _read_blob(submodule, entry)
    sides = [side for side in change if side and not trees.is_gitlink(side)]
    return any(_read_blob(submodule, side).startswith(content) for side in sides)


def _read_blob(submodule: Path, entry: trees.Entry) -> str:
    return git.run_command(submodule, "cat-file", "blob", entry.object_id).stdout
