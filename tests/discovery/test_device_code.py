from hypothesis import given
from hypothesis import strategies as st

from torchforge.discovery.device_code import detect_cuda_version

FATBIN_HEADER = bytes.fromhex("50ed55ba01001000") + (999).to_bytes(8, "little")
LZ4_FLAG_BYTE = 0x20


@given(st.binary(max_size=200), st.sampled_from([0, LZ4_FLAG_BYTE]))
def test_corrupt_device_code_raises_no_exception(random_bytes, flag_byte):
    cubin_entry_header = bytes([2, 0, 0, 0, 48, 0, 0, 0, 200]).ljust(41, b"\0") + bytes([flag_byte]).ljust(7, b"\0")
    for payload in (random_bytes, cubin_entry_header + random_bytes):
        data = FATBIN_HEADER + payload
        assert len(detect_cuda_version(data, 0, len(data))) <= 2
