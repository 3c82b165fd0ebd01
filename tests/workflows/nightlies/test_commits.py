from datetime import date

import pytest
from silent_reporter import SilentReporter

from torchforge.common.errors import ForgeError
from torchforge.tools.git_upstream import UpstreamDrift, compute_upstream_drift, find_fork_point, find_upstream_remote
from torchforge.workflows.nightlies.commits import fetch_upstream, get_main_commits_by_day, get_nightly_cuda_versions


def test_nightly_days_map_to_main_commits(upstream, clone):
    remote = fetch_upstream(clone.root, SilentReporter())
    assert get_main_commits_by_day(clone.root, remote) == {
        date(2025, 1, 1): upstream.resolve_revision("main~"),
        date(2025, 1, 2): upstream.resolve_revision("main"),
    }


def test_unfetched_nightly_branch_gives_empty_results(clone):
    assert get_main_commits_by_day(clone.root, "origin") == {}
    assert get_nightly_cuda_versions(clone.root, "origin") == []


def test_cuda_versions_come_from_build_matrix(clone):
    remote = fetch_upstream(clone.root, SilentReporter())
    assert get_nightly_cuda_versions(clone.root, remote) == [(11, 8), (12, 6)]


def test_fetch_from_fork_suggests_adding_upstream(upstream, clone):
    upstream.run_git("branch", "-D", "nightly")
    with pytest.raises(ForgeError) as error:
        fetch_upstream(clone.root, SilentReporter())
    assert "git remote add upstream" in error.value.findings[0].fix


def test_official_remote_is_preferred_regardless_of_name(clone):
    assert find_upstream_remote(clone.root) == "origin"
    clone.run_git("remote", "add", "meta", "git@github.com:pytorch/pytorch.git")
    assert find_upstream_remote(clone.root) == "meta"


def test_upstream_changes_exclude_files_that_user_changed(upstream, clone):
    fetch_upstream(clone.root, SilentReporter())
    clone.commit_files({"b.cpp": "user"})
    clone.run_git("update-ref", "refs/remotes/origin/pushed-user-branch", "HEAD")
    assert find_fork_point(clone.root) == upstream.resolve_revision("main")
    assert compute_upstream_drift(clone.root, "origin/nightly~") == UpstreamDrift(1, frozenset({"a.cpp"}))
    assert compute_upstream_drift(clone.root, "origin/nightly") == UpstreamDrift()


def test_cached_fork_point_follows_head(upstream, clone):
    (clone.root / ".forge").mkdir()
    assert find_fork_point(clone.root) == upstream.resolve_revision("main")
    assert (clone.root / ".forge/fork-point").exists()
    clone.run_git("reset", "--hard", "HEAD~")
    assert find_fork_point(clone.root) == upstream.resolve_revision("main~")
