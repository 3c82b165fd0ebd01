"""The plugin under a real pytest, with a stub harness that generates tests as PyTorch's does."""

import json
import os
import sys
from types import SimpleNamespace

import pytest
from support import run_command, write_file

from torchforge.common.directories import TARGET_SCRIPTS_DIRECTORY

HARNESS_SOURCE = """
class DeviceTypeTestBase:
    @classmethod
    def instantiate_test(cls, name, test, *, generic_cls=None):
        for _, suffix, *_ in test.parametrize_fn(test, generic_cls, cls):
            setattr(cls, f"{name}_{suffix}_cpu", lambda self: None)
"""
GENERATED_TESTS_SOURCE = """
from torch.testing._internal.common_device_type import DeviceTypeTestBase
class TestOps(DeviceTypeTestBase): ...
def template(): ...
template.parametrize_fn = lambda test, *_: ((test, op, {}, None) for op in ("lerp", "add", "mul"))
TestOps.instantiate_test("test_out", template)
TestOps.instantiate_test("test_like_lerp", template)
"""
COPIED_TESTS_SOURCE = """
import functools
from torch.testing._internal.common_device_type import DeviceTypeTestBase
def replace(test): return lambda self: test(self)
class Template:
    def test_add(self): ...
    def test_add_out(self): ...
    @replace
    def test_unwrapped(self): ...
    @replace
    def test_unwrapped_other(self): ...
class TestCopy: ...
for name in [name for name in vars(Template) if name.startswith("test")]:
    for device in ("cpu", "cuda"):
        setattr(TestCopy, f"{name}_{device}", functools.wraps(vars(Template)[name])(lambda self: None))
class TestOther:
    def test_add(self): ...
class TestOps(DeviceTypeTestBase):
    def test_out(self): ...
    def test_view(self): ...
for name in ("test_out", "test_view"):
    template = vars(TestOps)[name]
    delattr(TestOps, name)
    template.parametrize_fn = lambda test, *_: ((test, op, {}, None) for op in ("add", "mul"))
    TestOps.instantiate_test(name, template)
print("generated", [name for name in vars(TestOps) if name.startswith("test")])
"""
REPRODUCTION_COMMAND = "A=1 python test/test_fails.py TestIt.test_lerp"
FAILURE_MESSAGE = (
    f"wrong\n\nTo execute this test, run the following from the base repo dir:\n    {REPRODUCTION_COMMAND}\n\nThis"
)
CHECKOUT_FILES = {
    "torch/testing/_internal/common_device_type.py": HARNESS_SOURCE,
    # The name resembles no module, or Python 3.15 would append a suggestion to the error.
    "torch/broken.py": "import zzqq",
    "test/test_import_error.py": "raise RuntimeError('no such device')",
    "test/test_exit_success.py": "raise SystemExit(0)",
    "test/test_exit_failure.py": "raise SystemExit(3)",
    "test/test_missing_package.py": "import absent_package",
    "test/test_torch_is_broken.py": "import torch.broken",
    "test/test_ops.py": GENERATED_TESTS_SOURCE,
    "test/test_deletes_generated.py": f"{GENERATED_TESTS_SOURCE}del TestOps.test_out_add_cpu\n",
    "test/test_fails.py": f"def test_lerp():\n    raise Exception({FAILURE_MESSAGE!r})",
}
RAW_LOGGER_TEST_SOURCE = """
import logging
logger = logging.getLogger("raw")
logger.propagate = False
def test_log():
    logger.warning("no placeholders", 1, 2)
"""


def run_pytest(directory, *options):
    environment = os.environ | {
        "PYTHONPATH": str(TARGET_SCRIPTS_DIRECTORY / "pytest_plugin"),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-p", "forge_pytest", *options]
    return run_command(*command, cwd=directory, env=environment, check=False).stdout


@pytest.fixture(scope="module")
def filtered_run(tmp_path_factory):
    """The output and the reported events of a run with `-k lerp`, in which every file is optional."""
    directory = tmp_path_factory.mktemp("checkout")
    for path, text in CHECKOUT_FILES.items():
        write_file(directory / path, text)
    options = ["--forge-report=report", "--forge-only=lerp", "--continue-on-collection-errors", "-k", "lerp"]
    options += [f"--forge-optional={path}" for path in CHECKOUT_FILES]
    stdout = run_pytest(directory, *options)
    events = [json.loads(line)[:3] for line in (directory / "report").read_text().splitlines()]
    return SimpleNamespace(stdout=stdout, events=events)


def test_only_matching_tests_are_generated(filtered_run):
    # Only the file that deletes a generated test is collected without the filter, and has a test left to deselect.
    assert "1 failed, 8 passed, 2 skipped, 1 deselected, 3 errors" in filtered_run.stdout


def test_report_lists_failures_import_errors_and_skips(filtered_run):
    assert sorted(filtered_run.events) == [
        ["exiting", "", "1"],
        ["failed", "test/test_fails.py::test_lerp", REPRODUCTION_COMMAND],
        ["not-imported", "test/test_exit_failure.py", "The file exits during import: 3"],
        ["not-imported", "test/test_import_error.py", "RuntimeError: no such device"],
        ["not-imported", "test/test_torch_is_broken.py", "ModuleNotFoundError: No module named 'zzqq'"],
        ["skipped", "test/test_exit_success.py", "it exits during import"],
        ["skipped", "test/test_missing_package.py", "it needs the package absent_package"],
    ]


def test_selected_functions_run_with_all_their_variants(tmp_path):
    write_file(tmp_path / "torch/testing/_internal/common_device_type.py", HARNESS_SOURCE)
    write_file(tmp_path / "test_copied.py", COPIED_TESTS_SOURCE)
    names = [("Template::test_add", []), ("Template::test_unwrapped", []), ("TestOps::test_out", ["_mul_"])]
    write_file(tmp_path / "settings", json.dumps({"tests": [("test_copied.py", *name) for name in names]}))
    stdout = run_pytest(tmp_path, "--forge-settings=settings", "--collect-only", "-q", "-s")
    assert [line.removeprefix("test_copied.py::") for line in stdout.splitlines() if "::" in line] == [
        "TestCopy::test_add_cpu",
        "TestCopy::test_add_cuda",
        "TestCopy::test_unwrapped_cpu",
        "TestCopy::test_unwrapped_cuda",
        "TestOps::test_out_mul_cpu",
    ]
    assert "generated ['test_out_mul_cpu']" in stdout


def test_objects_are_not_frozen_at_exit(tmp_path):
    source = "import atexit, gc\natexit.register(lambda: print('frozen', gc.get_freeze_count()))\ndef test_lerp(): ..."
    write_file(tmp_path / "test_exit.py", source)
    assert "frozen 0" in run_pytest(tmp_path, "--forge-only=lerp")


def test_non_propagating_logger_is_not_captured(tmp_path):
    write_file(tmp_path / "test_logger.py", RAW_LOGGER_TEST_SOURCE)
    assert "1 passed" in run_pytest(tmp_path)
