import json

import pytest
from support import write_file

from torchforge.workflows.sync.record import load_record, save_record

STORED_RECORD = {
    "format": 1,
    "python": "/env/bin/python",
    "version": "2.7.0.dev20250101+cpu",
    "base": "base-commit",
    "index": "file:///index",
    "branch": "work",
    "head": "head-commit",
    "remote": "origin",
    "fork": "fork-commit",
    "stash": "stash-commit",
    "onto": "onto-commit",
    "is_finished": True,
}


def test_format_1_keeps_all_values_when_saved_again(tmp_path):
    path = write_file(tmp_path / ".forge/sync.json", json.dumps(STORED_RECORD))
    record = load_record(tmp_path)
    assert (record.previous_head, record.fork_point) == ("head-commit", "fork-commit")
    path.unlink()
    save_record(tmp_path, record)
    assert json.loads(path.read_text()) == STORED_RECORD | {"format": 2, "rebased_head": ""}


@pytest.mark.parametrize(
    "document",
    [
        [],
        {"format": 1},
        STORED_RECORD | {"head": 1},
        STORED_RECORD | {"other": ""},
        STORED_RECORD | {"pending_rebase": {"head": ""}},
    ],
)
def test_corrupt_record_is_ignored(tmp_path, document):
    write_file(tmp_path / ".forge/sync.json", json.dumps(document))
    assert load_record(tmp_path) is None
