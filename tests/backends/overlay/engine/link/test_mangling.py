from hypothesis import given
from hypothesis import strategies as st

from torchforge.backends.overlay.engine.link.mangling import is_runtime_symbol, parse_symbol

IDENTIFIERS = st.from_regex(r"[a-z_][A-Za-z0-9_]{0,12}", fullmatch=True)


@given(st.lists(IDENTIFIERS, min_size=2, max_size=4), st.sampled_from(["", "IiE"]))
def test_parses_nested_name(components, template_arguments):
    nested_name = "".join(f"{len(component)}{component}" for component in components)
    symbol = f"_ZNK{nested_name}{template_arguments}E6Tensor"
    assert parse_symbol(symbol) == (tuple(components), bool(template_arguments))


@given(st.text("_ZNKLBIE0123456789ab", max_size=30))
def test_parses_arbitrary_symbol(symbol):
    assert all(component in symbol for component in parse_symbol(symbol).components)


def test_ignores_abi_tag():
    assert parse_symbol("_Z4nameB5cxx116Tensor").components == ("name",)


def test_recognizes_runtime_symbols():
    assert all(map(is_runtime_symbol, ["_ZNSs6appendEPKc", "_ZTVSt9exception", "__cpu_model", "_Znwm"]))
    assert not any(map(is_runtime_symbol, ["_ZN2at6native3addEv", "cblas_sgemm", "_ZTVN2at4NodeE"]))
