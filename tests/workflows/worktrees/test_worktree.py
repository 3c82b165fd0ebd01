import pytest
from support import write_file
from upstream import GitRepository

from torchforge.common.errors import ForgeError
from torchforge.workflows.worktrees.worktree import check_out_commit, copy_working_tree

FIRST_COMMIT_FILES = {".gitignore": "*.o", "unchanged": "original", "modified": "original", "deleted": "original"}


@pytest.fixture
def repository(tmp_path):
    """Two commits that pin different commits of a submodule, uncommitted changes, and settings that affect an index."""
    library = GitRepository.from_files(tmp_path / "my tree/library", {"header": "original"})
    repository = GitRepository.from_files(tmp_path / "my tree", FIRST_COMMIT_FILES)
    library.commit_files({"header": "second"})
    repository.commit_all()
    repository.write_files({"modified": "new", "untracked": "new", "ignored.o": "", "library/header": "uncommitted"})
    (repository.root / "deleted").unlink()
    repository.run_git("update-index", "--assume-unchanged", "modified")
    repository.run_git("config", "core.splitIndex", "true")
    write_file(repository.root / ".git/hooks/post-index-change", '#!/bin/sh\ntouch "$0.ran"\n').chmod(0o755)
    return repository


@pytest.fixture
def destination(tmp_path):
    return tmp_path / "destination"


def read_files(directory, excluded_directory):
    """Return the content of each file under `directory` that is not in a directory named `excluded_directory`."""
    files = [file for file in directory.rglob("*") if file.is_file() and excluded_directory not in file.parts]
    return {str(file.relative_to(directory)): file.read_bytes() for file in files}


def test_copy_has_all_files_except_ignored_ones(repository, destination):
    copy_working_tree(repository.root, destination)
    expected_files = read_files(repository.root, ".git")
    del expected_files["ignored.o"]
    assert read_files(destination, ".git") == expected_files


def test_checkout_rewrites_only_files_that_differ(repository, destination):
    copy_working_tree(repository.root, destination)
    modification_time = (destination / "unchanged").stat().st_mtime_ns
    check_out_commit(repository.root, destination, repository.resolve_revision("HEAD~"))
    expected_files = FIRST_COMMIT_FILES | {"library/header": "original"}
    assert read_files(destination, ".git") == {path: text.encode() for path, text in expected_files.items()}
    assert (destination / "unchanged").stat().st_mtime_ns == modification_time


def test_source_repository_is_not_modified(repository, destination):
    first_commit = repository.resolve_revision("HEAD~")
    initial_files = read_files(repository.root, None)
    copy_working_tree(repository.root, destination)
    check_out_commit(repository.root, destination, first_commit)
    assert read_files(repository.root, None) == initial_files


def test_only_the_owner_can_reach_a_copy(repository, destination):
    destination.mkdir(mode=0o755)
    copy_working_tree(repository.root, destination)
    assert destination.stat().st_mode & 0o777 == 0o700


def test_missing_submodule_commit_is_reported(repository, destination):
    repository.run_git("update-index", "--cacheinfo", f"160000,{'1' * 40},library")
    repository.run_git("commit", "-qm", "Pin a commit that does not exist")
    with pytest.raises(ForgeError, match="needs library at 1111111111"):
        check_out_commit(repository.root, destination, repository.resolve_revision("HEAD"))
