from hypothesis import given
from hypothesis import strategies as st

from torchforge.checkout.architectures import parse_architecture_module

CAPABILITIES = st.lists(st.tuples(st.integers(3, 20), st.integers(0, 9)), min_size=1, max_size=3)
NAMES = st.sampled_from(["Ada", "Volta+Tegra", "Rubin", "Feynman"])


@given(st.dictionaries(NAMES, CAPABILITIES), st.sampled_from(["${arch_name}", "arch_name"]), st.sampled_from(" \n\t"))
def test_reads_each_name_outside_comments(definitions, variable, whitespace):
    text = '# if(arch_name STREQUAL "Commented") set(arch_bin 1.0)\nif(FALSE)\n'
    for name, capabilities in definitions.items():
        numbers = whitespace.join(f"{major}.{minor}" for major, minor in capabilities)
        text += f'elseif({variable} STREQUAL "{name}"){whitespace}set(arch_bin {numbers})\nset(arch_ptx 2.0)\n'
    expected = {name.lower(): tuple(sorted(set(capabilities))) for name, capabilities in definitions.items()}
    assert parse_architecture_module(text).declared_names == expected
