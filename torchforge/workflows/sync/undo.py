"""`forge sync --undo`. It keeps the commits and edits made since the sync, and saves the working tree first."""

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torchforge.common.errors import ForgeError
from torchforge.common.units import format_count
from torchforge.discovery.python import TargetPython, inspect_python
from torchforge.project.project import Project
from torchforge.reporter import CommandOutput
from torchforge.settings.layer import FLAGS_SOURCE, SettingsLayer
from torchforge.tools import git
from torchforge.tools.git_upstream import find_fork_point, is_ancestor
from torchforge.workflows.nightlies.index import PackageIndex, get_pytorch_index_url, parse_nightly
from torchforge.workflows.sync import branch, rebase
from torchforge.workflows.sync.execution import configure_for_wheel
from torchforge.workflows.sync.nightly_selection import select_index
from torchforge.workflows.sync.planning import create_sync_request
from torchforge.workflows.sync.record import (
    BEFORE_SYNC_REF,
    BEFORE_UNDO_REF,
    PendingRebase,
    SyncRecord,
    delete_record,
    require_record,
)
from torchforge.workflows.sync.rollback import roll_back_rebase
from torchforge.workflows.sync.submodules import update_submodules

_FIX_AFTER_CONFLICT = "Then run `forge sync --undo` again."


class _BranchRestore(NamedTuple):
    description: str
    """The predicate of a sentence whose subject is the branch."""
    rebase_to_roll_back: PendingRebase | None = None
    start: str = ""
    """If set, the commits after it are rebased onto `onto`."""
    onto: str = ""

    @property
    def moves_branch(self) -> bool:
        return bool(self.rebase_to_roll_back or self.start)


_NO_BRANCH_CHANGE = _BranchRestore("stays where it is")


class SyncUndo:
    """Restores the branch and the wheel that `.forge/sync.json` records. The constructor changes nothing."""

    def __init__(self, project: Project, index_url: str | None) -> None:
        self._project = project
        self._index_url = index_url
        self._record = require_record(project.root)
        self._python = inspect_python(self._record.python_executable, "the last sync", os.environ)
        self._branch_restore = _plan_branch_restore(project.root, self._record)
        installed_torch = self._python.distributions.get("torch")
        installed_version = installed_torch.version if installed_torch else ""
        self._needs_install = self._record.previous_version not in ("", installed_version)

    def describe_changes(self) -> CommandOutput:
        record = self._record
        wheel_change = "stays as it is"
        if self._needs_install:
            wheel_change = f"torch {record.previous_version} is reinstalled into {record.python_executable}"
        rows = [("Wheel", wheel_change), ("Branch", f"{record.branch or 'HEAD'} {self._branch_restore.description}")]
        document = {
            "version": record.previous_version or None,
            "commit": record.fork_point,
            "branch": record.branch or None,
            "installs": self._needs_install,
            "rebases": self._branch_restore.moves_branch,
        }
        return CommandOutput(document, [rows])

    def apply_changes(self) -> CommandOutput:
        project = self._project
        record = self._record
        if require_record(project.root) != record or _plan_branch_restore(project.root, record) != self._branch_restore:
            cause = "The checkout changed after the undo was planned, so nothing was changed."
            raise ForgeError("sync-plan-outdated", cause, fix="Run `forge sync --undo` again.")
        # The branch is restored first, because the index may no longer have the old nightly.
        self._restore_branch()
        if self._needs_install:
            project.reporter.log_info(f"Installing torch {record.previous_version}.")
            _select_index(record, self._python, self._index_url).install_torch(
                record.previous_version, project.reporter
            )
        delete_record(project.root)
        backend = project.load_backend(ignore_corrupt=True)
        if record.previous_version and backend and backend.get_configured_wheel():
            return configure_for_wheel(
                project, create_sync_request(project, SettingsLayer(FLAGS_SOURCE), record.previous_base)
            )
        return CommandOutput()

    def _restore_branch(self) -> None:
        root = self._project.root
        reporter = self._project.reporter
        record = self._record
        if record.stash:
            reporter.log_info(f"{BEFORE_SYNC_REF} ({record.stash[:10]}) has the edits from before the sync.")
        previous_commits = [git.resolve_commit(root, "HEAD"), record.rebased_head, record.onto]
        restore = self._branch_restore
        if record.pending_rebase:
            record = rebase.recover_pending_rebase(root, record, reporter)
            restore = _plan_branch_restore(root, record)
        if restore.rebase_to_roll_back:
            roll_back_rebase(root, record, restore.rebase_to_roll_back, reporter)
        elif restore.start:
            pending = rebase.prepare_rebase(root, restore.start, restore.onto, BEFORE_UNDO_REF, reporter)
            record = replace(record, is_finished=True, pending_rebase=pending)
            rebase.run_rebase(root, record, reporter, _FIX_AFTER_CONFLICT)
        # An earlier undo may have moved the branch and stopped before this step.
        if branch.get_current_branch(root) == record.branch:
            update_submodules(root, previous_commits, reporter)
        if self._branch_restore.moves_branch:
            reporter.log_info(f"Moved {record.branch or 'HEAD'} back.")


