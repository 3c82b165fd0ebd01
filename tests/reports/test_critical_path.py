from hypothesis import given
from hypothesis import strategies as st
from support import write_file

from torchforge.reports.step_graph import StepGraph


def test_critical_path_follows_phony_edges_and_escaped_names(tmp_path):
    write_file(
        tmp_path / "build.ninja",
        "build gen$ 1.h | ${cmake_ninja_workdir}gen$ 1.h: GEN spec$:a\n"
        f"build ready: phony || {tmp_path}/gen$ 1.h\n"
        "build quick.o: CXX quick.cpp || ready\nbuild slow.o: CXX slow.cpp\nbuild lib.so: LINK quick.o slow.o\n",
    )
    durations = {"gen 1.h": 5, "quick.o": 1, "slow.o": 4, "lib.so": 1}
    assert StepGraph(tmp_path).find_critical_path(durations) == ["gen 1.h", "quick.o", "lib.so"]
    assert StepGraph(tmp_path).find_critical_path(durations | {"slow.o": 7}) == ["slow.o", "lib.so"]


@given(st.lists(st.tuples(st.integers(1, 9), st.sets(st.integers(0, 11))), min_size=1, max_size=12))
def test_critical_path_is_the_longest_path(tmp_path_factory, steps):
    build_dir = tmp_path_factory.getbasetemp()
    durations = {}
    finish_times = {}
    statements = []
    for index, (duration, input_indexes) in enumerate(steps):
        output = f"n{index}"
        inputs = [f"n{input_index}" for input_index in input_indexes if input_index < index]
        durations[output] = duration
        finish_times[output] = duration + max((finish_times[name] for name in inputs), default=0)
        statements.append(f"build {output}: R {' '.join(inputs)}\n")
    write_file(build_dir / "build.ninja", "".join(statements))
    critical_path = StepGraph(build_dir).find_critical_path(durations)
    assert sum(durations[output] for output in critical_path) == max(finish_times.values())
