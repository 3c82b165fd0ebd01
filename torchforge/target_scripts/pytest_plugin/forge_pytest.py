"""The pytest plugin of `forge test`. It runs under the target Python, and imports only its sibling module.

It stops PyTorch's harness from generating tests that are not selected, keeps a file that fails to import from ending
the session, enforces the time limits, and writes a report of events.
"""

from __future__ import annotations

import copy
import faulthandler
import functools
import gc
import importlib
import json
import logging
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from torchforge.target_scripts.pytest_plugin.forge_selection import FunctionSelection
else:
    from forge_selection import FunctionSelection

_UTILITIES_MODULE = "torch.testing._internal.common_utils"
_HARNESS_MODULE = "torch.testing._internal.common_device_type"
_REPRODUCTION_COMMAND = re.compile(
    r"To execute this test, run the following from the base repo dir:\n(?:E | )\s*(\S.*)"
)
_MISSING_MODULE_ERROR = re.compile(r"ModuleNotFoundError: No module named '(\w+)'")
_TORCH_LIBRARY_FRAME = re.compile(r"\btorch/(?!testing/)\S*\.py")
# After the deadline, a test that has started gets this long to finish.
_DEADLINE_GRACE_SECONDS = 5
_EXIT_TIMEOUT_SECONDS = 30


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("forge")
    group.addoption("--forge-report", help="append a line of JSON to this file for each event")
    group.addoption("--forge-settings", help="a JSON file with the test functions to run and the time limits")
    group.addoption(
        "--forge-only", action="append", default=[], help="generate only tests whose name has one of these substrings"
    )
    group.addoption(
        "--forge-optional", action="append", default=[], help="skip this file if it imports a missing package"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_ForgePlugin(config), "forge")


