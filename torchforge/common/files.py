"""Reads files that users edit, and searches directories that may be unreadable."""

from __future__ import annotations

import codecs
from pathlib import Path

from torchforge.common.errors import ForgeError

MAX_TEXT_BYTES = 4 * 2**20


def read_user_text(path: Path) -> str:
    """Decode the user-edited file at `path`, honouring a byte-order mark and normalizing line endings."""
    with path.open("rb") as file:
        data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise ForgeError(
            "file-too-large",
            f"{path} is larger than {MAX_TEXT_BYTES // 2**20} MiB, the limit for a settings or presets file.",
            fix="Check that it is the file you meant, and move it away if it is not.",
        )
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ForgeError(
            "file-encoding", f"{path} is not UTF-8 text (line {line}).", fix="Save it as UTF-8."
        ) from error


def read_text_if_readable(path: Path) -> str:
    """Return the text of an optional file that a search probes, or "" if `path` is missing or unreadable."""
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return ""


def glob_sorted(directory: Path, pattern: str) -> list[Path]:
    """Return the sorted matches of `pattern` in `directory`, or none if it is missing or unreadable."""
    try:
        return sorted(directory.glob(pattern))
    except OSError:
        return []
