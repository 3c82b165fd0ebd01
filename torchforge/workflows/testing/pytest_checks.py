"""Check that the target Python can run the checkout's tests."""

import os
import re
from dataclasses import replace

from torchforge.backends.interface import Backend
from torchforge.checkout.packaging import read_packaging
from torchforge.common.errors import ForgeError, has_error
from torchforge.common.files import read_text_if_readable
from torchforge.common.versions import parse_version
from torchforge.discovery.python import TargetPython, inspect_python
from torchforge.resolve.environment import check_requirements, format_pip_command
from torchforge.runtime.files import get_file_signature, read_text_or_empty, write_if_changed
from torchforge.tools.process import run_captured

NO_TESTS_COLLECTED_STATUS = 5
_COLLECTION_TIMEOUT_SECONDS = 300
_MAX_EVIDENCE_LENGTH = 300


def check_test_requirements(backend: Backend) -> None:
    """Raise ForgeError if the target Python lacks pytest or another test requirement. Call this before the build."""
    python = _inspect_target_python(backend)
    requirements = read_packaging(backend.root).test_requirements
    findings = [
        replace(finding, fix=f"{finding.fix}\nOr let forge install it: forge setup")
        for finding in check_requirements(python, requirements, "test", "error")
        if finding.kind not in backend.configuration.skipped_checks
    ]
    if has_error(findings):
        raise ForgeError.from_findings(findings)
    backend.reporter.report_findings(findings)


def check_runner_plugins(backend: Backend) -> None:
    """Raise ForgeError if the target Python lacks one of the pytest plugins that `test/run_test.py` lists."""
    python = _inspect_target_python(backend)
    runner_source = read_text_if_readable(backend.root / "test/run_test.py")
    plugins = re.findall(r'^ +"(pytest-[a-z]+)",$', runner_source, re.MULTILINE)
    findings = list(check_requirements(python, plugins, "test", "error"))
    if findings:
        raise ForgeError.from_findings(findings)


def check_conftest(backend: Backend) -> None:
    """Raise ForgeError if `test/conftest.py` is incompatible with the installed pytest. A success is cached.

    PyTorch's conftest.py uses pytest's internals, so each release works with only some versions of pytest.
    """
    conftest = backend.root / "test/conftest.py"
    if not conftest.exists():
        return
    python = _inspect_target_python(backend)
    pytest_version = ""
    if "pytest" in python.distributions:
        pytest_version = python.distributions["pytest"].version
    stamp_path = backend.log_directory / "conftest-loads"
    stamp = f"{python.executable} {pytest_version} {get_file_signature(conftest)}"
    if read_text_or_empty(stamp_path) == stamp:
        return
    command = [str(python.executable), "-m", "pytest", "--collect-only", "-q", "-p", "no:cacheprovider", str(conftest)]
    environment = backend.get_child_environment()
    result = run_captured(command, cwd=backend.root, env=environment, timeout=_COLLECTION_TIMEOUT_SECONDS)
    if result.status in (0, NO_TESTS_COLLECTED_STATUS):
        write_if_changed(stamp_path, stamp)
    elif _is_pytest_api_error(result.output):
        raise _create_incompatibility_error(python, pytest_version, result.output)


def _inspect_target_python(backend: Backend) -> TargetPython:
    """Inspect the target Python with PYTHONPATH applied, as it is for the tests."""
    return inspect_python(str(backend.configuration.python.path), "the configuration", os.environ, with_pythonpath=True)


def _is_pytest_api_error(output: str) -> bool:
    """Return whether `output` shows an error in pytest's internals. The test run itself reports other errors."""
    return "_pytest" in output or ("pytest" in output and "PluginValidationError" in output)


def _create_incompatibility_error(python: TargetPython, pytest_version: str, output: str) -> ForgeError:
    major_version = (parse_version(pytest_version) or (0,))[0]
    requirement = "pytest>=7.3,<9"
    if major_version >= 9:
        requirement = f"pytest<{major_version}"
    lines = output.splitlines()
    error_lines = [line for line in lines if "Error" in line or "Warning:" in line]
    return ForgeError(
        "pytest-incompatible",
        f"test/conftest.py does not load under pytest {pytest_version}.",
        evidence=(error_lines or lines)[-1][:_MAX_EVIDENCE_LENGTH],
        fix=f"Run: {format_pip_command(python, 'install', requirement)}",
    )
