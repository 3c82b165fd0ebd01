import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchforge.common.errors import ForgeError
from torchforge.settings.architectures import format_architectures
from torchforge.settings.preset_names import parse_preset

CUDA_BASES = st.integers(100, 999).map("cu{}".format)
ARCHITECTURES = st.builds("sm{}{}".format, st.integers(30, 299), st.sampled_from(["", "a", "f"]))
INVALID_COMPONENTS = st.sampled_from(["", "x/", "..", "\n", "sm90\n", "cu121\n", " dev", "Debug", "sm\u0669\u0660"])


@st.composite
def generate_valid_components(draw):
    """Draw the components of a valid preset name."""
    base = draw(st.sampled_from(["auto", "cpu", "wheel"]) | CUDA_BASES)
    components = draw(st.lists(st.sampled_from(["dev", "tests", "asan", "ubsan"]), unique=True))
    components += draw(st.lists(st.sampled_from(["debug", "reldeb"]), max_size=1))
    if base != "cpu":
        components += draw(st.lists(ARCHITECTURES, max_size=3))
    return [base, *draw(st.permutations(components))]


def get_parse_error(name):
    with pytest.raises(ForgeError) as raised:
        parse_preset(name)
    return raised.value.findings[0]


@pytest.mark.parametrize(
    ("name", "cuda_version", "architectures", "variables"),
    [
        ("auto", (), None, {}),
        ("cpu-dev", (), None, {"USE_CUDA": "OFF", "FORGE_DEV": "ON"}),
        ("cu128-sm90a", (12, 8), "9.0a", {"USE_CUDA": "ON"}),
        ("cu124-sm80-sm100-debug", (12, 4), "8.0;10.0", {"USE_CUDA": "ON", "CMAKE_BUILD_TYPE": "Debug"}),
    ],
)
def test_combines_base_architectures_and_suffixes(name, cuda_version, architectures, variables):
    preset = parse_preset(name)
    assert preset.cuda_version == cuda_version
    assert (preset.architectures and format_architectures(preset.architectures.entries)) == architectures
    assert preset.variables == variables


@pytest.mark.parametrize(
    ("name", "suggestion"),
    [("cpu-degub", "cpu-debug"), ("cuda12.1-sm_90", "cu121-sm90"), ("CPU", "cpu"), ("cu121-sn90", "cu121-sm90")],
)
def test_suggests_closest_name(name, suggestion):
    assert f"'{suggestion}'" in get_parse_error(name).fix


@pytest.mark.parametrize("name", ["", "cpu-sm90", "cpu-debug-reldeb", "cpu-dev-dev", "../cpu", "cpu-", "cu12"])
def test_rejects_invalid_name(name):
    assert get_parse_error(name).kind == "unknown-preset"


@given(generate_valid_components())
def test_valid_name_is_accepted_as_safe_directory_name(components):
    preset = parse_preset("-".join(components))
    assert preset.name == preset.cmake_name == "-".join(components)
    assert preset.base == components[0]
    assert preset.cmake_name.replace("-", "").isalnum()


@given(generate_valid_components(), INVALID_COMPONENTS, st.integers(0, 8))
def test_rejects_name_with_invalid_component_at_any_index(components, invalid_component, index):
    name = "-".join([*components[:index], invalid_component, *components[index:]])
    assert get_parse_error(name).kind == "unknown-preset"
