"""Search the later commits of upstream's main branch, as far as the clone has them, for the fix of an error."""

from pathlib import Path

from torchforge.common.errors import Finding
from torchforge.diagnose.catalog import create_finding
from torchforge.diagnose.explain.refinement import Diagnosis
from torchforge.diagnose.investigation import history
from torchforge.diagnose.investigation.error_profile import ErrorProfile, create_error_profile
from torchforge.diagnose.investigation.fix_ranking import ProbableFix, contains_term, rank_fixes, select_build_fixes
from torchforge.tools import git, git_upstream
from torchforge.tools.git_submodules import is_repository

_ABBREVIATED_HASH_LENGTH = 11


def find_upstream_fix(root: Path, diagnosis: Diagnosis) -> Finding | None:
    """Return a note on the search for a fix of `diagnosis`, or None if the error is not one in upstream's code."""
    remote = git_upstream.find_upstream_remote(root)
    upstream = f"refs/remotes/{remote}/main"
    if not remote or not is_repository(root) or not git.resolve_commit(root, upstream):
        return None
    base = _find_upstream_base(root, remote)
    if not base:
        return None
    error = create_error_profile(root, base, diagnosis)
    if error is None or not (error.paths or error.terms) or _is_related_to_local_change(root, base, error):
        return None
    later_commits = history.read_later_commits(root, git_upstream.resolve_main_commit(root, base), upstream)
    build_fixes = select_build_fixes(later_commits)
    fixes = rank_fixes(root, "HEAD", error, build_fixes)
    if fixes:
        return _create_fix_finding(fixes[0], remote)
    if not error.lines:
        return None
    date = history.query_git(root, "for-each-ref", "--format=%(committerdate:short)", upstream) or ""
    return create_finding("upstream-fix-not-found", remote=remote, date=date.strip())


def _find_upstream_base(root: Path, remote: str) -> str:
    """Return the newest ancestor of HEAD that is on a branch or release tag of upstream, or "" if there is none.

    `find_fork_point` takes over a second in a clone with old release branches, whose whole history merge-base walks.
    """
    # git appends `/*` to a pattern without a wildcard, so a single branch needs one.
    published = [f"--remotes={remote}/{branch}" for branch in ("mai[n]", "nightl[y]", "release")]
    output = history.query_git(root, "rev-list", "--boundary", "HEAD", "--not", *published, "--tags=v[0-9]*.*.*", "--")
    if output == "":
        return git.resolve_commit(root, "HEAD")
    boundary = [line[1:] for line in (output or "").split() if line.startswith("-")]
    if len(boundary) > 1:
        boundary = (history.query_git(root, "merge-base", "--independent", *boundary) or "").split()
    return next(iter(boundary), "")


def _is_related_to_local_change(root: Path, base: str, error: ErrorProfile) -> bool:
    """Return whether the user's changes since `base` touch a file or a term of `error`, or cannot be read."""
    patch = history.read_local_patch(root, base)
    if patch is None or not error.paths.isdisjoint(patch):
        return True
    return any(contains_term("\n".join(lines), term) for lines in patch.values() for term in error.terms)


def _create_fix_finding(fix: ProbableFix, remote: str) -> Finding:
    commit = fix.commit.hash[:_ABBREVIATED_HASH_LENGTH]
    command = f"git cherry-pick {commit}"
    if fix.updates_submodule:
        command += " && git submodule update --init --recursive"
    evidence = "\n".join([fix.commit.subject, *(f"- {signal.description}" for signal in fix.signals)])
    return create_finding("upstream-fix", evidence, commit=commit, remote=remote, command=command)
