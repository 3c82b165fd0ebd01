import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchforge.checkout.architectures import load_default_names
from torchforge.common.errors import ForgeError
from torchforge.settings.architectures import (
    Architecture,
    deduplicate_architectures,
    expand_names,
    format_architectures,
    parse_architectures,
)

ARCHITECTURES = st.builds(
    Architecture, st.tuples(st.integers(3, 12), st.integers(0, 9)), st.sampled_from(["", "a", "f"]), st.booleans()
)
SEPARATORS = st.sampled_from([";", ",", " ", ", ", "\n"])
QUOTES = st.sampled_from("\"'\u2019 ")


def normalize_list(text):
    architectures = parse_architectures(text, "the test")
    if architectures is None:
        return ""
    return format_architectures(expand_names(architectures, load_default_names()).entries)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("8.0;9.0", "8.0;9.0"),
        ("9.0, 8.0,", "8.0;9.0"),
        ("  8.0   8.6+PTX ", "8.0;8.6+PTX"),
        ("90", "9.0"),
        ("100 120", "10.0;12.0"),
        ("sm_90a,SM80", "8.0;9.0a"),
        ("compute_86", "8.6+PTX"),
        ("8.6 + ptx", "8.6+PTX"),
        ("8.6;8.6+PTX;86", "8.6+PTX"),
        ("\u201c8.0;9.0\u201d", "8.0;9.0"),
        ("'7.5\"", "7.5"),
        ("['8.0', '9.0']", "8.0;9.0"),
        ("Hopper;ampere", "8.0;8.6;9.0"),
        ("Ada+PTX", "8.9+PTX"),
        ("Ampere+Tegra", "8.7"),
        ("8.6(8.0)", "8.6(8.0)"),
        ("10.0f", "10.0f"),
    ],
)
def test_parses_each_notation(text, expected):
    assert normalize_list(text) == expected


@pytest.mark.parametrize(
    "text", ["8,6", "9", "12", "sm_", "8.6.1", "+PTX", "auto 9.0", "$(ARCH)", "9.0b", "common 9.0"]
)
def test_rejects_ambiguous_or_invalid_list(text):
    with pytest.raises(ForgeError, match="is not a GPU architecture"):
        normalize_list(text)


def test_suggests_correction_for_misspelled_name():
    with pytest.raises(ForgeError) as raised:
        normalize_list("Hoper")
    assert "'hopper'" in raised.value.findings[0].fix


@pytest.mark.parametrize("text", ["", '""', "Auto", "native"])
def test_empty_or_automatic_list_selects_visible_gpus(text):
    assert parse_architectures(text, "the test") is None


@given(st.lists(ARCHITECTURES, min_size=1), SEPARATORS, QUOTES)
def test_separators_and_quotes_do_not_change_result(entries, separator, quote):
    text = quote + separator.join(map(str, entries)) + quote
    assert parse_architectures(text, "").entries == deduplicate_architectures(entries)


@given(st.text(alphabet='0123456789.+;, ()smPTXa_"\u0663', max_size=16))
def test_arbitrary_text_is_rejected_or_normalized_idempotently(text):
    try:
        normalized_text = normalize_list(text)
    except ForgeError as error:
        outcome = error.findings[0].kind
        expected = "bad-architecture"
    else:
        outcome = normalize_list(normalized_text)
        expected = normalized_text
    assert outcome == expected
