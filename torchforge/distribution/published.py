"""Reads `.forge/published.json`, in which the build lists the files that it installed into the checkout."""

import json
from pathlib import Path

from torchforge.runtime.files import read_text_or_empty
from torchforge.runtime.workspace import get_forge_directory


def read_published_files(root: Path) -> list[Path]:
    """Return the files that the last build installed under `root`, or none if the record is missing or corrupt."""
    try:
        record = json.loads(read_text_or_empty(get_forge_directory(root) / "published.json"))
        return [Path(name) for name in record["files"]]
    except KeyError, TypeError, ValueError:
        return []
