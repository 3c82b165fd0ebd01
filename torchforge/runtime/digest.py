"""Content digests. The launcher imports this module for every compile, so `hashlib` and `json` load on first use."""

from __future__ import annotations

import zlib


def compute_digest(data: bytes | str, length: int = 16) -> str:
    """Return the first `length` hexadecimal digits of the SHA-256 of `data`."""
    import hashlib

    if isinstance(data, str):
        data = data.encode("utf-8", "surrogateescape")
    return hashlib.sha256(data).hexdigest()[:length]


def compute_json_digest(value: object, length: int = 16) -> str:
    """Return the digest of `value` serialized as JSON with sorted keys."""
    import json

    return compute_digest(json.dumps(value, sort_keys=True), length)


def compute_checksum(data: bytes) -> str:
    """Return a 64-bit checksum of `data` in hexadecimal, for code that cannot afford to import `hashlib`."""
    return f"{zlib.crc32(data):08x}{zlib.crc32(data[::-1]):08x}"
