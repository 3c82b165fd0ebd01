"""Query the state of the user's branch and of the git operation in progress."""

from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from torchforge.common.errors import ForgeError
from torchforge.runtime.files import read_text_or_empty
from torchforge.tools import git
from torchforge.workflows.sync.git_process import get_git_paths
from torchforge.workflows.sync.snapshot import list_unmerged_paths

_REBASE_DIRECTORIES = ("rebase-merge", "rebase-apply")
_OPERATION_BY_STATE_FILE = {
    "MERGE_HEAD": "merge",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
    "BISECT_LOG": "bisect",
}


class _ReflogEntry(NamedTuple):
    commit: str
    message: str


def get_current_branch(root: Path) -> str:
    """Return the name of the current branch, or "" if HEAD is detached."""
    return git.check_output(root, "branch", "--show-current")


def count_commits_after(root: Path, commit: str) -> int:
    """Return the number of non-merge commits in `commit..HEAD`."""
    return int(git.check_output(root, "rev-list", "--count", "--no-merges", f"{commit}..HEAD", "--"))


def has_uncommitted_changes(root: Path) -> bool:
    arguments = ("--no-optional-locks", "status", "--porcelain", "--untracked-files=no", "--ignore-submodules")
    return bool(git.check_output(root, *arguments))


def find_rebase_directory(root: Path) -> Path | None:
    """Return the directory with the state of the rebase in progress, or None if there is none."""
    return next((path for path in get_git_paths(root, *_REBASE_DIRECTORIES) if path.exists()), None)


def is_rebasing(root: Path) -> bool:
    return find_rebase_directory(root) is not None


def read_rebase_state(root: Path, file_name: str) -> str:
    """Return the content of the state file `file_name` of the rebase in progress, or "" if there is none."""
    directory = find_rebase_directory(root)
    return read_text_or_empty(directory / file_name).strip() if directory else ""


def require_no_operation_in_progress(root: Path) -> None:
    """Raise ForgeError unless `root` is a git clone with no unfinished git operation and no conflicts."""
    if not git.resolve_commit(root, "HEAD"):
        raise ForgeError(
            "no-upstream", f"{root} is not a git clone.", fix="Run `forge sync` in a git clone of PyTorch."
        )
    operation = _find_operation_in_progress(root)
    if operation:
        fix = f"Finish it first, with `git {operation} --continue` or `git {operation} --abort`."
        if operation == "bisect":
            fix = "Finish it first, with `git bisect reset`."
        raise ForgeError("unfinished-merge", f"A git {operation} is in progress in {root}.", fix=fix)
    conflicted_files = list_unmerged_paths(root)
    if conflicted_files:
        raise ForgeError(
            "unfinished-merge",
            f"Files in {root} have unresolved conflicts.",
            evidence="\n".join(conflicted_files),
            fix="Resolve the conflicts, and mark the files with `git add`.",
        )


def find_rebase_result(root: Path, branch_name: str, original_head: str, onto: str) -> str:
    """Return the commit that rebasing `original_head` onto `onto` produced, or "" if the reflog lacks it.

    This also finds a rebase that the user finished with git. Both commits must match, because a later `git rebase -i`
    can have the same `onto` and contain work that the sync did not see.
    """
    ref = f"refs/heads/{branch_name}" if branch_name else "HEAD"
    # This fails if the branch has been deleted.
    output = git.run_command(root, "reflog", "show", "--no-show-signature", "--format=%H %gs", ref, "--").stdout
    entries = [_ReflogEntry(*line.split(" ", 1)) for line in output.split("\n") if line]
    for index, (entry, previous_entry) in enumerate(pairwise(entries)):
        if previous_entry.commit != original_head:
            continue
        if branch_name and entry.message.endswith(f" onto {onto}"):
            return entry.commit
        if not branch_name and entry.message.endswith(f"(start): checkout {onto}"):
            return _find_last_rebase_step(entry, reversed(entries[:index]))
    return ""


def _find_last_rebase_step(start: _ReflogEntry, later_entries: Iterable[_ReflogEntry]) -> str:
    """Return the last commit of the rebase that began at `start`. git logs no end of a rebase on a detached HEAD."""
    commit = start.commit
    for entry in later_entries:
        action = entry.message.partition(":")[0]
        if action == "checkout" or action.endswith(("(start)", "(abort)")):
            break
        if action.startswith("rebase"):
            commit = entry.commit
    return commit


def _find_operation_in_progress(root: Path) -> str | None:
    if is_rebasing(root):
        return "rebase"
    state_files = get_git_paths(root, *_OPERATION_BY_STATE_FILE)
    return next((_OPERATION_BY_STATE_FILE[file.name] for file in state_files if file.exists()), None)
