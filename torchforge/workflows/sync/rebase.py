"""Rebase the user's branch. The record describes the rebase while git runs, so that an interruption can be reverted."""

import shlex
from dataclasses import replace
from pathlib import Path

from torchforge.common.errors import Finding, ForgeError
from torchforge.reporter import Reporter
from torchforge.tools import git
from torchforge.workflows.sync import branch, trees
from torchforge.workflows.sync.collisions import require_no_collisions
from torchforge.workflows.sync.git_process import GitRun, require_no_lock_files, run_git
from torchforge.workflows.sync.record import PendingRebase, SyncRecord, load_record, save_record
from torchforge.workflows.sync.replay_plan import plan_replay
from torchforge.workflows.sync.rollback import roll_back_rebase
from torchforge.workflows.sync.snapshot import (
    Snapshot,
    capture_snapshot,
    clear_index_flags,
    list_unmerged_paths,
    load_snapshot,
    restore_index_flags,
    save_snapshot,
)

# Other branches must not move, so that moving this one back undoes the whole sync.
_REBASE_CONFIG = (
    "rebase.updateRefs=false",
    "rebase.autoSquash=false",
    "rebase.rebaseMerges=false",
    "rebase.missingCommitsCheck=ignore",
)
_CONFLICT_STATUS = 1


def require_no_overwritten_files(root: Path, start: str, onto: str) -> None:
    """Raise ForgeError if rebasing `start..HEAD` onto `onto` would overwrite an untracked or ignored file."""
    head = git.resolve_commit(root, "HEAD")
    changes = [*trees.read_changes(root, head, onto).items()]
    for commit in plan_replay(root, start, head).commits:
        changes += trees.read_changes(root, commit).items()
    # To stash the uncommitted edits, git first checks out HEAD.
    changed_paths = git.split_paths(git.check_output(root, "diff-index", "--name-only", "-z", "HEAD", "--"))
    head_entries = trees.read_tree(root, head)
    changes += [(path, trees.Change(None, head_entries.get(path))) for path in changed_paths]
    require_no_collisions(root, changes, {*trees.read_index(root), *head_entries})


def prepare_rebase(root: Path, start: str, onto: str, backup_ref: str, reporter: Reporter) -> PendingRebase:
    """Check that `start..HEAD` can be rebased onto `onto`, and save the current state as `backup_ref`."""
    branch_name = branch.get_current_branch(root)
    require_no_lock_files(root, branch_name)
    require_no_overwritten_files(root, start, onto)
    with trees.open_temporary_index(root) as index:
        snapshot = capture_snapshot(root, index)
    return PendingRebase(branch_name, snapshot.head, start, onto, save_snapshot(root, snapshot, backup_ref, reporter))


def run_rebase(root: Path, record: SyncRecord, reporter: Reporter, next_step: str) -> SyncRecord:
    """Run the pending rebase of `record`, and reapply the uncommitted edits. Save and return the updated record.

    On a conflict, leave the repository as git does and raise ForgeError. Its fix ends with the text `next_step`. On
    any other failure or an interrupt, restore the previous state.
    """
    rebase = record.pending_rebase
    assert rebase
    snapshot = load_snapshot(root, rebase.head, rebase.stash)
    previous_stash = git.resolve_commit(root, "refs/stash")
    save_record(root, record)
    try:
        _prepare_index_for_autostash(root, snapshot)
        with reporter.start_activity("Rebasing"):
            run = _run_git_rebase(root, rebase)
    except KeyboardInterrupt, ForgeError:
        recover_pending_rebase(root, record, reporter)
        raise
    if rebase.stash:
        next_step += f"\nCommit {rebase.stash[:10]} has your staged and unstaged edits from before the rebase."
    conflicted_files = "\n".join(list_unmerged_paths(root))
    if run.exit_status == _CONFLICT_STATUS and branch.read_rebase_state(root, "stopped-sha"):
        save_record(root, replace(record, pending_rebase=None))
        raise ForgeError(
            "rebase-conflict",
            f"The rebase onto {rebase.onto[:10]} stopped at one of your commits. git restores your uncommitted edits "
            "when it finishes.",
            evidence=conflicted_files or run.output_tail,
            fix=f"Resolve the conflict, `git add` the files and run `git rebase --continue`.\n{next_step}",
        )
    if run.exit_status:
        recover_pending_rebase(root, record, reporter)
        raise ForgeError(
            "rebase-failed",
            f"The rebase onto {rebase.onto[:10]} failed with exit status {run.exit_status}.",
            evidence=run.output_tail,
            fix="Fix the error and run the command again. `forge sync --undo` reverts a partial sync.",
        )
    if rebase.onto == record.onto:
        record = replace(record, rebased_head=git.resolve_commit(root, "HEAD"))
    record = replace(record, pending_rebase=None)
    # git exits with status 0 if it cannot reapply the edits, and adds them to the stash list.
    if conflicted_files or git.resolve_commit(root, "refs/stash") != previous_stash:
        restore_index_flags(root, snapshot.flags)
        save_record(root, record)
        fix = "Resolve the conflict and run `git restore --staged .`." if conflicted_files else "Run `git stash pop`."
        raise ForgeError(
            "rebase-conflict",
            f"The branch is rebased onto {rebase.onto[:10]}, but your uncommitted edits conflict with it. "
            "`git stash list` has a copy of them.",
            evidence=conflicted_files or run.output_tail,
            fix=f"{fix}\n{next_step}",
        )
    _restore_index(root, rebase, snapshot, reporter)
    save_record(root, record)
    return record


