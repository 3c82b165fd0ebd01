"""The selection, order and evidence of findings for long logs and logs with several failures."""

import pytest

from torchforge.diagnose.explain import explain_text
from torchforge.diagnose.explain.reader import CHUNK_SIZE

COMPILE_COMMAND = "/usr/bin/c++ " + "-Werror=format -I/src/pt/third_party/fbgemm/include " * 70 + "-c a.cpp\n"
NINJA_STOPPED = "ninja: build stopped: subcommand failed.\n"
MISSING_PYTHON_HEADER = "a.cpp:1:10: fatal error: Python.h: No such file or directory\n"
UNDECLARED_NAME = "mine.cpp:4:3: error: 'reslut' was not declared in this scope\n"
PROGRESS_LINE = "[17/900] Building CXX object caffe2/CMakeFiles/torch_cpu.dir/Error.cpp.o\n"


def get_kinds(log: str) -> list[str]:
    return [finding.kind for finding in explain_text(log)]


def format_failed_step(target: str, output: str) -> str:
    return f"FAILED: {target}\n{COMPILE_COMMAND}{output}"


@pytest.mark.parametrize(
    "log", ["", "\n\n", PROGRESS_LINE * 3, "-- Performing Test HAS_WERROR - Success\n" + COMPILE_COMMAND]
)
def test_clean_log_has_no_findings(log):
    assert explain_text(log) == []


def test_reports_each_failure_once_with_causes_first():
    log = (
        format_failed_step("mine.o", UNDECLARED_NAME)
        + format_failed_step("a.o", MISSING_PYTHON_HEADER)
        + format_failed_step("b.o", MISSING_PYTHON_HEADER)
    )
    log += format_failed_step("c.o", "c++: fatal error: Killed signal terminated program cc1plus\n") + NINJA_STOPPED
    assert get_kinds(log) == ["python-headers-missing", "out-of-memory", "compile-error"]


def test_omits_errors_after_cause_in_same_step():
    assert get_kinds(format_failed_step("a.o", MISSING_PYTHON_HEADER + UNDECLARED_NAME) + NINJA_STOPPED) == [
        "python-headers-missing"
    ]


def test_cause_suppresses_its_consequence_in_another_step():
    log = format_failed_step("lib.so", "ld: a.o: file not recognized: file truncated\n")
    log += format_failed_step("b.o", "b.cpp:9:1: fatal error: error writing to /tmp/b.s: No space left on device\n")
    assert get_kinds(log) == ["disk-full"]


def test_keeps_unrecognized_error_only_before_recognized_one():
    unrecognized = "CMake Error at a.cmake:1 (if):\n  strange\n\n"
    recognized = "CMake Error at b.cmake:1 (message):\n  Failed to find nvToolsExt\n\n"
    assert get_kinds(unrecognized + recognized) == ["nvtoolsext-missing", "cmake-script-error"]
    assert get_kinds(recognized + unrecognized) == ["nvtoolsext-missing"]


def test_suspicion_ranks_below_error():
    warning = "nn.py:20: UserWarning: Failed to initialize NumPy: _ARRAY_API not found\n"
    assert get_kinds(warning + format_failed_step("mine.o", UNDECLARED_NAME)) == [
        "compile-error",
        "numpy2-incompatible",
    ]


def test_reports_harmless_messages_only_without_errors():
    noise = "-- Performing Test HAS_X - Failed\n"
    assert [finding.severity for finding in explain_text(noise)] == ["note"]
    assert get_kinds(noise + UNDECLARED_NAME) == ["compile-error"]


def test_feature_disabled_at_configure_time_is_warning():
    [finding] = explain_text("-- Cannot find a library with LAPACK API. Not using LAPACK.\n")
    assert (finding.kind, finding.severity) == ("lapack-not-found", "warning")


def test_error_after_cmake_warning_is_not_part_of_warning():
    log = "CMake Warning at a.cmake:1 (message):\n  Odd.\n\n\nDid you run 'git submodule update --init'?\n"
    assert get_kinds(log) == ["submodules-missing"]


def test_unknown_failure_shows_the_first_real_error_and_not_its_wrappers():
    log = (
        "  error: subprocess-exited-with-error\n"
        + format_failed_step("gen.h", "mytool: error: table 7 is odd\n")
        + NINJA_STOPPED
    )
    [finding] = explain_text(log + "RuntimeError: Error compiling objects for extension\n")
    assert (finding.kind, finding.evidence) == ("unknown-failure", "FAILED: gen.h\nmytool: error: table 7 is odd")


def test_names_step_that_fails_without_output():
    [finding] = explain_text(format_failed_step("gen.h", "") + NINJA_STOPPED)
    assert (finding.kind, finding.evidence) == ("unknown-failure", "FAILED: gen.h")


def test_joined_lines_give_evidence_without_the_command():
    [finding] = explain_text((format_failed_step("a.o", MISSING_PYTHON_HEADER) + NINJA_STOPPED).replace("\n", " "))
    assert finding.evidence == MISSING_PYTHON_HEADER.strip()


def test_step_title_applies_after_very_long_command():
    log = f"FAILED: bin/foo_test\nc++ {'a.o ' * CHUNK_SIZE}\nt.cpp:(.text+0x1): undefined reference to `f()'\n"
    assert get_kinds(log) == ["cpp-tests-fail-to-link"]


