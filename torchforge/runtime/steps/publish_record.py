"""`.forge/published.json`: the files that the publish step has installed into the checkout.

It is JSON and not a disk cache, because uninstalling has to read the file lists that any version of forge wrote.
"""

from __future__ import annotations

import json
import os
from collections import namedtuple

from torchforge.runtime.files import read_text_or_empty, write_atomically

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FORMAT_VERSION = 1

InstalledCopy = namedtuple("InstalledCopy", ["source", "source_signature", "output_signature", "digest"])
"""A file that CMake's install copied. `output_signature` and `digest` are those of the copy."""


def read_record_json(path: str, root: str) -> dict[str, Any]:
    """Return the JSON object in `path` with all its keys present. Its lists are empty if it is missing or corrupt."""
    empty_record: dict[str, Any] = {
        "format": _FORMAT_VERSION,
        "root": root,
        "files": [],
        "seen": {},
        "installed_as": {},
        "copies": {},
        "code": "",
    }
    try:
        record = json.loads(read_text_or_empty(path))
    except ValueError:
        return empty_record
    if not isinstance(record, dict) or record.get("format") != _FORMAT_VERSION or not {"root", "files"} <= set(record):
        return empty_record
    if record["root"] == root:
        return {**empty_record, **record}
    # The checkout was moved or copied. The recorded paths are those of the original, which must not be modified.
    relocated_files = [os.path.join(root, os.path.relpath(file, record["root"])) for file in record["files"]]
    return {**empty_record, "files": relocated_files}


class PublishRecord:
    def __init__(self, root: str) -> None:
        """Load the record of the checkout at `root`."""
        self.path = os.path.join(root, ".forge", "published.json")
        self._root = root
        record = read_record_json(self.path, root)
        self.output_files: list[str] = record["files"]
        """The installed files in directories that hold only build outputs, which are always safe to remove."""
        self.copies = {path: InstalledCopy(*fields) for path, fields in record["copies"].items()}
        """The copied files, by installed path."""
        self.hard_links: dict[str, str] = record["installed_as"]
        """The installed path of each library that is published as a hard link, by its path in the build directory."""
        self.script_signatures: dict[str, str] = record["seen"]
        """The signatures of `configure.stamp` and of the scripts that the install runs."""
        self.logic_digest: str = record["code"]
        """The `InstallRules.logic_digest` of the last install."""

    def save_to_disk(self) -> None:
        record = {
            "format": _FORMAT_VERSION,
            "root": self._root,
            "files": self.output_files,
            "seen": self.script_signatures,
            "installed_as": self.hard_links,
            "copies": self.copies,
            "code": self.logic_digest,
        }
        write_atomically(self.path, json.dumps(record))
