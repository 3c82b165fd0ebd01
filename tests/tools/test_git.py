import pytest
from support import ExampleProject, write_file

from torchforge.common.errors import ForgeError
from torchforge.tools import git


@pytest.fixture
def repository(tmp_path):
    project = ExampleProject(tmp_path, python=None)
    project.run_git("init", "-q")
    write_file(tmp_path / "tracked.txt")
    project.commit_all()
    return tmp_path


def test_query_returns_none_for_no_match(repository):
    assert git.query(repository, "config", "--get", "forge.unset") is None


@pytest.mark.parametrize("function", [git.query, git.check_output])
def test_failure_names_subcommand_and_directory(repository, function):
    with pytest.raises(ForgeError, match=f"`git log` failed in {repository} with exit status 128"):
        function(repository, "log", "no-such-revision")


def test_corrupt_index_is_an_error_and_not_an_empty_list(repository):
    write_file(repository / ".git/index", "corrupt")
    with pytest.raises(ForgeError, match="`git ls-files` failed"):
        git.list_tracked_files(repository)


def test_source_archive_has_no_commits_or_tracked_files(tmp_path):
    assert git.resolve_commit(tmp_path, "HEAD") == ""
    assert git.list_tracked_files(tmp_path) is None
