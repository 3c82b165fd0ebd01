import os

from hypothesis import given, settings
from hypothesis import strategies as st

from torchforge.runtime.incremental.manifest import read_edges, write_manifest_alias


@settings(max_examples=40)
@given(st.lists(st.text("ab $:'\u00e9", min_size=1, max_size=6), min_size=1, max_size=3))
def test_escaped_paths_round_trip(tmp_path_factory, paths):
    build_dir = tmp_path_factory.getbasetemp() / "graph"
    os.replace(write_manifest_alias(str(build_dir), paths), build_dir / "build.ninja")
    assert [edge.outputs for edge in read_edges(str(build_dir), resolve_path=str)] == [[path] for path in paths]
