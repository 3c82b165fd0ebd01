"""Run the git commands that modify a repository.

An interrupt lets them remove their lock files, and they never outlive forge. `git.run_command` guarantees neither.
"""

import os
import time
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from torchforge.common.errors import ForgeError
from torchforge.common.redaction import redact_secrets
from torchforge.tools import git, process
from torchforge.workflows.sync.record import BEFORE_SYNC_REF, BEFORE_UNDO_REF

_MAX_EVIDENCE_LINES = 8
_LOCKABLE_FILES = (
    "index",
    "HEAD",
    "ORIG_HEAD",
    "REBASE_HEAD",
    "CHERRY_PICK_HEAD",
    "AUTO_MERGE",
    "MERGE_MSG",
    "packed-refs",
    "refs/stash",
    BEFORE_SYNC_REF,
    BEFORE_UNDO_REF,
)
# An editor's background `git status` locks the index briefly.
_LOCK_TIMEOUT_SECONDS = 2.0
_LOCK_POLL_SECONDS = 0.05


class GitRun(NamedTuple):
    exit_status: int
    output_tail: str


def run_git(root: Path, *arguments: str, variables: Mapping[str, str] | None = None) -> GitRun:
    """Run git in `root` with the extra environment `variables`. It never recurses into submodules."""
    lines: list[str] = []
    command = ["git", "-c", "submodule.recurse=false", *arguments]
    exit_status = process.run_streamed(command, lines.append, cwd=root, env={**os.environ, **(variables or {})})
    nonblank_lines = [line for line in lines if line.strip()]
    return GitRun(exit_status, redact_secrets("\n".join(nonblank_lines[-_MAX_EVIDENCE_LINES:])))


def run_git_checked(root: Path, *arguments: str, index: Path | None = None) -> None:
    """Run git in `root`, and raise ForgeError if it fails. `index` replaces the repository's index file."""
    run = run_git(root, *arguments, variables={"GIT_INDEX_FILE": str(index)} if index else None)
    if run.exit_status:
        cause = f"`git {arguments[0]}` failed in {root} with exit status {run.exit_status}."
        raise ForgeError("git-failed", cause, evidence=run.output_tail, fix="Fix that error and run the command again.")


@cache
def get_git_paths(root: Path, *names: str) -> Sequence[Path]:
    """Return the path of each of `names` in the git directory, which is not `root/.git` in a linked worktree."""
    options = [option for name in names for option in ("--git-path", name)]
    return [root / path for path in git.check_output(root, "rev-parse", *options).split("\n")]


def require_no_lock_files(root: Path, branch_name: str) -> None:
    """Raise ForgeError if a lock file would make git fail partway through moving the branch `branch_name`."""
    names = (*_LOCKABLE_FILES, f"refs/heads/{branch_name}")
    paths = get_git_paths(root, *(f"{name}.lock" for name in names))
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while lock_files := [str(path) for path in paths if path.exists()]:
        if time.monotonic() >= deadline:
            raise ForgeError(
                "git-locked",
                "The repository has lock files of a git process that is still running or was killed.",
                evidence="\n".join(lock_files),
                fix="Wait for that process, or delete the files if there is none. Then run the command again.",
            )
        time.sleep(_LOCK_POLL_SECONDS)
