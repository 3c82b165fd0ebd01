import pytest
from upstream import GitRepository

from torchforge.common.errors import ForgeError
from torchforge.workflows.worktrees.revisions import find_base_commit


@pytest.fixture
def repository(tmp_path):
    return GitRepository.from_files(tmp_path, {"file": ""})


def test_base_is_head_without_other_branches(repository):
    assert find_base_commit(repository.root, None) == repository.resolve_revision("HEAD")


def test_base_is_release_that_branch_forked_from(repository):
    repository.run_git("tag", "v2.6.0")
    repository.commit_all()
    assert find_base_commit(repository.root, None) == repository.resolve_revision("v2.6.0")


@pytest.mark.parametrize("checkout_options", [["-b", "work"], ["--detach"]])
def test_base_is_latest_fork_point_from_remote_main(repository, checkout_options):
    repository.run_git("tag", "v2.6.0")
    repository.run_git("update-ref", "refs/remotes/origin/main", "HEAD")
    fork_point = repository.commit_files({})
    repository.run_git("update-ref", "refs/remotes/upstream/main", fork_point)
    repository.run_git("checkout", "-q", *checkout_options)
    repository.commit_all()
    repository.run_git("update-ref", "refs/remotes/origin/work", "HEAD")
    assert find_base_commit(repository.root, None) == fork_point


def test_revision_is_not_parsed_as_git_option(repository):
    with pytest.raises(ForgeError, match="'--all' is not a commit"):
        find_base_commit(repository.root, "--all")
