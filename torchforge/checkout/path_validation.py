"""Rejects paths that contain characters which the build tools cannot handle."""

import re
from pathlib import Path

from torchforge.common.errors import Finding

_REASONS_BY_PATTERN = {
    r'[;"\\\[\]*?<>]|\$[{(]': "which CMake reads as syntax",
    r"[|^`\x00-\x1f\x7f]": "which ninja cannot read in a file name",
    r":": "which separates the directories of a search path",
    r",": "which separates linker arguments",
    r"[\ud800-\udfff]": "a byte that is not UTF-8",
}


def check_path_characters(path: Path, subject: str, fix: str) -> Finding | None:
    """Return an error if `path` has an unsupported character. `subject` starts the message: "The checkout's"."""
    for pattern, reason in _REASONS_BY_PATTERN.items():
        match = re.search(pattern, str(path))
        if match:
            cause = f"{subject} path has {match[0]!a} in it, {reason}."
            return Finding("unusable-path", "error", cause, evidence=ascii(str(path)), fix=fix)
    return None