@pytest.mark.parametrize("separator", ["\n", " "])
@pytest.mark.parametrize("boundary_offset", [-8200, -8192, -40, -10, 0])
def test_finds_error_across_chunk_boundary(separator, boundary_offset):
    filler = (PROGRESS_LINE * (CHUNK_SIZE // len(PROGRESS_LINE) + 1))[: CHUNK_SIZE + boundary_offset - 1] + "\n"
    [finding] = explain_text((filler + MISSING_PYTHON_HEADER + filler).replace("\n", separator))
    assert (finding.kind, finding.evidence) == ("python-headers-missing", MISSING_PYTHON_HEADER.strip())


def test_anywhere_condition_matches_far_from_signature():
    missing = "ModuleNotFoundError: No module named 'torch'\n"
    log = "Getting requirements to build wheel\n" + PROGRESS_LINE * 20_000 + missing
    assert get_kinds(log) == ["build-isolation-hides-torch"]


def test_finds_error_after_thousands_of_rejected_matches():
    warning_line = "a.cpp:1:1: warning: cache says No space left on device\n"
    assert get_kinds(warning_line * 3000 + PROGRESS_LINE * 20_000 + "ld: No space left on device\n") == ["disk-full"]


def test_heading_in_prose_is_not_the_first_error():
    [finding] = explain_text("Error:\n```\nRuntimeError:\nthe moon is wrong\n```\n")
    assert finding.evidence == "RuntimeError:\nthe moon is wrong"


TEST_LINK_ERROR = "FAILED: bin/a_test\na_test.cpp:(.text+0x1): undefined reference to `f()'\n"
TEST_LINK_ERROR += "collect2: error: ld returned 1 exit status\n"
CRASH_BACKTRACE = (
    "Program received signal SIGSEGV, Segmentation fault.\n#3  0x01 in initModule () from /x/libtorch_python.so\n"
)


@pytest.mark.parametrize(
    "log_separator", ["", "```\nand now\n```\n", "$ gdb python\n", "(pt) me@box:~/pt$ gdb python\n"]
)
def test_reports_cause_of_each_log_in_input(log_separator):
    assert set(get_kinds(TEST_LINK_ERROR + log_separator + CRASH_BACKTRACE)) == {
        "cpp-tests-fail-to-link",
        "foreign-libtorch-on-path",
    }
    assert set(get_kinds(CRASH_BACKTRACE + log_separator + TEST_LINK_ERROR)) == {
        "cpp-tests-fail-to-link",
        "foreign-libtorch-on-path",
    }


def test_reports_logs_in_input_order_without_duplicates():
    logs = [UNDECLARED_NAME, MISSING_PYTHON_HEADER, UNDECLARED_NAME.replace("mine", "other"), MISSING_PYTHON_HEADER]
    assert get_kinds("$ make\n".join(logs)) == ["compile-error", "python-headers-missing", "compile-error"]


def test_cause_suppresses_other_cause_only_in_same_log():
    disk_full = "ld: No space left on device\n"
    crash = "a.cpp:1:1: internal compiler error: in expand\n"
    assert get_kinds(disk_full + crash) == ["disk-full"]
    assert get_kinds(f"{disk_full}$ make\n{crash}") == ["disk-full", "compiler-internal-error"]


def test_second_configure_starts_new_log():
    cmake_run = "CMake Error at a.cmake:1 (message):\n  {}\n\n\n-- Configuring incomplete, errors occurred!\n"
    assert get_kinds(cmake_run.format("Failed to find nvToolsExt") + cmake_run.format("No moon"))[1:] == [
        "project-fatal-message"
    ]


def test_error_that_build_recovered_from_is_not_reported_as_error():
    probe = "g++: error: unrecognized command-line option '-mfancy'\n"
    assert [finding.severity for finding in explain_text(probe + "Successfully installed ext-1.0\n")] == ["note"]
    assert get_kinds(
        probe + "-- Build files have been written to: /b\n" + format_failed_step("mine.o", UNDECLARED_NAME)
    ) == ["compile-error"]
    [finding] = explain_text(
        "git: error: no tags\n" + PROGRESS_LINE * 99 + format_failed_step("gen.h", "gen: error: odd table\n")
    )
    assert "odd table" in finding.evidence


def test_success_of_another_package_does_not_downgrade_error():
    log = MISSING_PYTHON_HEADER + "ERROR: Failed building wheel for ext\nSuccessfully built other\n"
    assert get_kinds(log) == ["python-headers-missing"]


def test_suspicion_in_successful_build_is_warning():
    log = "nn.py:20: UserWarning: Failed to initialize NumPy: _ARRAY_API not found\nSuccessfully built ext\n"
    assert [finding.severity for finding in explain_text(log)] == ["warning"]


def test_cause_mentions_werror_only_if_compiler_error_does():
    error = "third_party/fbgemm/a.c:1:1: error: implicit declaration of 'f' [-Wimplicit-function-declaration]\n"
    [finding] = explain_text(format_failed_step("third_party/fbgemm/a.c.o", error))
    assert "-Werror" not in finding.cause
