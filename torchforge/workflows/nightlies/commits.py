"""Find the commit of main that each nightly was built from, as recorded by upstream's `nightly` branch."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date
from pathlib import Path

from torchforge.common.errors import Finding, ForgeError
from torchforge.common.files import read_text_if_readable
from torchforge.common.redaction import redact_secrets
from torchforge.common.versions import Version, parse_version
from torchforge.discovery.python import TargetPython
from torchforge.reporter import Reporter
from torchforge.tools import git
from torchforge.tools.git_upstream import (
    NIGHTLY_SUBJECT,
    find_fork_point,
    is_ancestor,
    list_upstream_candidates,
    resolve_main_commit,
)
from torchforge.tools.process import ProcessResult

ADD_REMOTE_COMMAND = "git remote add upstream https://github.com/pytorch/pytorch.git"
_BUILD_MATRIX_SCRIPT = ".github/scripts/generate_binary_build_matrix.py"
_BRANCHES = ("main", "nightly")
_MAX_NIGHTLIES = 1000
_MAX_EVIDENCE_LENGTH = 500
# The limits of what forge fetches into a shallow clone. Main gains about 65 commits a day.
_MAX_SHALLOW_NIGHTLY_DEPTH = 128
_MAIN_DEPTH_INCREMENTS = (64, 256, 1024, 4096, 8192)


def fetch_upstream(root: Path, reporter: Reporter, remote: str = "") -> str:
    """Fetch the branches main and nightly from `remote`, by default the upstream remote, and return its name.

    No local branch moves. A failed fetch is only a warning if the nightly branch has been fetched before. A shallow
    clone gets only the nightlies of the commits that it has.
    """
    remote = list_remotes_to_fetch(root, remote)[0]
    with reporter.start_activity(f"Fetching {remote}"):
        result = _fetch_into_shallow_clone(root, remote) if _is_shallow(root) else _fetch(root, remote, _BRANCHES)
    if result.ok:
        return remote
    cause = f"git could not fetch the branches main and nightly from {remote}."
    evidence = redact_secrets(result.stderr.strip()[-_MAX_EVIDENCE_LENGTH:])
    fix = f"If it needs a password, run `git fetch {remote}` yourself. If it is a fork, run: {ADD_REMOTE_COMMAND}"
    if not git.resolve_commit(root, _get_nightly_ref(remote)):
        raise ForgeError("fetch-failed", cause, evidence=evidence, fix=fix)
    reporter.report_findings([Finding("fetch-failed", "warning", f"{cause} Using the last fetch.", evidence, fix)])
    return remote


def fetch_nightlies_since(root: Path, remote: str, day: date, reporter: Reporter) -> None:
    """In a shallow clone, deepen the nightly branch of `remote` until it reaches `day`."""
    if _is_shallow(root):
        with reporter.start_activity(f"Fetching {remote}"):
            _deepen_nightly_branch(root, remote, lambda oldest_day, _commit: oldest_day <= day)


def fetch_main_history(root: Path, remote: str, commit: str, reporter: Reporter) -> None:
    """In a shallow clone, deepen main of `remote` until it contains `commit` and the fork point of HEAD."""
    main_ref = f"refs/remotes/{remote}/main"
    for increment in _MAIN_DEPTH_INCREMENTS:
        if not _is_shallow(root) or (is_ancestor(root, commit, main_ref) and find_fork_point(root, remote)):
            return
        with reporter.start_activity(f"Fetching the history of {remote}/main"):
            if not _fetch(root, remote, ["main"], _count_commits(root, main_ref) + increment).ok:
                return


def get_main_commits_by_day(root: Path, remote: str) -> dict[date, str]:
    """Return the commit of main for each day's nightly. The result is empty if the branch was never fetched.

    If a day has two nightly commits, this returns the later one. Only the wheel records which it was built from.
    """
    nightly_ref = _get_nightly_ref(remote)
    if not git.resolve_commit(root, nightly_ref):
        return {}
    options = ("--first-parent", "--no-show-signature", f"--max-count={_MAX_NIGHTLIES}", "--format=%s")
    subjects = git.check_output(root, "log", *options, nightly_ref, "--")
    commits: dict[date, str] = {}
    for match in NIGHTLY_SUBJECT.finditer(subjects):
        with suppress(ValueError):
            commits.setdefault(date.fromisoformat(match["day"]), match["main"])
    return commits


def read_installed_version_field(python: TargetPython, name: str) -> str:
    """Return the string `name` from the `torch/version.py` installed in `python`, or "" if either is missing."""
    distribution = python.distributions.get("torch")
    if not distribution:
        return ""
    text = read_text_if_readable(distribution.metadata_directory.parent / "torch/version.py")
    match = re.search(rf"""^{name}\b.*= ['"](.*)['"]$""", text, re.MULTILINE)
    if not match:
        return ""
    return match[1]


