"""Resolve and compare the commits and trees that a workflow operates on."""

from pathlib import Path

from torchforge.common.errors import ForgeError
from torchforge.tools import git

_REMOTE_MAIN_REFS = ("refs/remotes/*/main", "refs/remotes/*/master", "refs/remotes/*/viable/strict")
_LOCAL_MAIN_REFS = ("refs/heads/main", "refs/heads/master")
_RELEASE_REFS = ("refs/remotes/*/release/*", "refs/tags/v[0-9]*")
_ISOLATING_CONFIG = (
    "core.hooksPath=/dev/null",
    "core.sparseCheckout=false",
    "core.splitIndex=false",
    "core.fsmonitor=false",
    "core.untrackedCache=false",
    "core.ignoreStat=false",
    "submodule.recurse=false",
)


def run_isolated_git(directory: Path, *arguments: str, index: Path | None = None) -> str:
    """Call `git.check_output` without the user's hooks and index optimizations, which must not affect another index."""
    return git.check_output(directory, *arguments, index=index, config=_ISOLATING_CONFIG)


def require_commit(root: Path, revision: str) -> str:
    """Return the hash of the commit `revision`. Raise ForgeError if there is no such commit."""
    # Outside a repository, report that rather than an unknown revision.
    run_isolated_git(root, "rev-parse", "--git-dir")
    commit = git.resolve_commit(root, revision)
    if not commit:
        cause = f"'{revision}' is not a commit in {root}."
        raise ForgeError("unknown-revision", cause, fix="Check the spelling, or fetch the commit.")
    return commit


def find_base_commit(root: Path, revision: str | None) -> str:
    """Return the commit `revision` or, if that is None, the commit where HEAD forked from main or from a release.

    The result is HEAD itself if it has no commits that those branches lack.
    """
    if revision is not None:
        return require_commit(root, revision)
    head = require_commit(root, "HEAD")
    main_refs = _list_refs(root, _REMOTE_MAIN_REFS) or _list_refs(root, _LOCAL_MAIN_REFS)
    current_ref = git.query(root, "symbolic-ref", "--quiet", "HEAD")
    upstream_refs = [ref for ref in [*main_refs, *_list_refs(root, _RELEASE_REFS)] if ref != current_ref]
    if not upstream_refs:
        return head
    # `--boundary` also lists the excluded parents of the branch's commits, each with a leading "-".
    commits = run_isolated_git(root, "rev-list", "--boundary", head, "--not", *upstream_refs, "--").split()
    fork_points = [commit.removeprefix("-") for commit in commits if commit.startswith("-")]
    if not fork_points:
        return head
    return run_isolated_git(root, "merge-base", "--independent", *fork_points).split()[0]


def get_commit_subject(root: Path, commit: str) -> str:
    return run_isolated_git(root, "log", "-1", "--no-show-signature", "--format=%s", commit, "--")


def list_changed_paths(root: Path, before: str, after: str) -> list[str]:
    """Return the paths, relative to `root`, that differ between the commits or trees `before` and `after`."""
    output = run_isolated_git(root, "diff-tree", "-r", "--name-only", "--no-renames", "--relative", "-z", before, after)
    return list(filter(None, output.split("\0")))


def list_modified_paths(root: Path, commit: str) -> list[str]:
    """Return the paths, relative to `root`, that differ between `commit` and the working tree, or are untracked."""
    options = ("--name-only", "--no-renames", "--relative", "--ignore-submodules=untracked", "-z")
    output = run_isolated_git(root, "diff", *options, commit, "--")
    return [*filter(None, output.split("\0")), *git.list_untracked_files(root, ())]


def _list_refs(root: Path, patterns: tuple[str, ...]) -> list[str]:
    return run_isolated_git(root, "for-each-ref", "--format=%(refname)", *patterns).split()
