"""Revert a rebase that stopped at a conflict or was interrupted, and keep the edits made since it started.

`git rebase --abort` would discard those edits, and fails on the partial state of a killed rebase. This module instead
restores only the paths that the rebase can have written. It can be repeated after an interruption.
"""

import shutil
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from torchforge.common.errors import Finding, ForgeError
from torchforge.reporter import Reporter
from torchforge.tools import git
from torchforge.workflows.sync import branch, trees
from torchforge.workflows.sync.collisions import require_no_collisions
from torchforge.workflows.sync.git_process import require_no_lock_files, run_git_checked
from torchforge.workflows.sync.record import BEFORE_UNDO_REF, PendingRebase, SyncRecord, save_record
from torchforge.workflows.sync.replay_plan import plan_replay
from torchforge.workflows.sync.snapshot import (
    IndexFlags,
    Snapshot,
    capture_snapshot,
    commit_snapshot,
    list_unmerged_paths,
    load_snapshot,
    restore_index_flags,
    save_snapshot,
)
from torchforge.workflows.sync.trees import Entry, MergeResult


class _RebaseFootprint:
    """The paths that a rebase can write, and the existing versions of each that it can write there."""

    def __init__(self, root: Path, rebase: PendingRebase, original: Snapshot) -> None:
        self.versions_by_path: dict[str, set[Entry | None]] = defaultdict(set)
        self._root = root
        upstream_paths = self._add_changes(rebase.start, rebase.onto)
        user_paths = self._add_changes(rebase.head, original.index_tree)
        user_paths |= self._add_changes(rebase.head, original.working_tree)
        user_paths |= self._add_changes(rebase.start, rebase.head)
        for commit in plan_replay(root, rebase.start, rebase.head).commits:
            user_paths |= self._add_changes(commit)
        if rebase.rollback_stash:
            self._add_changes(rebase.rollback_stash, original.working_tree)
        self.merged_paths = upstream_paths & user_paths
        """The paths that both sides changed, for which git creates new versions."""

    def _add_changes(self, *object_ids: str) -> set[str]:
        changes = trees.read_changes(self._root, *object_ids)
        for path, change in changes.items():
            self.versions_by_path[path].update(change)
        return set(changes)


class _FileRestorer:
    """Determines the content that each path of a footprint has after the rollback."""

    def __init__(
        self, root: Path, footprint: _RebaseFootprint, original: Snapshot, current: Snapshot, *, was_interrupted: bool
    ) -> None:
        self._root = root
        self._footprint = footprint
        self._was_interrupted = was_interrupted
        self._is_rebasing = branch.is_rebasing(root)
        self._unmerged_paths = set(list_unmerged_paths(root))
        self._original_files = trees.read_tree(root, original.working_tree)
        self._current_files = trees.read_tree(root, current.working_tree)
        self._current_index = trees.read_tree(root, current.index_tree)
        self._current_head = trees.read_tree(root, current.head)
        self._committed_paths = trees.read_changes(root, original.head, current.head).keys()

    def restore_entry(self, path: str) -> MergeResult:
        """Return the original entry of `path` with any later edit. It is not clean if it omits a possible edit."""
        original = self._original_files.get(path)
        current = self._current_files.get(path)
        known_versions = {original, self._current_head.get(path), *self._footprint.versions_by_path[path]}
        if current is None or current in known_versions or trees.is_gitlink(current):
            return MergeResult(original, is_clean=True)
        is_merged = path in self._footprint.merged_paths
        is_partial = self._was_interrupted and (is_merged or trees.may_be_truncated(self._root, current))
        if is_partial or path in self._unmerged_paths:
            return MergeResult(original, is_clean=False)
        if not (self._is_rebasing or self._was_interrupted or path in self._committed_paths):
            # git has reapplied the uncommitted edits to the same version of the file.
            return MergeResult(current, is_clean=True)
        # git stages what it writes, so the index has the base of a later edit unless the user staged that edit.
        base = self._current_index.get(path)
        if is_merged and base == current:
            return MergeResult(original, is_clean=False)
        if not is_merged and base not in known_versions:
            base = self._current_head.get(path)
        return trees.merge_entries(self._root, base, original, current)


