from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from torchforge.common.errors import ForgeError
from torchforge.distributed.addresses import find_free_address

FRAGMENTS = [*"/:@|%?#[] ;$\\\n\0.1a", "http://", "host", "6379", "::1", "\udcff"]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=9).map("".join))
def test_arbitrary_text_is_rejected_or_has_valid_port(text):
    error_kind = None
    # With the mock, no generated address is bound.
    with patch("socket.socket"):
        try:
            port = find_free_address(text, range(10501, 10565)).port
        except ForgeError as error:
            error_kind = error.findings[0].kind
    if error_kind:
        assert error_kind == "bad-setting"
    else:
        assert 0 < port < 2**16
