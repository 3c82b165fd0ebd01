import marshal
import os

import pytest
from support import run_command, write_file

from torchforge.discovery.tools import find_tools
from torchforge.runtime.incremental.steps import StepTracker


def run_tracked_build(build_dir):
    """Run ninja under a `StepTracker`, and return its output."""
    steps = StepTracker(str(build_dir))
    steps.invalidate_stale_outputs()
    steps.record_build_start()
    stdout = run_command(find_tools(os.environ).ninja.path, cwd=build_dir).stdout
    steps.record_build_results(has_built_all=True)
    return stdout


@pytest.fixture
def build_dir(tmp_path):
    source = write_file(tmp_path / "source", "original")
    write_file(tmp_path / "build/build.ninja", f"rule copy\n  command = cp $in $out\nbuild output: copy {source}\n")
    run_tracked_build(tmp_path / "build")
    return tmp_path / "build"


def test_unchanged_build_reruns_nothing(build_dir):
    assert StepTracker(str(build_dir)).get_stale_reason() == ""
    assert "no work to do" in run_tracked_build(build_dir)


def test_truncated_state_is_a_cache_miss(build_dir):
    state_path = build_dir / "forge/steps.record"
    for size in reversed(range(state_path.stat().st_size)):
        os.truncate(state_path, size)
        assert not StepTracker(str(build_dir)).can_skip_ninja


def test_state_in_old_format_reruns_steps(build_dir):
    old_state = (1, {"build_dir": str(build_dir), "is_complete": True})
    (build_dir / "forge/steps.record").write_bytes(marshal.dumps(old_state))
    os.utime(write_file(build_dir.parent / "source", "modified"), (1, 1))
    run_tracked_build(build_dir)
    assert (build_dir / "output").read_text() == "modified"
