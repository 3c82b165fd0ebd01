import os

import pytest
from support import write_file

from torchforge.runtime.snapshot import FileSnapshot


@pytest.fixture
def recorded_file(tmp_path):
    return write_file(tmp_path / "file", "original")


@pytest.fixture
def snapshot(recorded_file):
    snapshot = FileSnapshot()
    snapshot.record_files([str(recorded_file)])
    return snapshot


def test_file_with_same_content_is_touched_but_not_changed(snapshot, recorded_file):
    os.utime(write_file(recorded_file, "original"), (1, 1))
    assert snapshot.find_touched_files() == [str(recorded_file)]
    assert snapshot.find_changed_files() == []


def test_older_file_with_other_content_is_changed(snapshot, recorded_file):
    os.utime(write_file(recorded_file, "modified"), (1, 1))
    assert snapshot.find_changed_files() == [str(recorded_file)]


def test_file_marked_as_changed_stays_changed_after_removal(snapshot, recorded_file):
    snapshot.mark_as_changed([str(recorded_file)])
    assert snapshot.find_changed_files() == [str(recorded_file)]
    recorded_file.unlink()
    assert snapshot.find_changed_files() == [str(recorded_file)]