def _plan_branch_restore(root: Path, record: SyncRecord) -> _BranchRestore:
    """Return how to revert the rebase in `record` from the current state of the branch. Raise ForgeError if unsafe."""
    description = f"goes back to {record.previous_head[:10]}"
    if record.pending_rebase and rebase.is_incomplete(root, record.pending_rebase):
        return _BranchRestore(f"{description}: the interrupted rebase is reverted", record.pending_rebase)
    if not record.onto:
        # The sync did not start a rebase, or the rebase has been rolled back.
        return _NO_BRANCH_CHANGE
    sync_rebase = PendingRebase(record.branch, record.previous_head, record.fork_point, record.onto, record.stash)
    if not record.is_finished and branch.is_rebasing(root) and rebase.is_incomplete(root, sync_rebase):
        if not record.is_stash_current:
            autostash = git.resolve_commit(root, branch.read_rebase_state(root, "autostash"))
            sync_rebase = replace(sync_rebase, stash=autostash or record.stash)
        return _BranchRestore(f"{description}: the rebase is aborted", sync_rebase)
    head = git.resolve_commit(root, "HEAD")
    rebased_head = record.rebased_head or branch.find_rebase_result(
        root, record.branch, record.previous_head, record.onto
    )
    if not branch.is_rebasing(root):
        _require_synced_branch(root, record)
        if record.stash and not record.is_finished and head in (record.previous_head, rebased_head):
            # git may not have reapplied the uncommitted edits, or they conflicted.
            return _BranchRestore(f"{description}, with the uncommitted edits it had", sync_rebase)

    branch.require_no_operation_in_progress(root)
    current_fork_point = find_fork_point(root, record.remote)
    if head == record.previous_head or current_fork_point == record.fork_point:
        return _NO_BRANCH_CHANGE
    if current_fork_point != record.onto:
        cause = "The branch has been moved since the last sync, so forge cannot determine which commits to keep."
        fix = f"{BEFORE_SYNC_REF} has the branch as it was. `forge sync --to DATE` moves it to any nightly."
        raise ForgeError("cannot-undo", cause, fix=fix)
    if rebased_head and is_ancestor(root, rebased_head, head):
        new_commit_count = branch.count_commits_after(root, rebased_head)
        if new_commit_count:
            description += f", and keeps the {format_count(new_commit_count, 'commit')} made since"
        return _BranchRestore(description, start=rebased_head, onto=record.previous_head)
    # The commits were amended or reordered after the sync, so the original commits would lose that work.
    description = f"is rebased onto {record.fork_point[:10]}"
    return _BranchRestore(description, start=current_fork_point, onto=record.fork_point)


def _require_synced_branch(root: Path, record: SyncRecord) -> None:
    current_branch = branch.get_current_branch(root)
    if current_branch != record.branch:
        cause = (
            f"The last sync moved {record.branch or 'a detached HEAD'}, "
            f"and you are on {current_branch or 'a detached HEAD'}."
        )
        raise ForgeError("cannot-undo", cause, fix="Switch back to it first.")


def _select_index(record: SyncRecord, python: TargetPython, index_url: str | None) -> PackageIndex:
    """Return the package index that has the torch version in `record`. `index_url` is the value of `--index`."""
    nightly = parse_nightly(record.previous_version)
    if nightly:
        return select_index(python, index_url or record.index_url, nightly.variant)
    index = PackageIndex(python, index_url or "")
    variant = record.previous_version.partition("+")[2]
    if not variant or index.is_user_configured():
        return index
    # PyPI has no release with a local version such as +cpu.
    return PackageIndex(python, get_pytorch_index_url(variant, nightly=False))