def is_incomplete(root: Path, rebase: PendingRebase) -> bool:
    """Return whether the repository is still in the state in which `rebase`, or its rollback, was interrupted."""
    directory = branch.find_rebase_directory(root)
    if directory:
        # git creates the directory, and stashes the edits, before it writes these files.
        expected_state = {"orig-head": rebase.head, "onto": rebase.onto}
        return directory.name == "rebase-merge" and all(
            branch.read_rebase_state(root, name) in ("", commit) for name, commit in expected_state.items()
        )
    if branch.get_current_branch(root) != rebase.branch:
        return False
    head = git.resolve_commit(root, "HEAD")
    if rebase.rollback_stash and head == git.resolve_commit(root, f"{rebase.rollback_stash}^"):
        return True
    return head == rebase.head


def require_no_interrupted_rebase(root: Path) -> None:
    """Raise ForgeError if an interrupted sync or undo may have left uncommitted edits out of the working tree."""
    record = load_record(root)
    rebase = record.pending_rebase if record else None
    if rebase and is_incomplete(root, rebase):
        raise ForgeError(
            "sync-interrupted",
            f"`forge sync` was interrupted while it moved {rebase.branch or 'HEAD'}. "
            f"Commit {(rebase.stash or rebase.head)[:10]} has your commits and uncommitted edits.",
            fix="Run `forge sync --undo` to restore them.",
        )


def recover_pending_rebase(root: Path, record: SyncRecord, reporter: Reporter) -> SyncRecord:
    """Roll back the pending rebase of `record` unless git completed it. Save and return the updated record."""
    rebase = record.pending_rebase
    if not rebase:
        return record
    if is_incomplete(root, rebase):
        return roll_back_rebase(root, record, rebase, reporter)
    rebased_head = branch.find_rebase_result(root, rebase.branch, rebase.head, rebase.onto)
    if rebased_head == git.resolve_commit(root, "HEAD") and not list_unmerged_paths(root):
        require_no_lock_files(root, rebase.branch)
        _restore_index(root, rebase, load_snapshot(root, rebase.head, rebase.stash), reporter)
    record = replace(record, pending_rebase=None)
    save_record(root, record)
    return record


def _prepare_index_for_autostash(root: Path, snapshot: Snapshot) -> None:
    clear_index_flags(root, snapshot.flags)
    if snapshot.index_tree == snapshot.working_tree:
        return
    # git cannot stash a file that still exists after `git rm --cached`.
    unstaged_changes = trees.read_changes(root, snapshot.index_tree, snapshot.working_tree)
    trees.set_entries(root, {path: change.new for path, change in unstaged_changes.items() if not change.old})


def _run_git_rebase(root: Path, rebase: PendingRebase) -> GitRun:
    config_options = [option for setting in _REBASE_CONFIG for option in ("-c", setting)]
    arguments = (*config_options, "rebase", "--merge", "--autostash", "--onto", rebase.onto, rebase.start)
    replay = plan_replay(root, rebase.start, rebase.head)
    if not replay.is_linearized:
        return run_git(root, *arguments)
    todo_list = "".join(f"pick {commit}\n" for commit in replay.commits) or "noop\n"
    with trees.open_input_file(todo_list) as file:
        variables = {"GIT_SEQUENCE_EDITOR": f"cat {shlex.quote(file)} >"}
        return run_git(root, *arguments, "--interactive", "--empty=drop", variables=variables)


def _restore_index(root: Path, rebase: PendingRebase, snapshot: Snapshot, reporter: Reporter) -> None:
    """Stage the changes that were staged in `snapshot`, because git's autostash reapplies them unstaged."""
    staged_changes = trees.read_changes(root, snapshot.head, snapshot.index_tree)
    if staged_changes:
        head_entries = trees.read_tree(root, git.resolve_commit(root, "HEAD"))
        index_entries = trees.read_index(root)
        saved_files = trees.read_tree(root, snapshot.working_tree)
        results = {
            path: trees.merge_entries(root, change.old, head_entries.get(path), change.new)
            for path, change in staged_changes.items()
            # Any other entry was staged by the user since then.
            if index_entries.get(path) in (head_entries.get(path), saved_files.get(path))
        }
        trees.set_entries(root, {path: result.entry for path, result in results.items() if result.is_clean})
        unstaged_paths = [path for path, result in results.items() if not result.is_clean]
        if unstaged_paths:
            cause = "The staged changes to these files do not apply to the new commit, so they are no longer staged."
            fix = f"To see the staged version of a file, run: git show {rebase.stash[:10]}^2:FILE"
            reporter.report_findings([Finding("edits-not-reapplied", "warning", cause, "\n".join(unstaged_paths), fix)])
    restore_index_flags(root, snapshot.flags)
