"""The scheduler with real pytest processes, and a back end that has nothing to build."""

import os
import shutil
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import write_file

from torchforge.workflows.testing import plan as plans
from torchforge.workflows.testing import pytest_process
from torchforge.workflows.testing.python_tests import describe_results, execute_plan

RENDEZVOUS_SOURCE = """
import os, time
def test_meet():
    open(__name__, "w").close()
    while not (os.path.exists("test_a") and os.path.exists("test_b")):
        time.sleep(0.01)
"""


@pytest.fixture
def run_functions(tmp_path, tmp_path_factory, monkeypatch):
    """A function that writes test files, runs the named functions of each, and returns the status and the report."""
    plugin_directory = tmp_path_factory.mktemp("plugin")
    shutil.copytree(pytest_process._PLUGIN_DIRECTORY, plugin_directory, dirs_exist_ok=True)
    plugin = plugin_directory / "forge_pytest.py"
    source = plugin.read_text().replace("_GRACE_SECONDS = 5", "_GRACE_SECONDS = 0.1")
    plugin.write_text(source.replace("_EXIT_TIMEOUT_SECONDS = 30", "_EXIT_TIMEOUT_SECONDS = 3"))
    monkeypatch.setattr(pytest_process, "_PLUGIN_DIRECTORY", plugin_directory)
    backend = SimpleNamespace(
        root=tmp_path,
        reporter=SimpleNamespace(log_info=print),
        configuration=SimpleNamespace(python=SimpleNamespace(path=Path(sys.executable))),
        get_child_environment=lambda: os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
    )

    def run_functions(files, budget_seconds, *pytest_arguments):
        plan = plans.TestPlan(tmp_path, budget_seconds=budget_seconds, job_count=2)
        for path, (source, names) in files.items():
            write_file(tmp_path / path, source)
            tests = [plans.SelectedTest(path, name) for name in names]
            plan.add_function_run(path, tests, None, estimated_seconds=budget_seconds)
        return describe_results(plan, execute_plan(backend, plan, pytest_arguments), tmp_path)

    return run_functions


def test_files_run_in_parallel(run_functions):
    files = dict.fromkeys(["test/test_a.py", "test/test_b.py"], (RENDEZVOUS_SOURCE, ["test_meet"]))
    status, output = run_functions(files, 60)
    assert (status, output.document["unfinished"]) == (0, [])


def test_deadline_interrupts_a_test_and_keeps_earlier_failures(run_functions, monkeypatch):
    limits = pytest_process.RunLimits(deadline=time.time() + 600, test_seconds=1)
    monkeypatch.setattr("torchforge.workflows.testing.scheduler.RunScheduler._get_limits", lambda *_: limits)
    source = "import time\ndef test_last(): ...\ndef test_slow(): time.sleep(600)\ndef test_fails(): assert 0\n"
    status, output = run_functions({"test/test_a.py": (source, ["test_fails", "test_slow", "test_last"])}, 600)
    assert status == 1
    assert [failure["test"] for failure in output.document["failures"]] == ["test/test_a.py::test_fails"]
    assert sorted(output.document["unfinished"]) == ["test/test_a.py::test_last", "test/test_a.py::test_slow"]


def test_thread_that_outlives_a_failed_test_does_not_block_the_exit(run_functions):
    source = "from threading import *\ndef test_leak():\n    Thread(target=Event().wait).start()\n    assert 0\n"
    status, output = run_functions({"test/test_a.py": (source, ["test_leak"])}, None, "-x")
    assert status == 1
    assert output.text[-1].kind == "test-process-hung"
