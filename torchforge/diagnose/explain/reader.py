"""Decode a log in chunks of bounded size. It is UTF-8, or UTF-16 with a byte-order mark, and may be gzip-compressed."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain

from torchforge.common.errors import ForgeError

CHUNK_SIZE = 1 << 19
MAX_LINE_LENGTH = 1 << 22
"""The number of characters that are read from the start of a line. It must be at least the size of any chunk."""
_GZIP_MAGIC = b"\x1f\x8b"
# Terminals leave bells, backspaces and escapes in logs. The other control characters indicate binary data.
_BINARY_CHARACTERS = [chr(code) for code in range(32) if chr(code) not in "\a\b\t\n\v\f\r\x0f\x1b"]
_MAX_BINARY_FRACTION = 0.05


def split_into_chunks(text: str) -> Iterator[str]:
    return (text[start : start + CHUNK_SIZE] for start in range(0, len(text), CHUNK_SIZE))


def decode_stream(stream: io.BufferedReader) -> Iterator[str]:
    """Return the text of `stream` in chunks. Raise ForgeError if the first chunk is binary data."""
    if stream.peek().startswith(_GZIP_MAGIC):
        byte_chunks = _read_chunks(gzip.GzipFile(fileobj=stream))
    else:
        byte_chunks = _read_chunks(stream)
    first_bytes = next(byte_chunks, b"")
    encoding = "utf-16" if first_bytes.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    text_chunks = codecs.iterdecode(chain([first_bytes], byte_chunks), encoding, errors="replace")
    first_text = next(text_chunks, "")
    if sum(map(first_text.count, _BINARY_CHARACTERS)) > len(first_text) * _MAX_BINARY_FRACTION:
        raise ForgeError(
            "not-a-log",
            "The input is not a text log in UTF-8, or in UTF-16 with a byte-order mark.",
            fix="Pass the output of the build as plain text or as a gzip file. Extract any other archive first.",
        )
    return chain([first_text], text_chunks)


def truncate_long_lines(chunks: Iterable[str]) -> Iterator[str]:
    """Yield `chunks` without the characters that follow the first `MAX_LINE_LENGTH` of a line."""
    line_length = 0
    for chunk in chunks:
        first_line_end = min((offset for offset in map(chunk.find, "\n\r") if offset >= 0), default=len(chunk))
        kept_length = min(first_line_end, max(0, MAX_LINE_LENGTH - line_length))
        yield chunk[:kept_length] + chunk[first_line_end:]
        if first_line_end == len(chunk):
            line_length += len(chunk)
        else:
            line_length = len(chunk) - 1 - max(map(chunk.rfind, "\n\r"))


def _read_chunks(stream: io.BufferedIOBase) -> Iterator[bytes]:
    has_data = False
    try:
        while chunk := stream.read1(CHUNK_SIZE):
            has_data = True
            yield chunk
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        # The log of a killed job is often truncated, and its beginning is still useful.
        if has_data and isinstance(error, EOFError):
            return
        raise ForgeError(
            "log-unreadable", "The gzip file is damaged.", evidence=str(error), fix="Copy or download it again."
        ) from error
