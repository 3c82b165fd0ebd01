"""Find a git remote and a package index that both have current nightlies."""

from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

from torchforge.common.errors import Finding, ForgeError
from torchforge.common.versions import Version
from torchforge.discovery.python import TargetPython
from torchforge.reporter import Reporter
from torchforge.tools import git, git_upstream
from torchforge.workflows.nightlies.commits import (
    ADD_REMOTE_COMMAND,
    fetch_main_history,
    fetch_nightlies_since,
    fetch_upstream,
    get_main_commits_by_day,
    get_nightly_cuda_versions,
    list_remotes_to_fetch,
)
from torchforge.workflows.nightlies.index import CPU_VARIANT, Nightly, PackageIndex, get_variant_name
from torchforge.workflows.sync.nightly_selection import (
    NightlyQuery,
    find_preferred_nightly,
    list_compatible_variants,
    select_index,
)

# A variant whose build fails has no wheel for a day or two.
_MAX_WHEEL_AGE = timedelta(days=3)
# Upstream's merge bot commits to main, and adds this trailer.
_UPSTREAM_COMMIT_FILTER = ("--committer=pytorchmergebot@", "--grep=^Approved by: ")
_REMOTE_ERROR_KINDS = ("fetch-failed", "remote-outdated")


class SourceRequest(NamedTuple):
    python: TargetPython
    index_url: str | None
    query: NightlyQuery
    cuda_version: Version
    may_rebase: bool


class NightlySource(NamedTuple):
    remote: str
    package_index: PackageIndex


class _IndexCandidate(NamedTuple):
    package_index: PackageIndex
    nightly: Nightly | None


def find_nightly_source(root: Path, request: SourceRequest, requested_remote: str, reporter: Reporter) -> NightlySource:
    """Fetch `requested_remote`, or else each possible upstream remote until one is current, and select the index."""
    errors = []
    for remote in list_remotes_to_fetch(root, requested_remote):
        try:
            fetch_upstream(root, reporter, remote)
            return NightlySource(remote, _select_index_for_remote(root, request, remote, reporter))
        except ForgeError as error:
            if error.findings[0].kind not in _REMOTE_ERROR_KINDS:
                raise
            errors.append(error)
    raise errors[0]


def find_fork_point_on_main(root: Path, remote: str) -> str:
    """Return the fork point of HEAD from `remote`. Raise ForgeError if there is none or it is on a release branch."""
    fork_point = git_upstream.find_fork_point(root, remote)
    if not fork_point:
        cause = f"git finds no commit that HEAD shares with {remote}/main."
        fix = f"In a shallow clone, run `git fetch --unshallow {remote}`. Otherwise pass PyTorch's remote as --remote."
        raise ForgeError("no-upstream", cause, fix=fix)
    is_nightly = git_upstream.resolve_main_commit(root, fork_point) != fork_point
    is_on_main = is_nightly or git_upstream.is_ancestor(root, fork_point, f"refs/remotes/{remote}/main")
    if not is_on_main or git_upstream.find_release_commit(root, fork_point):
        cause = "This branch is based on a release, and nightlies are built from main."
        fix = "Keep the release's wheel: `forge configure --preset wheel` names it. Or move your commits to main first."
        raise ForgeError("not-on-main", cause, fix=fix)
    return fork_point


def _select_index_for_remote(root: Path, request: SourceRequest, remote: str, reporter: Reporter) -> PackageIndex:
    """Return the index for `request`, and fetch the history that its nightly needs. `remote` must be fetched."""
    commits_by_day = get_main_commits_by_day(root, remote)
    if not commits_by_day:
        raise _create_outdated_remote_error(remote, "its nightly branch has no nightly release")
    newest_day, newest_commit = max(commits_by_day.items())
    fetch_main_history(root, remote, newest_commit, reporter)
    fork_point = find_fork_point_on_main(root, remote)
    is_official = git_upstream.is_official_remote(root, remote)
    if not is_official:
        _require_current_main(root, remote, fork_point, newest_commit)

    query = request.query
    # The set of variants changes over time, so an older nightly needs the build matrix of its own time.
    matrix_commit = "" if request.may_rebase else fork_point
    if query.day:
        matrix_commit = git.resolve_commit(root, commits_by_day.get(query.day, "")) or fork_point
    built_versions = get_nightly_cuda_versions(root, remote, matrix_commit)
    index, nightly = _find_best_index(request, built_versions, newest_day)
    newest_wheel = None if is_official else next(index.iter_nightlies(), None)
    if newest_wheel and newest_wheel.day > newest_day:
        evidence = f"its nightly branch ends on {newest_day}, and {index} has torch {newest_wheel.version}"
        raise _create_outdated_remote_error(remote, evidence)
    if request.may_rebase and not query.day and not _is_current(nightly, newest_day):
        _report_outdated_variant(request, built_versions, nightly, newest_day, reporter)
    if nightly and nightly.day < min(commits_by_day):
        fetch_nightlies_since(root, remote, nightly.day, reporter)
    return index


