from support import write_file

from torchforge.reports.profile import assign_lanes
from torchforge.reports.timings import TimedStep, mark_build_start, record_build


def test_overlapping_steps_get_separate_lanes():
    steps = [TimedStep("a", 0, 2, ""), TimedStep("b", 1, 5, ""), TimedStep("c", 2, 3, "")]
    assert [lane for lane, _ in assign_lanes(steps)] == [0, 1, 0]


def test_first_build_records_generator_with_unchanged_outputs(tmp_path):
    (tmp_path / "forge").mkdir()
    mark_build_start(tmp_path)
    write_file(tmp_path / ".ninja_log", "# ninja log v7\n0\t900\t1\ta.h\tc1\n0\t900\t1\tb.h\tc1\n")
    assert record_build(tmp_path) == [TimedStep("a.h", 0, 0.9, "")]
