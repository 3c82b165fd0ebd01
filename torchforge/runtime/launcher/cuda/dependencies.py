"""Write the depfile from the preprocessor's line markers, which nvcc does without a command that could be run."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from torchforge.runtime.files import read_bytes_or_empty, write_depfile

_FIRST_MARKER = re.compile(rb'# \d+ "(.*)"')
_INCLUDE_MARKER = re.compile(rb'\n# 1 "([^<\n].*)" 1\b')
_ESCAPE_SEQUENCE = re.compile(rb"\\(?:([0-7]{3})|(.))")


def write_dependencies(depfile: str, target: str, preprocessed_paths: Iterable[str]) -> None:
    """Make `target` depend on the source and on each header in any of `preprocessed_paths`."""
    escaped_paths: list[bytes] = []
    for preprocessed_path in preprocessed_paths:
        text = read_bytes_or_empty(preprocessed_path)
        escaped_paths += _FIRST_MARKER.findall(text[: text.find(b"\n")]) + _INCLUDE_MARKER.findall(text)
    paths = [_ESCAPE_SEQUENCE.sub(_decode_escape_sequence, path) for path in dict.fromkeys(escaped_paths)]
    write_depfile(depfile, target, map(os.fsdecode, paths))


def _decode_escape_sequence(match: re.Match[bytes]) -> bytes:
    return bytes([int(match[1], 8)]) if match[1] else match[2]
