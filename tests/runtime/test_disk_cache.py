from hypothesis import given
from hypothesis import strategies as st

from torchforge.runtime.disk_cache import load_entry, load_or_compute, save_entry

VALUE = {"paths": {"a.h", "b.h"}, "counts": (1, 2)}


def test_value_is_computed_once_for_each_key(tmp_path):
    results = iter(["first", "second"])
    values = [load_or_compute(tmp_path / "entry", key, lambda: next(results)) for key in ("a", "a", "b")]
    assert values == ["first", "first", "second"]


@given(position=st.integers(0, 1000), is_truncated=st.booleans())
def test_corrupt_entry_is_a_miss(tmp_path_factory, position, is_truncated):
    path = tmp_path_factory.getbasetemp() / "corrupt-entry"
    save_entry(path, "key", VALUE)
    assert load_entry(path, "key") == VALUE
    content = bytearray(path.read_bytes())
    position %= len(content)
    if is_truncated:
        del content[position:]
    else:
        content[position] ^= 0xFF
    path.write_bytes(content)
    assert load_entry(path, "key") is None
