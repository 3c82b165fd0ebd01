"""Which remote, index and nightly a sync selects, with real git remotes and a stub of the index's listing."""

from datetime import date
from types import SimpleNamespace

import pytest
from silent_reporter import SilentReporter
from sync_driver import STUB_PYTHON
from upstream import GitRepository

from torchforge.common.errors import ForgeError
from torchforge.workflows.nightlies.index import INDEX_VARIABLE, PackageIndex, parse_nightly
from torchforge.workflows.sync import planning
from torchforge.workflows.sync.nightly_selection import NightlyQuery

BUILD_MATRIX_SCRIPT = ".github/scripts/generate_binary_build_matrix.py"
DAYS = [date(2026, 11, 1), date(2026, 11, 2), date(2026, 12, 30), date(2026, 12, 31)]


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    """A repository with a nightly for each of `DAYS`. The first two are built for CUDA 12.6 too."""
    repository = GitRepository.from_files(tmp_path_factory.mktemp("upstream"), {})
    for day in DAYS:
        cuda_versions = ["12.6", "13.2"] if day.month == 11 else ["13.2", "13.4"]
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GIT_COMMITTER_DATE", f"{day}T00:00:00Z")
            repository.commit_files({BUILD_MATRIX_SCRIPT: f"CUDA_ARCHES = {cuda_versions}\n", "day": str(day)})
            repository.create_nightly_commit(day)
            repository.commit_files({"day": f"after {day}"})
    return repository


@pytest.fixture(autouse=True)
def wheel_days(monkeypatch):
    """The days that have a wheel, by variant. PyTorch's index for a variant lists that variant, and any other all."""
    days_by_variant = {"cpu": DAYS, "cu126": DAYS[:2], "cu132": DAYS}

    def iter_nightlies(index):
        variants = days_by_variant if index.has_custom_url else [index.url.rpartition("/")[2]]
        versions = [f"2.17.0.dev{day:%Y%m%d}+{name}" for name in variants for day in days_by_variant.get(name, ())]
        return map(parse_nightly, sorted(versions, reverse=True))

    monkeypatch.delenv(INDEX_VARIABLE, raising=False)
    monkeypatch.setattr(PackageIndex, "iter_nightlies", iter_nightlies)
    monkeypatch.setattr(PackageIndex, "is_user_configured", lambda index: bool(index.url))
    monkeypatch.setattr(planning, "select_cuda_version", lambda inputs, _query: inputs.cuda_version)
    return days_by_variant


@pytest.fixture
def clone(upstream, tmp_path):
    return GitRepository.from_clone(upstream, tmp_path / "clone")


@pytest.fixture
def fork(upstream, tmp_path):
    """A fork of `upstream` whose branches main and nightly end in November."""
    repository = GitRepository.from_clone(upstream, tmp_path / "fork")
    repository.run_git("branch", "nightly", "origin/nightly~2")
    repository.run_git("reset", "-q", "--hard", "main~4")
    return repository


def plan_sync(clone, cuda_version=(), index_url=None, **query):
    project = SimpleNamespace(root=clone.root, reporter=SilentReporter())
    inputs = SimpleNamespace(python=STUB_PYTHON, cuda_version=cuda_version)
    return planning.plan_sync(project, inputs, NightlyQuery(**query), index_url=index_url, remote="", may_rebase=True)


def get_planning_error(clone, *arguments, **query):
    with pytest.raises(ForgeError) as error:
        plan_sync(clone, *arguments, **query)
    return error.value.findings[0]


@pytest.mark.parametrize("index_url", [None, "file:///index"])
def test_discontinued_cuda_version_is_rejected(clone, index_url):
    finding = get_planning_error(clone, (12, 8), index_url)
    assert finding.kind == "variant-discontinued"
    assert "cu132, cu134, cpu" in finding.cause


def test_explicit_day_selects_discontinued_variant(clone):
    assert plan_sync(clone, (12, 8), day=DAYS[1]).nightly.version == "2.17.0.dev20261102+cu126"


def test_variant_without_wheels_is_skipped(clone):
    assert plan_sync(clone, (13, 4)).nightly.version == "2.17.0.dev20261231+cu132"


def test_index_with_current_wheel_overrides_build_matrix(clone, wheel_days):
    wheel_days["cu126"] = DAYS
    assert plan_sync(clone, (12, 6), "file:///index").nightly.version == "2.17.0.dev20261231+cu126"


@pytest.mark.parametrize(("published_days", "head"), [(DAYS[:2], "main"), (DAYS[:3], "main~")])
def test_branch_does_not_move_back_to_older_nightly(clone, wheel_days, published_days, head):
    wheel_days["cpu"] = published_days
    clone.run_git("reset", "-q", "--hard", head)
    finding = get_planning_error(clone)
    assert finding.kind == "nightly-too-old"
    assert f"--to {published_days[-1]}" in finding.fix


def test_outdated_fork_is_rejected(clone, fork):
    clone.run_git("remote", "set-url", "origin", fork.root)
    finding = get_planning_error(clone)
    assert finding.kind == "remote-outdated"
    assert "git remote add upstream" in finding.fix


def test_upstream_commits_in_branch_reveal_outdated_fork(clone, fork, wheel_days, monkeypatch):
    wheel_days["cpu"] = DAYS[:2]
    clone.run_git("remote", "set-url", "origin", fork.root)
    monkeypatch.setenv("GIT_COMMITTER_EMAIL", "pytorchmergebot@users.noreply.github.com")
    clone.run_git("commit", "-q", "--allow-empty", "-m", "Fix\n\nApproved by: someone")
    assert get_planning_error(clone).kind == "remote-outdated"


def test_current_remote_replaces_outdated_fork(upstream, fork, tmp_path):
    clone = GitRepository.from_clone(fork, tmp_path / "clone")
    clone.run_git("pull", "-q", "--ff-only", upstream.root, "main")
    clone.run_git("remote", "add", "mirror", upstream.root)
    clone.commit_files({"user": "user"})
    plan = plan_sync(clone)
    assert (plan.remote, plan.nightly.day) == ("mirror", DAYS[-1])
    assert planning.describe_plan(plan).document["own_commits"] == 1


@pytest.mark.parametrize(("day", "main_revision", "snapshot_count"), [(None, "main~1", 1), (DAYS[2], "main~3", 2)])
def test_shallow_clone_fetches_only_required_nightlies(upstream, tmp_path, day, main_revision, snapshot_count):
    clone = GitRepository.from_clone(upstream, tmp_path / "clone", "--no-local", "--depth=1")
    plan = plan_sync(clone, day=day)
    assert plan.commit == upstream.resolve_revision(main_revision)
    assert int(clone.run_git("rev-list", "--count", "origin/nightly")) == snapshot_count
