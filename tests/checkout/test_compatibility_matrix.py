from hypothesis import given
from hypothesis import strategies as st

from torchforge.checkout.release_metadata import parse_compatibility_matrix
from torchforge.common.versions import format_version

VERSIONS = st.tuples(st.integers(1, 20), st.integers(0, 20))


@given(
    st.dictionaries(VERSIONS, st.sets(VERSIONS, min_size=1, max_size=3)),
    st.permutations(["C++", "ROCm", "Stable CUDA"]),
)
def test_parser_finds_columns_by_title_and_ignores_other_tables(toolkits_by_release, column_titles):
    text = f"| PyTorch version | {' | '.join(column_titles)} |\n| --- | --- | --- | --- |\n"
    expected = {}
    for version, toolkits in toolkits_by_release.items():
        cuda_cell = ", ".join(f"CUDA {format_version(toolkit)} (CUDNN 9.1)" for toolkit in toolkits)
        cells = {"C++": "C++20", "ROCm": "ROCm 7.2", "Stable CUDA": cuda_cell}
        text += f"| {format_version(version)} | {' | '.join(cells[title] for title in column_titles)} |\n"
        expected[version] = ("20", tuple(map(format_version, sorted(toolkits))))
    releases = parse_compatibility_matrix(f"{text}\n| Minor Version | Date |\n| 30.1 | Aug 2023 |\n")
    assert {
        version: (release.cxx_standard, release.wheel_cuda_versions) for version, release in releases.items()
    } == expected
