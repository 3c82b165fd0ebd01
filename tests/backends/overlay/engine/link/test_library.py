import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import create_shared_library, run_command

from torchforge.backends.overlay.engine.link.library import WheelLibrary, open_elf
from torchforge.common.errors import ForgeError

SOURCE = """static int local(void) { return 1; }
int zero;
int exported(void) { return local(); }
__attribute__((visibility("hidden"))) int hidden(void) { return 2; }
"""


@pytest.fixture(scope="module")
def library_path(tmp_path_factory):
    return create_shared_library(tmp_path_factory.mktemp("elf") / "libsample.so", SOURCE)


def assert_matches_nm(library, library_path):
    rows = [line.split() for line in run_command("nm", "--defined-only", library_path).stdout.splitlines()]
    expected_addresses = {name: int(address, 16) for address, _, name in rows}
    for name, is_exported in {"exported": True, "hidden": False, "zero": True}.items():
        symbol = library.find_symbol(name)
        assert symbol.address == expected_addresses[name]
        assert symbol.is_exported == is_exported
    assert library.find_symbol("local") is None
    assert library.file.is_zero_initialized(library.find_symbol("zero"))


def test_index_matches_nm(library_path, tmp_path):
    assert_matches_nm(WheelLibrary(library_path, tmp_path), library_path)


def test_corrupt_index_is_rebuilt(library_path, tmp_path):
    (tmp_path / "libsample.so.index").write_bytes(b"\xfbcorrupt")
    assert_matches_nm(WheelLibrary(library_path, tmp_path), library_path)


@given(st.data())
def test_corrupt_library_is_either_readable_or_reported(library_path, data):
    content = bytearray(library_path.read_bytes())
    content[data.draw(st.integers(0, 63))] = data.draw(st.integers(0, 255))
    size = data.draw(st.just(len(content)) | st.integers(0, len(content)))
    corrupt_path = library_path.with_name("corrupt.so")
    corrupt_path.unlink(missing_ok=True)
    corrupt_path.write_bytes(content[:size])
    finding = None
    try:
        file = open_elf(corrupt_path)
    except ForgeError as error:
        finding = error.findings[0]
    if finding:
        assert finding.kind == "not-elf"
        assert finding.fix
    else:
        assert len(file.read_symbols()) == file.symbol_count