def get_installed_commit(root: Path, python: TargetPython) -> str:
    """Return the commit of main that the torch in `python` was built from, or "" if the checkout lacks it."""
    wheel_commit = git.resolve_commit(root, read_installed_version_field(python, "git_version"))
    if not wheel_commit:
        return ""
    return git.resolve_commit(root, resolve_main_commit(root, wheel_commit))


def get_nightly_cuda_versions(root: Path, remote: str, commit: str = "") -> list[Version]:
    """Return the CUDA versions in the build matrix of `commit`, by default the latest nightly, or none without one."""
    result = git.run_command(root, "cat-file", "blob", f"{commit or _get_nightly_ref(remote)}:{_BUILD_MATRIX_SCRIPT}")
    if not result.ok:
        return []
    match = re.search(r"^CUDA_ARCHES\b[^=\n]*= *\[([^\]]*)\]", result.stdout, re.MULTILINE)
    if not match:
        return []
    return [parse_version(text) for text in re.findall(r"[0-9]+\.[0-9]+", match[1])]


def list_remotes_to_fetch(root: Path, requested_remote: str) -> list[str]:
    """Return `requested_remote`, or if it is empty the possible upstream remotes. Raise ForgeError if there is none."""
    if requested_remote:
        remotes = git.check_output(root, "remote").split()
        if requested_remote not in remotes:
            fix = f"Its remotes are: {', '.join(remotes) or 'none'}."
            raise ForgeError("no-upstream", f"The checkout has no remote '{requested_remote}'.", fix=fix)
        return [requested_remote]
    remotes = list_upstream_candidates(root)
    if not remotes:
        cause = f"{root} has no git remote, so forge cannot determine which commits the nightlies were built from."
        raise ForgeError("no-upstream", cause, fix=f"Run: {ADD_REMOTE_COMMAND}")
    return remotes


def _fetch(root: Path, remote: str, branches: Iterable[str], depth: int = 0) -> ProcessResult:
    """Fetch `branches`. Only they get `depth`, whereas `git fetch --deepen` would deepen every shallow branch."""
    options = ["--quiet", "--no-tags", "--no-recurse-submodules"]
    if depth:
        options.append(f"--depth={depth}")
    refspecs = [f"+refs/heads/{branch}:refs/remotes/{remote}/{branch}" for branch in branches]
    return git.run_command(root, "fetch", *options, "--", remote, *refspecs)


def _fetch_into_shallow_clone(root: Path, remote: str) -> ProcessResult:
    for branch in _BRANCHES:
        # Without a depth, the first fetch of a branch downloads its whole history. Later ones download the new commits.
        is_fetched = bool(git.resolve_commit(root, f"refs/remotes/{remote}/{branch}"))
        result = _fetch(root, remote, [branch], depth=0 if is_fetched else 1)
        if not result.ok:
            return result
    _deepen_nightly_branch(root, remote, lambda _day, commit: not git.resolve_commit(root, f"{commit}^"))
    return result


def _deepen_nightly_branch(root: Path, remote: str, is_old_enough: Callable[[date, str], bool]) -> None:
    """Double the depth of the nightly branch until `is_old_enough` accepts its oldest day and that day's commit."""
    depth = 0
    while (commit_count := _count_commits(root, _get_nightly_ref(remote))) >= depth:
        commits_by_day = get_main_commits_by_day(root, remote)
        depth = 2 * commit_count
        if not commits_by_day or is_old_enough(*min(commits_by_day.items())):
            return
        if commit_count >= _MAX_SHALLOW_NIGHTLY_DEPTH or not _fetch(root, remote, ["nightly"], depth).ok:
            return


def _is_shallow(root: Path) -> bool:
    return git.check_output(root, "rev-parse", "--is-shallow-repository") == "true"


def _count_commits(root: Path, ref: str) -> int:
    return int(git.check_output(root, "rev-list", "--count", "--first-parent", ref, "--"))


def _get_nightly_ref(remote: str) -> str:
    return f"refs/remotes/{remote}/nightly"
