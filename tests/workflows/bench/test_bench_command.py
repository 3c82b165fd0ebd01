"""`forge bench` on a source build of the example."""

import re

import pytest
from example_kernel import ADD_CHECK_SCRIPT, ADD_KERNEL, SUM_EXPRESSION, capture_user_state
from support import write_file

# The clock advances by the kernel's result in milliseconds, so the timings are exact and identify the code that ran.
FAKE_CLOCK_SETUP = "import time; now = 0; time.perf_counter = lambda: now"
FAKE_CLOCK_STATEMENT = "now += tinytorch._C.add([2], [3], False)[0] / 1000"
SLOWDOWN_MACRO = "#ifdef __OPTIMIZE__\n#define SLOWDOWN 1\n#else\n#define SLOWDOWN 100\n#endif\n"


@pytest.fixture
def modified_project(dev_project):
    """A project whose working tree adds 1 to each sum. Unoptimized code multiplies the sum by 100 in both versions."""
    dev_project.replace_text(ADD_KERNEL, "#include", f"{SLOWDOWN_MACRO}#include")
    dev_project.replace_text(ADD_KERNEL, SUM_EXPRESSION, f"SLOWDOWN * ({SUM_EXPRESSION})")
    dev_project.commit_all()
    dev_project.replace_text(ADD_KERNEL, SUM_EXPRESSION, f"1 + {SUM_EXPRESSION}")
    return dev_project


@pytest.mark.slow
def test_bench_times_optimized_code_in_separate_builds(modified_project):
    modified_project.run_forge("build")
    initial_state = capture_user_state(modified_project)
    document = modified_project.run_forge_json(
        "bench", "--rounds", "3", "-c", FAKE_CLOCK_STATEMENT, "--setup", FAKE_CLOCK_SETUP
    )
    (case,) = document["cases"]
    assert [case["before"], case["after"], case["low"], case["high"]] == pytest.approx([0.005, 0.006, 1.2, 1.2])
    assert case["verdict"] == "slower"
    assert document["optimized"] == [ADD_KERNEL]
    assert capture_user_state(modified_project) == initial_state


@pytest.mark.slow
def test_bench_reports_which_build_fails_the_script(modified_project):
    write_file(modified_project.root / "repro.py", f"import sys\nassert sys.argv[1:] == ['-x']\n{ADD_CHECK_SCRIPT}")
    stderr = modified_project.expect_failure("bench", "repro.py", "--", "-x")
    assert re.search("fails after the change.*AssertionError", stderr, re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [(["-c", "1", "--op", "add"], "needs exactly one of"), (["-c", "1 +"], "is not valid Python")],
)
def test_bench_rejects_invalid_arguments(dev_project, arguments, expected_message):
    result = dev_project.run_forge("bench", *arguments, check=False)
    assert result.returncode == 2, result.stderr
    assert expected_message in result.stderr