def roll_back_rebase(root: Path, record: SyncRecord, rebase: PendingRebase, reporter: Reporter) -> SyncRecord:
    """Restore the branch, the index and the files from before `rebase`. Save and return the updated `record`."""
    require_no_lock_files(root, rebase.branch)
    _require_branch_unmoved(root, rebase)
    original = _load_original_state(root, rebase)
    footprint = _RebaseFootprint(root, rebase, original)
    paths = sorted({*footprint.versions_by_path, *list_unmerged_paths(root)})
    with trees.open_temporary_index(root) as index:
        current = capture_snapshot(root, index, paths)
        restorer = _FileRestorer(root, footprint, original, current, was_interrupted=rebase == record.pending_rebase)
        results = {path: restorer.restore_entry(path) for path in paths}
        target = _create_target(root, original, current, {path: result.entry for path, result in results.items()})
        changes = trees.read_changes(root, current.working_tree, target.working_tree)
        require_no_collisions(root, changes.items(), trees.read_tree(root, current.working_tree))
        stash = save_snapshot(root, current, BEFORE_UNDO_REF, reporter) or commit_snapshot(root, current)
        _report_replaced_files([path for path, result in results.items() if not result.is_clean], stash, reporter)
        resumable_rebase = replace(rebase, stash=commit_snapshot(root, target), rollback_stash=stash)
        save_record(root, replace(record, pending_rebase=resumable_rebase))
        run_git_checked(root, "read-tree", "-m", "-u", current.working_tree, target.working_tree, index=index)
    _restore_index_and_head(root, target, rebase.branch)
    record = replace(record, pending_rebase=None)
    if (rebase.head, rebase.onto) == (record.previous_head, record.onto):
        # `rebased_head` is kept, so that a repeated undo still finds the submodules that followed it.
        record = replace(record, onto="")
    save_record(root, record)
    return record


def _load_original_state(root: Path, rebase: PendingRebase) -> Snapshot:
    """Return the snapshot of `rebase`, with the edits that were saved after it and that only git's autostash has."""
    snapshot = load_snapshot(root, rebase.head, rebase.stash)
    autostash = git.resolve_commit(root, branch.read_rebase_state(root, "autostash"))
    if not autostash or rebase.rollback_stash:
        return snapshot
    changes = trees.read_changes(root, rebase.head, autostash)
    entries = {path: change.new for path, change in changes.items() if change.new and not trees.is_gitlink(change.new)}
    return snapshot._replace(working_tree=trees.create_tree(root, snapshot.working_tree, entries))


def _require_branch_unmoved(root: Path, rebase: PendingRebase) -> None:
    """Raise ForgeError if the user has checked out another branch, or has committed to this one, during `rebase`."""
    current_branch = branch.get_current_branch(root)
    if current_branch not in ("", rebase.branch):
        cause = f"The rebase of {rebase.branch or 'a detached HEAD'} is unfinished, and you are on {current_branch}."
        raise ForgeError("cannot-undo", cause, fix="Switch back first, with `git checkout -`.")
    branch_tip = rebase.branch and git.resolve_commit(root, f"refs/heads/{rebase.branch}")
    if branch_tip not in ("", rebase.head, git.resolve_commit(root, "HEAD")):
        cause = f"{rebase.branch} moved from {rebase.head[:10]} to {branch_tip[:10]} during the rebase."
        raise ForgeError("cannot-undo", cause, fix="Run `git rebase --quit`, then check out the commit to keep.")


def _create_target(root: Path, original: Snapshot, current: Snapshot, files: dict[str, Entry | None]) -> Snapshot:
    """Return `current` with `files` in its working tree, and the index entries of `original` for those paths."""
    original_index = trees.read_tree(root, original.index_tree)
    return Snapshot(
        original.head,
        trees.create_tree(root, current.index_tree, {path: original_index.get(path) for path in files}),
        trees.create_tree(root, current.working_tree, files),
        IndexFlags(*(sorted({*old, *new}) for old, new in zip(original.flags, current.flags, strict=True))),
    )


def _report_replaced_files(paths: list[str], stash: str, reporter: Reporter) -> None:
    if not paths:
        return
    cause = "These files had a conflict, or changes that do not apply to the old commit. They get their old content."
    fix = f"To see the replaced version of a file, run: git show {stash[:10]}:FILE"
    reporter.report_findings([Finding("edits-not-reapplied", "warning", cause, "\n".join(paths), fix)])


def _restore_index_and_head(root: Path, target: Snapshot, branch_name: str) -> None:
    """Give the index and HEAD their state in `target`, and remove the state of the rebase."""
    run_git_checked(root, "read-tree", "--reset", "-i", target.index_tree)
    reflog_options = ("-m", "forge sync: roll back")
    if branch_name:
        run_git_checked(root, "update-ref", *reflog_options, f"refs/heads/{branch_name}", target.head)
        run_git_checked(root, "symbolic-ref", *reflog_options, "HEAD", f"refs/heads/{branch_name}")
    else:
        run_git_checked(root, "update-ref", *reflog_options, "--no-deref", "HEAD", target.head)
    # This reset only removes CHERRY_PICK_HEAD and MERGE_MSG.
    run_git_checked(root, "reset", "--quiet", "--soft", "HEAD", "--")
    run_git_checked(root, "update-ref", "-d", "REBASE_HEAD")
    run_git_checked(root, "rerere", "clear")
    rebase_directory = branch.find_rebase_directory(root)
    if rebase_directory:
        shutil.rmtree(rebase_directory)
    if git.query(root, "config", "--type=bool", "--get", "core.sparseCheckout") == "true":
        run_git_checked(root, "sparse-checkout", "reapply")
    restore_index_flags(root, target.flags)
    run_git_checked(root, "update-index", "-q", "--refresh")
