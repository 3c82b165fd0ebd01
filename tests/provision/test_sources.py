"""Which submodules and clones a build needs, and how `forge setup` fetches them."""

import shutil
from dataclasses import replace
from unittest.mock import MagicMock

import pytest
from doctor_fixture import DoctorFixture, create_library, create_toolkit
from support import REPOSITORY, ExampleProject, write_file

from torchforge.provision import sources
from torchforge.workflows.worktrees.worktree import check_out_commit

NCCL_EP_PIN = "third_party/nccl_ep/pin.txt"


def create_repository(directory, submodules=()):
    """Create a repository with two commits, so that a shallow clone can be distinguished from a complete one."""
    repository = ExampleProject(write_file(directory / "LICENSE", directory.name).parent, None)
    repository.run_git("init", "-q")
    repository.commit_all()
    for path, origin in dict(submodules).items():
        repository.run_git("submodule", "add", "-q", origin.root.as_uri(), path)
    repository.commit_all()
    return repository


def list_checked_out_repositories(root):
    return sorted(str(path.parent.relative_to(root)) for path in root.glob("*/**/LICENSE"))


def fetch_missing_clone(plan):
    sources.fetch_clone(plan.checkout.root, sources.find_missing_clone(plan), reporter=MagicMock())


@pytest.fixture(autouse=True)
def _local_git_protocol(monkeypatch):
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")


@pytest.fixture(scope="module")
def toolkit_root(tmp_path_factory):
    return create_toolkit(tmp_path_factory.mktemp("cuda"))


@pytest.fixture
def doctor(tmp_path, toolkit_root):
    return DoctorFixture(tmp_path, toolkit_root)


@pytest.fixture
def superproject(doctor, tmp_path):
    """The checkout of `doctor`, as a fresh clone whose submodules are all empty."""
    leaf = create_repository(tmp_path / "leaf")
    nested_paths = ("external/asmjit", "external/composable_kernel", "external/new_helper")
    parent = create_repository(tmp_path / "parent", dict.fromkeys(nested_paths, leaf))
    submodules = {
        "third_party/fbgemm": parent,
        "third_party/aiter": parent,
        "third_party/oneDNN": leaf,
        "android/libs/fbjni": leaf,
    }
    doctor.declare_options("USE_FBGEMM", "USE_MKLDNN")
    write_file(doctor.root / "cmake/Old.cmake", 'if(DIRECTORY MATCHES "/third_party/ideep/")\nendif()\n')
    checkout = create_repository(doctor.root, submodules)
    checkout.run_git("submodule", "deinit", "-f", "--all")
    shutil.rmtree(doctor.root / ".git/modules")
    return checkout


@pytest.fixture
def nccl_ep_origin(doctor, tmp_path):
    """The repository that the tree's CMake would clone. The checkout of `doctor` pins its last commit."""
    origin = create_repository(tmp_path / "extensions")
    shutil.copytree(REPOSITORY / "examples/tinytorch-2027/cmake", doctor.root / "cmake", dirs_exist_ok=True)
    ExampleProject(doctor.root, None).replace_text(
        "cmake/External/nccl_ep.cmake", "https://example.invalid/nccl-extensions.git", origin.root.as_uri()
    )
    write_file(doctor.root / NCCL_EP_PIN, origin.run_git("rev-parse", "HEAD"))
    doctor.variables |= {
        "USE_NCCL": "1",
        "NCCL_ROOT": create_library(tmp_path / "nccl", "nccl", "2.30.4"),
        "USE_MKLDNN": "0",
    }
    return origin


def test_used_submodules_are_fetched_without_history(doctor, superproject):
    sources.fetch_submodules(doctor.create_plan(), reporter=MagicMock())
    fbgemm = "third_party/fbgemm"
    expected_paths = [fbgemm, f"{fbgemm}/external/asmjit", f"{fbgemm}/external/new_helper", "third_party/oneDNN"]
    assert list_checked_out_repositories(doctor.root) == expected_paths
    for path in expected_paths:
        assert ExampleProject(doctor.root / path, None).run_git("rev-list", "--count", "HEAD") == "1\n"
    assert doctor.has_no_findings()


def test_submodules_that_cmake_only_checks_are_fetched_without_nested_ones(doctor, superproject):
    write_file(doctor.root / "cmake/PreBuildSteps.cmake", 'file(STRINGS ".gitmodules" paths)\n')
    sources.fetch_submodules(doctor.create_plan(USE_FBGEMM=0), reporter=MagicMock())
    expected_paths = ["android/libs/fbjni", "third_party/aiter", "third_party/fbgemm", "third_party/oneDNN"]
    assert list_checked_out_repositories(doctor.root) == expected_paths
    # Nothing is compiled from this submodule, so its commit does not matter.
    ExampleProject(doctor.root / "third_party/aiter", None).commit_all()
    assert doctor.has_no_findings(USE_FBGEMM=0)


def test_submodule_requested_by_overlay_is_fetched_without_other_nested_ones(doctor, superproject):
    paths = ("third_party/aiter", "third_party/aiter/external/asmjit")
    sources.fetch_submodules(replace(doctor.create_plan(), submodules_override=paths), reporter=MagicMock())
    assert list_checked_out_repositories(doctor.root) == list(paths)


def test_worktree_fetches_commit_missing_from_shallow_submodule(doctor, superproject, tmp_path):
    sources.fetch_submodules(doctor.create_plan(USE_FBGEMM=0), reporter=MagicMock())
    leaf = ExampleProject(tmp_path / "leaf", None)
    write_file(leaf.root / "LICENSE", "revised")
    leaf.commit_all()
    leaf_commit = leaf.run_git("rev-parse", "HEAD").strip()
    superproject.run_git("update-index", "--cacheinfo", f"160000,{leaf_commit},third_party/oneDNN")
    superproject.run_git("commit", "-qm", "Update oneDNN")
    check_out_commit(doctor.root, tmp_path / "worktree", superproject.run_git("rev-parse", "HEAD").strip())
    assert (tmp_path / "worktree/third_party/oneDNN/LICENSE").read_text() == "revised"


def test_fetching_clone_resolves_doctor_warning(doctor, nccl_ep_origin):
    assert nccl_ep_origin.root.as_uri() in doctor.expect_single_finding("clone-during-configure", "warning")["cause"]
    fetch_missing_clone(doctor.create_plan())
    assert list_checked_out_repositories(doctor.root) == ["third_party/nccl-extensions"]
    assert doctor.has_no_findings()
    assert sources.find_missing_clone(doctor.create_plan()) is None


def test_build_without_nccl_ep_needs_no_clone(doctor, nccl_ep_origin, tmp_path):
    assert doctor.has_no_findings(USE_NCCL_EP=0)
    assert doctor.has_no_findings(TORCH_CUDA_ARCH_LIST="8.0")
    assert doctor.has_no_findings(NCCL_ROOT=create_library(tmp_path / "older-nccl", "nccl", "2.29.3"))


def test_outdated_clone_is_an_error_until_updated(doctor, nccl_ep_origin):
    fetch_missing_clone(doctor.create_plan())
    write_file(nccl_ep_origin.root / "LICENSE", "revised")
    nccl_ep_origin.commit_all()
    write_file(doctor.root / NCCL_EP_PIN, nccl_ep_origin.run_git("rev-parse", "HEAD"))
    doctor.expect_single_finding("clone-out-of-date", "error")
    fetch_missing_clone(doctor.create_plan())
    assert (doctor.root / "third_party/nccl-extensions/LICENSE").read_text() == "revised"
    assert doctor.has_no_findings()
