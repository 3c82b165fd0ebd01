from functools import partial
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchforge.common.errors import ForgeError
from torchforge.settings.service_addresses import parse_farm, parse_remote_cache

FRAGMENTS = [*"/:@|%?#[] ;$\\\n\0.1a", "redis://", "http://", "file:", "host", "6379", "layout=bazel", "::1", "\udcff"]
ADDRESS_LIKE_TEXT = st.lists(st.sampled_from(FRAGMENTS), max_size=9).map("".join)
PASSWORDS = st.text(st.characters(min_codepoint=32, max_codepoint=0x24F), max_size=12).filter(str.isprintable)
CMAKE_SPECIAL_CHARACTERS = set(' ;$"\\\n')

parse_cache_address = partial(parse_remote_cache, origin="test", base_directory=Path("/work/tree"))
parse_farm_address = partial(parse_farm, origin="test")


@pytest.mark.parametrize(
    ("text", "address", "password"),
    [
        ("../cache dir", "file:///work/cache%20dir", ""),
        ("file:/mnt/a%20b/|umask=000", "file:///mnt/a%20b|umask=000", ""),
        ("/mnt/me@corp/cache", "file:///mnt/me%40corp/cache", ""),
        (" REDIS://Cache.Example:6380/2 ", "redis://cache.example:6380/2", ""),
        ("redis://:secret@host", "redis://host", "secret"),
        ("redis://me:se|cr@t@[::1]", "redis://me:@[::1]", "se|cr@t"),
        ("http://:secret@host/ccache/|layout=bazel", "http://host/ccache|layout=bazel", "secret"),
        ("Off", "off", ""),
    ],
)
def test_normalizes_cache_address(text, address, password):
    assert parse_cache_address(text) == (address, password)


@pytest.mark.parametrize(
    "text",
    [
        "https://me:secret@host",
        "s3://me:secret@bucket",
        "redis:/secret@host",
        "host:6379",
        "secret@host",
        "redis://:secret@",
        "redis://:secret@host:port",
        "redis://:secret@host/x",
        "http://host|bearer-token=secret",
        "http://host?token=secret",
        "redis://:secret",
        "redis://secret@host",
        "http://secret@host",
        "file:",
    ],
)
def test_rejects_invalid_cache_address_without_printing_it(text):
    with pytest.raises(ForgeError) as raised:
        parse_cache_address(text)
    assert "secret" not in repr(raised.value.findings)


@pytest.mark.parametrize(
    ("text", "url", "token"),
    [
        ("farm", "http://farm:10600", ""),
        ("farm:", "http://farm:10600", ""),
        ("http://10.0.0.5:80/", "http://10.0.0.5:80", ""),
        ("https://secret@farm.example", "https://farm.example", "secret"),
    ],
)
def test_normalizes_farm_address(text, url, token):
    assert parse_farm_address(text) == (url, token)


@pytest.mark.parametrize("parse_address", [parse_cache_address, parse_farm_address], ids=["cache", "farm"])
@given(ADDRESS_LIKE_TEXT)
def test_arbitrary_text_is_rejected_or_normalized_to_cmake_safe_address(parse_address, text):
    error_kind = None
    try:
        address, _ = parse_address(text)
    except ForgeError as error:
        error_kind = error.findings[0].kind
    if error_kind:
        assert error_kind == "bad-setting"
    else:
        assert parse_address(address) == (address, "")
        assert CMAKE_SPECIAL_CHARACTERS.isdisjoint(address)


@given(st.sampled_from(["redis", "http"]), PASSWORDS)
def test_extracts_any_percent_encoded_password(scheme, password):
    text = f"{scheme}://me:{quote(password, safe='')}@host"
    assert parse_cache_address(text) == (f"{scheme}://me:@host", password)
