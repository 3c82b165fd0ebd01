from unittest.mock import Mock

import pytest
from support import write_file

from torchforge.discovery.cache import run_cached_probe


@pytest.fixture(autouse=True)
def cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_reuses_result_until_input_file_changes(tmp_path):
    input_file = write_file(tmp_path / "input", "1")
    probe = Mock(side_effect=["first", "second"])
    assert run_cached_probe("query", [input_file], probe) == "first"
    assert run_cached_probe("query", [input_file], probe) == "first"
    input_file.write_text("22")
    assert run_cached_probe("query", [input_file], probe) == "second"


def test_does_not_cache_falsy_result():
    probe = Mock(side_effect=["", "second"])
    assert run_cached_probe("query", [], probe) == ""
    assert run_cached_probe("query", [], probe) == "second"


def test_runs_probe_when_cache_directory_is_unusable(cache_home):
    write_file(cache_home, "a file in place of the directory")
    assert run_cached_probe("query", [], lambda: "result") == "result"