class _ForgePlugin:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._settings: dict[str, Any] = {}
        settings_path = config.getoption("forge_settings")
        if settings_path:
            with open(settings_path, encoding="utf-8") as file:
                self._settings = json.load(file)
        self._selection = None
        if self._settings.get("tests"):
            self._selection = FunctionSelection(self._settings["tests"])
        self._generation_filter = _GenerationFilter(config.getoption("forge_only"), self._selection)
        self._is_xdist_worker = hasattr(config, "workerinput")
        self._deadline = None if self._is_xdist_worker else self._settings.get("deadline")
        self._serial_items: list[pytest.Item] = []
        self._start_times: dict[str, float] = {}
        self._outcomes: dict[str, set[str]] = {}
        self._deadline_timer: threading.Timer | None = None
        self._is_past_deadline = False
        self._has_failure = False
        self._session: pytest.Session | None = None

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session
        if self._deadline:
            # A process that a script starts in the background ignores SIGINT.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            self._set_deadline(self._deadline)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Report the function of each test. PyTorch's conftest.py has by now removed those that it would skip."""
        for item in [*session.items, *self._serial_items]:
            test = self._selection and self._selection.find_test_for_item(item)
            if test:
                self._write_event("collected", item.nodeid, test.test_id)
        if self._deadline:
            self._set_deadline(min(self._deadline, time.time() + self._settings["test_seconds"]))

    def _set_deadline(self, deadline: float) -> None:
        self._deadline = deadline
        if self._deadline_timer:
            self._deadline_timer.cancel()
        self._deadline_timer = threading.Timer(
            deadline + _DEADLINE_GRACE_SECONDS - time.time(), self._interrupt_session
        )
        self._deadline_timer.daemon = True
        self._deadline_timer.start()

    def _interrupt_session(self) -> None:
        """Raise KeyboardInterrupt in the main thread, after which pytest still prints the earlier failures."""
        self._is_past_deadline = True
        os.kill(os.getpid(), signal.SIGINT)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._deadline_timer:
            self._deadline_timer.cancel()
        if self._settings.get("test_timeout"):
            faulthandler.cancel_dump_traceback_later()
        for node_id, start_time in self._start_times.items():
            self._write_event("interrupted", node_id, seconds=time.monotonic() - start_time)
        if self._is_past_deadline:
            self._write_event("deadline", "")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED if self._has_failure else pytest.ExitCode.OK

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._is_past_deadline:
            terminalreporter.write_line("forge stopped this file, because its share of the time budget is over.")

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        """Prepare the exit of the interpreter."""
        # Frozen objects are never finalized, and nanobind reports each of its own as a leak.
        gc.unfreeze()
        if self._session and self._config.getoption("forge_report") and not self._is_xdist_worker:
            self._write_event("exiting", "", str(int(self._session.exitstatus)))
            # A failed test may leave a thread or a child process that the interpreter would join forever.
            sys.stdout.flush()
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_EXIT_TIMEOUT_SECONDS)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection(self) -> Generator[None, Any, None]:
        """Pause the garbage collector, because importing the OpInfo database creates many long-lived objects."""
        should_pause = self._generation_filter.is_enabled and gc.isenabled()
        if should_pause:
            gc.disable()
        yield
        if should_pause:
            gc.freeze()
            gc.enable()

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        """Wrap the collection of a file, to filter its generated tests and to catch an exit during its import."""
        if not isinstance(collector, pytest.Module):
            return
        self._generation_filter.start_file(f"{self._config.rootpath.name} {collector.nodeid}")
        original_collect = collector.collect

        def collect_file() -> Any:
            try:
                return self._generation_filter.collect_tests(original_collect)
            except SystemExit as exit_request:
                if exit_request.code:
                    raise collector.CollectError(f"The file exits during import: {exit_request.code}") from None
                # PyTorch's test files exit with status 0 if the build lacks the feature that they test.
                pytest.skip("it exits during import", allow_module_level=True)

        collector.collect = collect_file  # type: ignore[method-assign]

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        """Drop the unselected tests, and skip an optional file that lacks only a third-party package."""
        outcome = yield
        report = outcome.get_result()
        if self._selection and report.passed:
            report.result = [
                node
                for node in report.result
                if not isinstance(node, pytest.Item) or self._selection.find_test_for_item(node)
            ]
        if not report.failed or collector.nodeid not in self._config.getoption("forge_optional"):
            return
        match = _MISSING_MODULE_ERROR.search(report.longreprtext)
        if not match:
            return
        package = match[1]
        is_checkout_package = (self._config.rootpath / package).exists()
        if not is_checkout_package and not _TORCH_LIBRARY_FRAME.search(report.longreprtext):
            report.outcome = "skipped"
            report.longrepr = (collector.nodeid, 0, f"it needs the package {package}")

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Remove the tests that this process must not run, and under a deadline order the others by priority."""
        if not self._selection:
            return
        excluded_node_ids = set(self._settings.get("excluded_node_ids", ()))
        if self._settings.get("is_parallel"):
            # PyTorch marks the tests that need most of the machine's memory.
            self._serial_items = [item for item in items if item.get_closest_marker("serial")]
            excluded_node_ids.update(item.nodeid for item in self._serial_items)
        tests = {item: self._selection.find_test_for_item(item) for item in items}
        positions = {item: test.position for item, test in tests.items() if test}
        items[:] = [item for item in positions if item.nodeid not in excluded_node_ids]
        if self._settings.get("deadline"):
            items.sort(key=positions.__getitem__)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        """Omit `item` after the deadline, and otherwise start its timeout."""
        if self._deadline and time.time() > self._deadline:
            self._is_past_deadline = True
            return True
        if self._settings.get("test_timeout"):
            faulthandler.dump_traceback_later(self._settings["test_timeout"], exit=True, file=2)
        return None

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if self._selection:
            self._start_times[nodeid] = time.monotonic()
            self._write_event("started", nodeid)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        outcomes = self._outcomes.pop(nodeid, set())
        if nodeid in self._start_times:
            outcome = next((outcome for outcome in ("failed", "passed") if outcome in outcomes), "skipped")
            self._write_event("completed", nodeid, outcome, time.monotonic() - self._start_times.pop(nodeid))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._has_failure = True
            last_line = report.longreprtext.strip().rpartition("\n")[2]
            self._write_event("not-imported", report.nodeid, last_line.lstrip("E "))
        elif report.skipped and isinstance(report.longrepr, tuple):
            _path, _line_number, reason = report.longrepr
            self._write_event("skipped", report.nodeid, reason.replace("Skipped: ", ""))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        """Remove pytest's handlers from loggers that do not propagate.

        pytest 9 attaches handlers to them, and fails to format the records of PyTorch's LoggingTensor.
        """
        for logger in list(logging.root.manager.loggerDict.values()):
            if isinstance(logger, logging.Logger) and not logger.propagate:
                logger.handlers = [
                    handler for handler in logger.handlers if type(handler).__module__ != "_pytest.logging"
                ]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed or report.when == "call":
            self._outcomes.setdefault(report.nodeid, set()).add(report.outcome)
        if report.failed:
            self._has_failure = True
            commands = _REPRODUCTION_COMMAND.findall(report.longreprtext) or [""]
            self._write_event("failed", report.nodeid, commands[-1].strip())

    def _write_event(self, kind: str, node_id: str, detail: str = "", seconds: float = 0) -> None:
        """Append a line to the report, which `workflows/testing/pytest_process.py` reads."""
        report_path = self._config.getoption("forge_report")
        # The controller of pytest-xdist receives the reports of all its workers, but collects no test itself.
        if report_path and (kind == "collected" or not self._is_xdist_worker):
            with open(report_path, "a", encoding="utf-8") as file:
                file.write(json.dumps([kind, node_id, detail, seconds]) + "\n")


class _GenerationFilter:
    """Makes PyTorch's harness generate only the tests in `selection`, or those with one of `substrings` in their name.

    The harness generates a test for each operator, device and dtype: about 50,000, of which -k may select a hundred.
    """

    def __init__(self, substrings: list[str], selection: FunctionSelection | None) -> None:
        self.is_enabled = bool(substrings or selection)
        self._substrings = substrings
        self._selection = selection
        self._file_label = ""
        self._has_omitted_tests = False
        self._is_harness_patched = False

    def start_file(self, file_label: str) -> None:
        """Begin a new test file. `file_label` has the parts of its path that -k matches."""
        self._file_label = file_label
        self._has_omitted_tests = False

    def collect_tests(self, collect: Callable[[], Any]) -> Any:
        """Call `collect` with the filter applied. If that fails after a test was omitted, call it again unfiltered."""
        if self.is_enabled and not self._is_harness_patched:
            self._is_harness_patched = True
            self._patch_harness()
        try:
            return collect()
        except Exception:
            if not self._has_omitted_tests:
                raise
        # Some files mark or delete generated tests by name, and fail if those do not exist.
        self.is_enabled = False
        try:
            return collect()
        finally:
            self.is_enabled = True

    def _patch_harness(self) -> None:
        try:
            base_class = importlib.import_module(_HARNESS_MODULE).DeviceTypeTestBase
            original_instantiate_test = base_class.instantiate_test.__func__
        except Exception:
            # The test file will hit the same error, and pytest reports it there.
            return

        def instantiate_test(cls: type, name: str, test: Any, *, generic_cls: type | None = None) -> None:
            accept_suffix = functools.partial(self._accept_variant, cls, name, test)
            parametrize = getattr(test, "parametrize_fn", None)
            if parametrize is None:
                if accept_suffix(""):
                    original_instantiate_test(cls, name, test, generic_cls=generic_cls)
            elif self._accept_template(name, test):
                test.parametrize_fn = _wrap_parametrization(parametrize, accept_suffix)
                try:
                    original_instantiate_test(cls, name, test, generic_cls=generic_cls)
                finally:
                    test.parametrize_fn = parametrize

        base_class.instantiate_test = classmethod(instantiate_test)
        utilities: Any = sys.modules.get(_UTILITIES_MODULE)
        if hasattr(utilities, "instantiate_parametrized_tests"):
            utilities.instantiate_parametrized_tests = self._wrap_instantiation(
                utilities.instantiate_parametrized_tests
            )

    def _wrap_instantiation(self, instantiate: Callable[[type], type]) -> Callable[[type], type]:
        """Return a replacement for `instantiate_parametrized_tests` that first removes the unselected templates."""

        @functools.wraps(instantiate)
        def instantiate_selected_tests(generic_cls: type) -> type:
            for name, test in list(vars(generic_cls).items()):
                is_template = name.startswith("test") and hasattr(test, "parametrize_fn")
                if is_template and not self._accept_template(name, test):
                    delattr(generic_cls, name)
            return instantiate(generic_cls)

        return instantiate_selected_tests

    def _accept_template(self, name: str, test: Any) -> bool:
        """Return whether to generate any test from the function `test` with the name `name`. Record an omission."""
        if not self.is_enabled or not self._selection or self._selection.needs_variant(name, test, None):
            return True
        self._has_omitted_tests = True
        return False

    def _accept_variant(self, cls: type, name: str, test: Any, suffix: str) -> bool:
        """Return whether to generate `name` with `suffix`, which lacks the device and dtype. Record an omission."""
        if not self.is_enabled:
            return True
        if self._selection:
            is_accepted = self._selection.needs_variant(name, test, suffix)
        else:
            text = f"{self._file_label} {cls.__name__} {name}_{suffix}_".lower()
            is_accepted = any(substring in text for substring in self._substrings)
        self._has_omitted_tests |= not is_accepted
        return is_accepted


def _wrap_parametrization(parametrize: Any, accept_suffix: Callable[[str], bool]) -> Callable[..., Iterator[Any]]:
    """Return a replacement for a test's `parametrize_fn` that yields only the accepted variants."""

    def iter_accepted_variants(*args: Any, **kwargs: Any) -> Iterator[Any]:
        for variant in _filter_operators(parametrize, accept_suffix)(*args, **kwargs):
            name_suffix = variant[1]
            if accept_suffix(name_suffix):
                yield variant

    return iter_accepted_variants


def _filter_operators(parametrize: Any, accept_suffix: Callable[[str], bool]) -> Any:
    """If `parametrize` belongs to a single `@ops` decorator, remove operators before their variants are created."""
    decorator = getattr(parametrize, "__self__", None)
    if type(decorator).__name__ != "ops":
        return parametrize
    filtered_decorator: Any = copy.copy(decorator)
    filtered_decorator.op_list = [op for op in filtered_decorator.op_list if accept_suffix(op.formatted_name)]
    if not filtered_decorator.op_list:
        # The decorator raises an error for an empty list.
        return lambda *args, **kwargs: ()
    return filtered_decorator._parametrize_test
