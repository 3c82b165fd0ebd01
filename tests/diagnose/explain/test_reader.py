"""The reader and the cleanup, on any text, encoding and chunking."""

import gzip
import io
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchforge.common.errors import ForgeError
from torchforge.diagnose.explain import explain_stream, explain_text, reader
from torchforge.diagnose.explain.cleanup import clean_chunks
from torchforge.diagnose.explain.patterns import normalize_text
from torchforge.diagnose.explain.reader import CHUNK_SIZE, decode_stream, truncate_long_lines

FEWER_EXAMPLES = settings(derandomize=True, max_examples=60, deadline=None, database=None)
PRINTABLE_TEXT = st.text(st.characters(exclude_categories=["Cc", "Cs", "Cf"]) | st.sampled_from("\n\r\t"))
DISK_FULL_LINE = "ld: final link failed: No space left on device\n"


class UnseekableStream(io.RawIOBase):
    """A stream that returns at most `size` bytes at a time."""

    def __init__(self, data, size):
        self.data = io.BytesIO(data)
        self.size = size

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.data.readinto(memoryview(buffer)[: self.size])


def open_stream(data, size=4096):
    return io.BufferedReader(UnseekableStream(data, size))


@FEWER_EXAMPLES
@given(PRINTABLE_TEXT, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.booleans(), st.integers(32, 99))
def test_decodes_any_encoding_compression_and_chunk_size(text, encoding, is_compressed, size):
    data = f"log: {text}".encode(encoding)
    if is_compressed:
        data = gzip.compress(data)
    assert "".join(decode_stream(open_stream(data, size))) == f"log: {text}"


@FEWER_EXAMPLES
@given(st.sampled_from([b"", b"\x1f\x8b", b"\xff\xfe", b"error: "]), st.binary(max_size=300))
def test_arbitrary_bytes_give_findings_or_forge_error(start, rest):
    try:
        outcome = {finding.severity for finding in explain_stream(open_stream(start + rest))}
    except ForgeError as error:
        outcome = {error.findings[0].kind}
    assert outcome <= {"error", "not-a-log", "log-unreadable"}


@FEWER_EXAMPLES
@given(PRINTABLE_TEXT, PRINTABLE_TEXT)
def test_finds_error_in_arbitrary_surrounding_text(before, after):
    assert explain_text(f"{before}\n{DISK_FULL_LINE}{after}")[0].kind == "disk-full"


@FEWER_EXAMPLES
@given(st.lists(st.sampled_from(["a", "\r", "\n", "\x1b[0m", "#3 1.20 ", " "])).map("".join), st.integers(1, 9))
def test_cleanup_does_not_depend_on_chunking(text, size):
    chunks = [text[start : start + size] for start in range(0, len(text), size)]
    assert "".join(clean_chunks(chunks)) == "".join(clean_chunks([text]))


@FEWER_EXAMPLES
@given(st.text())
def test_normalization_preserves_offsets(text):
    assert len(normalize_text(text)) == len(text)


@pytest.mark.parametrize(
    "start",
    [b"\x7fELF", b"PK\x03\x04", b"", gzip.compress(b"\x7fELF" + bytes(9000))],
    ids=["elf", "zip", "noise", "gzip"],
)
def test_rejects_binary_file_after_first_chunk(start):
    stream = open_stream(start + random.Random(0).randbytes(1 << 20))
    with pytest.raises(ForgeError, match="not a text log"):
        explain_stream(stream)
    assert stream.raw.data.tell() <= CHUNK_SIZE


def test_utf16_requires_byte_order_mark():
    assert explain_stream(open_stream(f"\ufeff{DISK_FULL_LINE}".encode("utf-16-be")))[0].kind == "disk-full"
    with pytest.raises(ForgeError, match="byte-order mark"):
        explain_stream(open_stream(DISK_FULL_LINE.encode("utf-16-le")))


def test_gzip_members_are_joined_and_padding_is_ignored():
    data = gzip.compress(b"one\n") + gzip.compress(b"two\n") + bytes(50)
    assert "".join(decode_stream(open_stream(data))) == "one\ntwo\n"


def test_reads_beginning_of_truncated_gzip():
    data = gzip.compress((DISK_FULL_LINE + "".join(f"line {number}\n" for number in range(5000))).encode())
    assert explain_stream(open_stream(data[: len(data) // 2]))[0].kind == "disk-full"


@pytest.mark.parametrize("data", [b"\x1f\x8b", b"\x1f\x8b" + b"not gzip at all"])
def test_rejects_damaged_gzip(data):
    with pytest.raises(ForgeError, match="damaged"):
        explain_stream(open_stream(data))


def test_decompresses_gzip_in_bounded_chunks():
    sizes = [len(chunk) for chunk in decode_stream(open_stream(gzip.compress(b"a" * 8 * CHUNK_SIZE), CHUNK_SIZE))]
    assert sum(sizes) == 8 * CHUNK_SIZE
    assert max(sizes) <= 2 * CHUNK_SIZE


@FEWER_EXAMPLES
@given(st.lists(st.sampled_from(["a", "bcdefgh", "\r", "\n"]), max_size=40).map("".join), st.integers(1, 9))
def test_truncates_each_line_to_the_limit(text, size):
    chunks = [text[start : start + size] for start in range(0, len(text), size)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "MAX_LINE_LENGTH", 9)
        assert "".join(truncate_long_lines(chunks)) == re.sub(r"([a-h]{9})[a-h]+", r"\1", text)


def test_skips_only_the_excess_of_a_long_line(monkeypatch):
    monkeypatch.setattr(reader, "MAX_LINE_LENGTH", CHUNK_SIZE)
    long_line = "x" * 3 * CHUNK_SIZE
    assert explain_text(f"{long_line} {DISK_FULL_LINE}") == []
    assert explain_text(f"{long_line}\n{DISK_FULL_LINE}")[0].kind == "disk-full"


def test_cleanup_does_not_treat_backtrace_frames_as_docker_prefixes():
    frames = "#5  0x00007f in f ()\n#10 0x00007f in g ()"
    assert "".join(clean_chunks([frames])) == f"\n{frames}"


@pytest.mark.parametrize(
    "log",
    [
        r"op.cpp:3:9: error: \u2018moon\u2019 is not a member of \u2018at\u2019",
        r"RuntimeError: Error building extension 'op': b'[1/2] c++ -c op.cpp\nFAILED: op.o \n"
        r"op.cpp:3:9: error: \xe2\x80\x98moon\xe2\x80\x99 is not a member of \xe2\x80\x98at\xe2\x80\x99\n'",
    ],
)
def test_reads_compiler_output_that_python_escaped(log):
    assert explain_text(log)[0].cause.startswith("`op.cpp` uses `at::moon`")
