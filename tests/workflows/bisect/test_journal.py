import hashlib
import json

import pytest
from support import write_file

from torchforge.workflows.bisect.journal import BisectJournal

INPUTS = ["good", "bad", {"b": 1, "a": 2}]
STORED_STEP = {
    "commit": "c0ffee",
    "verdict": "bad",
    "reason": "The command exits 1.",
    "built_with": "cpu",
    "status": 1,
    "imports": True,
    "is_nightly": False,
    "seconds": 1.5,
    "log": "/logs/c0ffee.log",
}
STORED_JOURNAL = {
    "format": 1,
    "question": hashlib.sha256(json.dumps(INPUTS).encode()).hexdigest(),
    "steps": [STORED_STEP],
}


def test_journal_keeps_its_stored_format(tmp_path):
    path = write_file(tmp_path / "journal.json", json.dumps(STORED_JOURNAL))
    journal = BisectJournal(tmp_path, INPUTS)
    journal.add_step(journal.steps[0])
    assert json.loads(path.read_text()) == STORED_JOURNAL | {"steps": [STORED_STEP, STORED_STEP]}


@pytest.mark.parametrize("text", ["{", "[]", json.dumps(STORED_JOURNAL | {"question": "other inputs"})])
def test_unusable_journal_is_ignored(tmp_path, text):
    write_file(tmp_path / "journal.json", text)
    assert BisectJournal(tmp_path, INPUTS).steps == []
