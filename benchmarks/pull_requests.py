"""Pull requests as questions for `forge test --for`: given the other files, which test file did the author edit?

The input has a line of JSON for each: {"pr": 1, "files": ["torch/nn/init.py", "test/nn/test_init.py"]}.
"""

import hashlib
import json
from typing import NamedTuple

from torchforge.workflows.testing.changes import is_code, read_changes
from torchforge.workflows.testing.suite import is_test_file

HELD_OUT_PERCENT = 35


class RankingQuery(NamedTuple):
    number: int
    changes: list
    edited_tests: set


def read_splits(path):
    """The part to learn from and the held-out part, each as files by number. A number's hash decides its part."""
    parts = {}, {}
    for line in path.read_text().splitlines():
        entry = json.loads(line)
        share = int(hashlib.sha256(str(entry["pr"]).encode()).hexdigest(), 16) % 100
        parts[share < HELD_OUT_PERCENT][entry["pr"]] = entry["files"]
    return parts


def iter_queries(part, suite, operators):
    """Of those that edit both a test file that the tree has and a file outside the test directory."""
    for number, files in part.items():
        edited_tests = {path for path in files if is_test_file(path) and path in suite.files}
        sources = [path for path in files if not path.startswith("test/")]
        if edited_tests and sources:
            yield RankingQuery(
                number, read_changes(suite.root, list(filter(is_code, sources)), None, operators), edited_tests
            )
