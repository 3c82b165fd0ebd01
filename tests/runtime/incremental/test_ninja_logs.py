import os

import pytest
from support import run_command, write_file

from torchforge.discovery.tools import find_tools
from torchforge.runtime.incremental.ninja_logs import (
    DepsLog,
    UnsupportedDepsLogError,
    invalidate_log_entries,
    read_build_log,
)

MANIFEST = """\
rule compile
  command = touch $out && echo $out: $headers >$out.d
  depfile = $out.d
  deps = gcc
build a.o: compile
  headers = x.h
build b.o: compile
  headers = x.h y.h
"""


@pytest.fixture(scope="module")
def ninja():
    return find_tools(os.environ).ninja.path


@pytest.fixture
def build_dir(tmp_path, ninja):
    write_file(tmp_path / "build.ninja", MANIFEST)
    write_file(tmp_path / "x.h")
    write_file(tmp_path / "y.h")
    run_command(ninja, cwd=tmp_path)
    return str(tmp_path)


def test_deps_log_maps_outputs_to_last_matching_input(build_dir):
    dependent_outputs = DepsLog(build_dir).find_dependent_outputs([f"{build_dir}/x.h", f"{build_dir}/y.h"])
    assert dependent_outputs == {f"{build_dir}/a.o": f"{build_dir}/x.h", f"{build_dir}/b.o": f"{build_dir}/y.h"}


def test_deps_log_drops_truncated_record(build_dir):
    log_path = f"{build_dir}/.ninja_deps"
    for size in reversed(range(os.path.getsize(log_path))):
        os.truncate(log_path, size)
        dependent_outputs = DepsLog(build_dir).find_dependent_outputs([f"{build_dir}/x.h"])
        assert dependent_outputs.keys() < {f"{build_dir}/a.o", f"{build_dir}/b.o"}


def test_deps_log_rejects_unknown_version(tmp_path):
    (tmp_path / ".ninja_deps").write_bytes(b"# ninjadeps\n\5\0\0\0")
    with pytest.raises(UnsupportedDepsLogError, match=r"\.ninja_deps has format version 5"):
        DepsLog(str(tmp_path))


def test_ninja_reruns_invalidated_step(build_dir, ninja):
    logged_names = invalidate_log_entries(build_dir, [f"{build_dir}/b.o", f"{build_dir}/unknown.o"])
    assert logged_names == {f"{build_dir}/b.o": "b.o"}
    assert list(read_build_log(build_dir)) == [f"{build_dir}/a.o"]
    assert run_command(ninja, "-n", cwd=build_dir).stdout.startswith("[1/1] touch b.o")
