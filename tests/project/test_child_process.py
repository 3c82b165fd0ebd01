"""`forge run`, and the exit status of a child process."""

import signal

import pytest
from shared_build import ADD_KERNEL, create_session_build_fixture
from support import write_file

pytestmark = pytest.mark.slow
project = create_session_build_fixture(is_up_to_date=False)


def test_run_builds_first_and_reserves_stdout_for_the_child(project):
    project.replace_text(ADD_KERNEL, "+ right", "- right")
    code = "import sys; from tinytorch import _C; print(_C.add([1], [2], False), sys.argv[1:]); sys.exit(7)"
    result = project.run_forge("run", "python", "-c", code, "-v", "--", "$x", check=False)
    assert result.returncode == 7
    assert result.stdout == "[-1.0] ['-v', '--', '$x']\n"


def test_missing_program_exits_with_status_127(project):
    assert project.run_forge("run", "no-such-program", check=False).returncode == 127


def test_crash_is_reported_with_its_signal(project):
    write_file(project.root / "test/test_crash.py", "import ctypes\ndef test_it(): ctypes.string_at(0)")
    result = project.run_forge("test", "-k", "crash", check=False)
    assert result.returncode == 128 + signal.SIGSEGV
    assert "crashed with SIGSEGV" in result.stderr
