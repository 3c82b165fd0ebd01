import pytest

from torchforge.workflows.testing.by_change import SelectionLimits, plan_tests_for_changes
from torchforge.workflows.testing.change_set import ChangeSet
from torchforge.workflows.testing.suite import SuiteIndex


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(directory))
    return directory


def select_fade_tests(repository):
    """Select tests in a way that uses the indexes of the suite, of the history and of the operators."""
    change_set = ChangeSet(["aten/src/ATen/native/Fade.cpp"])
    return plan_tests_for_changes(repository.root, change_set, None, SelectionLimits()).files


def test_cached_indexes_give_same_selection(repository):
    expected_files = select_fade_tests(repository)
    assert select_fade_tests(repository) == expected_files


def test_corrupt_indexes_are_rebuilt(repository, cache_directory):
    expected_files = select_fade_tests(repository)
    index_files = [file for file in cache_directory.rglob("*") if file.is_file()]
    assert index_files
    for file in index_files:
        file.write_bytes(file.read_bytes()[:-9])
    assert select_fade_tests(repository) == expected_files


def test_suite_index_follows_edits(repository):
    assert "tests fade" not in select_fade_tests(repository).get("test/test_binary.py", "")
    repository.write_files({"test/test_binary.py": "def test_fade_twice(): ..."})
    assert "tests fade" in select_fade_tests(repository)["test/test_binary.py"]


def test_identifier_index_follows_edits(repository):
    assert SuiteIndex(repository.root).find_files_with_identifier("make_fallback") == ["test/test_planner.py"]
    repository.write_files({"test/test_planner.py": "", "test/test_new.py": "make_fallback()"})
    assert SuiteIndex(repository.root).find_files_with_identifier("make_fallback") == ["test/test_new.py"]


def test_selection_writes_nothing_to_checkout(repository):
    select_fade_tests(repository)
    assert repository.run_git("status", "--porcelain", "--ignored") == ""
