"""Versions as tuples of numbers, which is all that toolkits and libraries need."""

from __future__ import annotations

import re

Version = tuple[int, ...]


def parse_version(text: str) -> Version:
    """Return the first dotted number in `text`, such as (2, 6, 0) for `2.6.0a0`, or () if there is none."""
    match = re.search(r"[0-9]{1,9}(?:\.[0-9]{1,9})*", text)
    if not match:
        return ()
    return tuple(int(component) for component in match.group().split("."))


def format_version(version: Version) -> str:
    return ".".join(map(str, version))


def exceeds_series(version: Version, max_series: Version) -> bool:
    """Return whether `version` is later than `max_series`. 12.3.1 does not exceed 12.3, and nothing exceeds ()."""
    return version[: len(max_series)] > max_series
