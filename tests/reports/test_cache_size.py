import pytest

from torchforge.reports.cache_size import parse_size


@pytest.mark.parametrize(
    ("text", "expected_bytes"), [("5.0G\n", 5 * 10**9), ("5.0 GiB", 5 * 2**30), ("500 kB", 500000), ("0", 0)]
)
def test_parses_ccache_size(text, expected_bytes):
    assert parse_size(text) == expected_bytes
