"""`forge debug` and the sanitizer presets on a source build of the example."""

import re
import shutil

import pytest
from example_kernel import ADD_CHECK_SCRIPT, ADD_KERNEL, SUM_EXPRESSION

from torchforge.runtime.sanitizers import create_sanitizer_environment

SANITIZER_VARIABLES = {"FORGE_SANITIZER_FLAGS": "-fsanitize=address", "FORGE_SANITIZER_PRELOAD": "/a.so;/b.so"}
USER_ENVIRONMENT = {"ASAN_OPTIONS": "detect_leaks=1", "LD_PRELOAD": "user.so"}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_debug_stops_in_unmodified_kernel(dev_project):
    options = ("--batch", "-b", "AddKernel.cpp:5", "--ex", "print right[i]")
    stdout = dev_project.run_forge("debug", *options, "python", "-c", ADD_CHECK_SCRIPT).stdout
    assert re.search(r"Breakpoint 1, add_kernel .*AddKernel.cpp:5\n.*\$1 = 3", stdout, re.DOTALL)


@pytest.mark.slow
def test_sanitize_option_suggests_preset_for_source_build(dev_project):
    result = dev_project.run_forge("build", "--sanitize", ADD_KERNEL, check=False)
    assert result.returncode == 2, result.stderr
    assert "cpu-dev-asan" in result.stderr


@pytest.mark.slow
def test_sanitizers_report_source_line(reconfigurable_project):
    project = reconfigurable_project
    project.run_forge("configure", "--preset", "cpu-dev-asan-ubsan")
    # The left operand 2 overflows the buffer, and 40 overflows the shift.
    faulty_statement = f"out[i + (left[i] == 2)] = (1 << int(left[i])) + {SUM_EXPRESSION}"
    project.replace_text(ADD_KERNEL, f"out[i] = {SUM_EXPRESSION}", faulty_statement)
    asan_report = project.expect_failure("run", "python", "-c", ADD_CHECK_SCRIPT)
    assert re.search(r"heap-buffer-overflow .*AddKernel.cpp:5", asan_report)
    ubsan_report = project.expect_failure("run", "python", "-c", ADD_CHECK_SCRIPT.replace("[2]", "[40]"))
    assert re.search(r"AddKernel.cpp:5.*shift exponent 40", ubsan_report)


def test_user_sanitizer_options_take_precedence():
    environment = create_sanitizer_environment(USER_ENVIRONMENT, SANITIZER_VARIABLES)
    assert environment["ASAN_OPTIONS"].endswith(" detect_leaks=1")
    assert environment["LD_PRELOAD"] == "/a.so /b.so user.so"


def test_sanitizer_environment_is_idempotent():
    environment = create_sanitizer_environment(USER_ENVIRONMENT, SANITIZER_VARIABLES)
    assert create_sanitizer_environment(environment, SANITIZER_VARIABLES) == environment