def _require_current_main(root: Path, remote: str, fork_point: str, nightly_commit: str) -> None:
    """Raise ForgeError if main of `remote` lacks upstream commits, which would then count as the user's."""
    if not git_upstream.is_ancestor(root, nightly_commit, f"refs/remotes/{remote}/main"):
        raise _create_outdated_remote_error(remote, f"its main lacks {nightly_commit[:10]} of its last nightly")
    commit = git.check_output(root, "rev-list", "-1", *_UPSTREAM_COMMIT_FILTER, f"{fork_point}..HEAD", "--")
    if commit:
        raise _create_outdated_remote_error(remote, f"its main lacks the upstream commit {commit[:10]} of your branch")


def _create_outdated_remote_error(remote: str, evidence: str) -> ForgeError:
    cause = f"The remote {remote} is behind PyTorch's repository: {evidence}."
    fix = f"If it is a fork, run: {ADD_REMOTE_COMMAND}\nOtherwise update it, or select another remote with --remote."
    return ForgeError("remote-outdated", cause, fix=fix)


def _find_best_index(request: SourceRequest, built_versions: list[Version], newest_day: date) -> _IndexCandidate:
    """Return the index of the nearest variant that has a current nightly, or else that of the newest nightly.

    PyTorch has one index for each variant, and `built_versions` lists a new variant before it has wheels.
    """
    query = request.query
    variants = [query.variant] if query.variant else list_compatible_variants(request.cuda_version, built_versions)
    needs_newest = request.may_rebase and not query.day
    candidates = []
    for variant in variants or [get_variant_name(request.cuda_version)]:
        index = select_index(request.python, request.index_url, variant)
        is_per_variant = bool(index.url) and not index.has_custom_url
        if is_per_variant and needs_newest and built_versions and not variants:
            return _IndexCandidate(index, None)
        nightly = find_preferred_nightly(index, query, request.cuda_version)
        if not is_per_variant or (nightly and not needs_newest) or _is_current(nightly, newest_day):
            return _IndexCandidate(index, nightly)
        candidates.append(_IndexCandidate(index, nightly))
    return max(candidates, key=lambda candidate: candidate.nightly.day if candidate.nightly else date.min)


def _is_current(nightly: Nightly | None, newest_day: date) -> bool:
    return nightly is not None and newest_day - nightly.day <= _MAX_WHEEL_AGE


def _report_outdated_variant(
    request: SourceRequest, built_versions: list[Version], nightly: Nightly | None, newest_day: date, reporter: Reporter
) -> None:
    """Raise ForgeError if upstream no longer builds a variant for `request`. Otherwise warn that `nightly` is old."""
    built_variants = [*map(get_variant_name, built_versions), CPU_VARIANT]
    variant = request.query.variant or get_variant_name(request.cuda_version)
    has_replacement = not request.query.variant and list_compatible_variants(request.cuda_version, built_versions)
    if built_versions and variant not in built_variants and not has_replacement:
        cause = f"PyTorch builds no {variant} nightly. Its variants are {', '.join(built_variants)}."
        fix = (
            f"Run `forge sync --variant {built_variants[0]}`, which needs a driver for that CUDA version, "
            "or build from source with `--preset auto`."
        )
        if nightly:
            fix += f" `--to {nightly.day}` selects the last {nightly.variant} nightly."
        raise ForgeError("variant-discontinued", cause, fix=fix)
    if nightly:
        cause = f"The newest matching wheel is torch {nightly.version}, but upstream's last nightly is of {newest_day}."
        fix = "Select another --variant or --index for a newer one."
        reporter.report_findings([Finding("nightly-too-old", "warning", cause, fix=fix)])
