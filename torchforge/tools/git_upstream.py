"""Finds where a branch left upstream's history, which separates upstream's changes from the user's."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from torchforge.runtime import disk_cache
from torchforge.runtime.workspace import get_forge_directory
from torchforge.tools import git

NIGHTLY_SUBJECT = re.compile(r"(?P<day>\d{4}-\d\d-\d\d) nightly release \((?P<main>[0-9a-f]{40,64})\)")
"""Each commit of upstream's `nightly` branch has the files of the commit of main that its subject names."""

_OFFICIAL_URL = r"github\.com[:/]pytorch/pytorch(\.git)?/?$"
_UPSTREAM_BRANCHES = ("main", "nightly", "release")


class UpstreamDrift(NamedTuple):
    """The upstream changes between a wheel's commit and a branch's fork point."""

    commit_count: int = 0
    paths: frozenset[str] = frozenset()
    """The files that those commits changed and the user has not modified since."""


def find_upstream_remote(root: Path) -> str:
    """Return the remote that is most likely PyTorch's repository, or "" if there is no remote."""
    return next(iter(list_upstream_candidates(root)), "")


def list_upstream_candidates(root: Path) -> list[str]:
    """Return the remotes that may be PyTorch's repository, the most likely first.

    Remotes with the official URL exclude all others. Otherwise the one with the newest fetched nightly is first, and
    `upstream` and `origin` win a tie.
    """
    if not git.is_inside_work_tree(root):
        return []
    urls = _read_remote_urls(root)
    official_remotes = [name for name, url in urls.items() if re.search(_OFFICIAL_URL, url)]
    if official_remotes:
        return official_remotes
    remotes = [name for name in dict.fromkeys(("upstream", "origin", *urls)) if name in urls]
    if len(remotes) == 1:
        return remotes
    return sorted(remotes, key=lambda remote: _read_newest_nightly_day(root, remote), reverse=True)


def is_official_remote(root: Path, remote: str) -> bool:
    return bool(re.search(_OFFICIAL_URL, _read_remote_urls(root).get(remote, "")))


def is_ancestor(root: Path, ancestor: str, descendant: str) -> bool:
    """Return whether `ancestor` is reachable from `descendant`. It is not if either commit is missing."""
    return git.run_command(root, "merge-base", "--is-ancestor", ancestor, descendant).ok


def find_release_commit(root: Path, fork_point: str) -> str:
    """Return the newest commit in `fork_point..HEAD` that has a release tag, or "" if there is none."""
    options = ("--no-show-signature", "--topo-order", "--format=%H %D", "--decorate-refs=refs/tags/v[0-9]*.*.*")
    output = git.check_output(root, "log", *options, f"{fork_point}..HEAD", "--")
    match = re.search(r"^(\w+) tag: ", output, re.MULTILINE)
    return match[1] if match else ""


def find_fork_point(root: Path, remote: str = "") -> str:
    """Return the latest ancestor of HEAD that is on an upstream branch of `remote`, or "" if there is none.

    Only main, nightly and the release branches count, because contributors push their branches to the same remote.
    """
    remote = remote or find_upstream_remote(root)
    head = git.resolve_commit(root, "HEAD") if remote else ""
    if not head:
        return ""
    patterns = [f"refs/remotes/{remote}/{branch}" for branch in _UPSTREAM_BRANCHES]
    tips = git.check_output(root, "for-each-ref", "--format=%(objectname)", *patterns).split()
    if not tips:
        return ""
    # Every overlay build asks, and without a commit graph git takes over a second for PyTorch's history.
    cache_path = get_forge_directory(root) / "fork-point"
    key = " ".join([head, *tips])
    fork_point: str = disk_cache.load_entry(cache_path, key) or git.query(root, "merge-base", head, *tips) or ""
    if fork_point and cache_path.parent.is_dir():
        with suppress(OSError):
            disk_cache.save_entry(cache_path, key, fork_point)
    return fork_point


def resolve_main_commit(root: Path, commit: str) -> str:
    """Return the commit of main that the nightly `commit` is a snapshot of. Return any other `commit` unchanged."""
    subject = git.check_output(root, "log", "-1", "--no-show-signature", "--format=%s", commit, "--")
    match = NIGHTLY_SUBJECT.match(subject)
    if not match:
        return commit
    return match["main"]


def count_commits_between(root: Path, first: str, second: str) -> int:
    """Count the commits that only one of `first` and `second` contains. Return 0 if the clone lacks either."""
    if not (git.resolve_commit(root, first) and git.resolve_commit(root, second)):
        return 0
    return int(git.check_output(root, "rev-list", "--count", f"{first}...{second}", "--"))


def list_changed_paths(root: Path, *commits: str) -> set[str]:
    """Return the paths that differ between two `commits`, or between one and the working tree."""
    options = ("--name-only", "--no-renames", "--relative", "--ignore-submodules=dirty", "-z")
    return set(git.split_paths(git.check_output(root, "diff", *options, *commits, "--")))


def compute_upstream_drift(root: Path, base: str) -> UpstreamDrift:
    """Return the upstream changes between `base`, the commit that a wheel was built from, and HEAD's fork point."""
    fork_point = find_fork_point(root)
    if not fork_point or fork_point == base:
        return UpstreamDrift()
    if is_ancestor(root, fork_point, base) and is_ancestor(root, base, "HEAD"):
        # `base` is on a release branch that the clone does not track.
        return UpstreamDrift()
    paths = list_changed_paths(root, base, fork_point)
    if paths:
        paths -= list_changed_paths(root, fork_point)
    commit_count = count_commits_between(root, resolve_main_commit(root, base), resolve_main_commit(root, fork_point))
    return UpstreamDrift(commit_count, frozenset(paths))


def _read_remote_urls(root: Path) -> dict[str, str]:
    config = git.query(root, "config", "--get-regexp", r"^remote\..*\.url$") or ""
    return dict(re.findall(r"^remote\.(.+?)\.url (.*)", config, re.MULTILINE))


def _read_newest_nightly_day(root: Path, remote: str) -> str:
    """Return the ISO date of the last nightly that was fetched from `remote`, or "" if there is none."""
    subject = git.check_output(root, "for-each-ref", "--format=%(subject)", f"refs/remotes/{remote}/nightly")
    match = NIGHTLY_SUBJECT.match(subject)
    return match["day"] if match else ""
