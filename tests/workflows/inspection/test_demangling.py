import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchforge.workflows.inspection.demangling import shorten_name

NAME_FRAGMENTS = [*"(){}<>[] &", "lambda", "::", "#1", "operator", "x", " [clone "]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "void at::native::vectorized_elementwise_kernel<4, at::native::(anonymous namespace)::silu_kernel("
            "at::TensorIteratorBase&)::{lambda()#1}::operator()() const::{lambda()#2}::operator()() const::"
            "{lambda(c10::complex<float>)#1}, std::array<char*, 2ul> >(int, std::array<char*, 2ul>)",
            "vectorized_elementwise_kernel<4, silu_kernel::lambda(complex<float>)>",
        ),
        ("add_kernel(double const*, unsigned long) [clone .isra.0]", "add_kernel.isra.0"),
        ("unsigned int _INTERNAL_8f2a_4_k_cu_1c::count<unsigned int>(void (*)(int))", "count<unsigned int>"),
        ("plain_c_kernel", "plain_c_kernel"),
    ],
)
def test_short_name_keeps_distinguishing_parts(name, expected):
    assert shorten_name(name) == expected


@settings(max_examples=60)
@given(st.lists(st.sampled_from(NAME_FRAGMENTS)).map("".join))
def test_shortening_never_lengthens_malformed_name(name):
    assert len(shorten_name(name)) <= len(name)
