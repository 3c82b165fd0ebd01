"""Determine the commit that the user's work starts from."""

import re
from pathlib import Path

from torchforge.backends.state import load_state
from torchforge.common.files import read_text_if_readable
from torchforge.runtime.digest import compute_digest
from torchforge.tools import git
from torchforge.tools.git_upstream import find_fork_point, find_release_commit, is_ancestor
from torchforge.workflows.testing.index_cache import load_index, save_index


def find_branch_start(root: Path) -> str | None:
    """Return the newest ancestor of HEAD that is not the user's work, or None if there is no known one.

    That is the fork point, a later release tag or the commit of the configured wheel. The last two matter on a release
    branch that the clone does not track. The result is cached, because git walks years of history for old branches.
    """
    state = load_state(root, ignore_corrupt=True)
    wheel = state.configuration.wheel if state else None
    wheel_commit = wheel.base if wheel else ""
    references = git.run_command(root, "show-ref", "--head").stdout
    remote_urls = git.run_command(root, "config", "--get-regexp", r"^remote\..*\.url$").stdout
    cache_key = compute_digest(f"{wheel_commit} {remote_urls} {references}")
    index = load_index(root, "branch-start", cache_key)
    if index is None:
        index = {"commit": _compute_branch_start(root, wheel_commit)}
        save_index(root, "branch-start", index, cache_key)
    start: str | None = index["commit"]
    return start


def find_rebase_step_start(root: Path) -> str | None:
    """Return the base of the commit at which a rebase has stopped, or None if no rebase is in progress.

    After `pick`, `edit` or `exec` that commit is HEAD. After a conflict it is still in the working tree.
    """
    result = git.run_command(root, "rev-parse", "--git-path", "rebase-merge", "--git-path", "rebase-apply")
    if not result.ok:
        return None
    merge_directory, apply_directory = (root / path for path in result.stdout.splitlines())
    if (apply_directory / "rebasing").exists():
        return "HEAD"
    onto_commit = read_text_if_readable(merge_directory / "onto").strip()
    if not onto_commit:
        return None
    last_command = read_text_if_readable(merge_directory / "done").strip().rpartition("\n")[2]
    is_committed = bool(re.match(r"(x|exec|b|break)\b", last_command)) or (merge_directory / "amend").exists()
    if is_committed and git.resolve_commit(root, "HEAD") != onto_commit:
        return git.resolve_commit(root, "HEAD^") or "HEAD"
    return "HEAD"


def _compute_branch_start(root: Path, wheel_commit: str) -> str | None:
    if wheel_commit and wheel_commit == git.resolve_commit(root, "HEAD"):
        return wheel_commit
    start = _find_fork_point_or_main(root)
    if start:
        start = find_release_commit(root, start) or start
    is_wheel_on_branch = bool(wheel_commit) and is_ancestor(root, wheel_commit, "HEAD")
    if is_wheel_on_branch and not (start and is_ancestor(root, wheel_commit, start)):
        return wheel_commit
    return start


def _find_fork_point_or_main(root: Path) -> str | None:
    """Return the commit where HEAD forked from upstream or from the local main branch, or None if neither exists."""
    upstream_fork_point = find_fork_point(root)
    if upstream_fork_point:
        return upstream_fork_point
    if not git.resolve_commit(root, "refs/heads/main"):
        return None
    return git.query(root, "merge-base", "HEAD", "refs/heads/main")
