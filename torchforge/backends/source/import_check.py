"""Verifies after a build that the target Python imports the built package."""

from collections.abc import Mapping
from pathlib import Path

from torchforge.common.errors import Finding, ForgeError
from torchforge.diagnose.audit import audit_build
from torchforge.resolve.configuration import Configuration
from torchforge.runtime.files import write_if_changed
from torchforge.tools import process
lazy from torchforge.diagnose.explain import explain_text

_IMPORT_TIMEOUT_SECONDS = 600


def check_import(configuration: Configuration, environment: Mapping[str, str], *, should_audit: bool) -> list[Finding]:
    """Import the package in the target Python, and return the findings of the audit if `should_audit` is true.

    Raise ForgeError if the import fails or resolves to another installation.
    """
    package = configuration.package
    # Outside the root of the checkout, only the registration can make the package importable.
    working_directory = configuration.records_directory
    code = f"import {package}; print({package}.__file__)"
    command = [str(configuration.python.path), "-X", "faulthandler", "-c", code]
    result = process.run_captured(command, cwd=working_directory, env=environment, timeout=_IMPORT_TIMEOUT_SECONDS)
    if not result.ok:
        raise _diagnose_import_failure(configuration, environment, result.output)
    imported_path = result.stdout.splitlines()[-1]
    if not Path(imported_path).resolve().is_relative_to(configuration.root):
        raise ForgeError(
            "other-torch-installed",
            f"The build is complete, but the target Python imports another {package}.",
            evidence=imported_path,
            fix="Uninstall that package, or remove its directory from PYTHONPATH.",
        )
    if not should_audit:
        return []
    return audit_build(configuration, environment, working_directory)


def _diagnose_import_failure(configuration: Configuration, environment: Mapping[str, str], output: str) -> ForgeError:
    """Save the `output` of the failed import, and return an error with the audit's findings first."""
    audit_findings = audit_build(configuration, environment, configuration.records_directory)
    log_path = configuration.records_directory / "import.log"
    write_if_changed(log_path, output + "\n")
    findings = explain_text(output, configuration.root, configuration.build_dir)
    errors = [finding for finding in findings if finding.severity == "error" or finding.kind == "upstream-fix"]
    cause = f"The build is complete, but `import {configuration.package}` fails."
    errors.append(Finding("import-failed", "error", cause))
    audited_kinds = {finding.kind for finding in audit_findings}
    new_errors = [finding for finding in errors if finding.kind not in audited_kinds]
    return ForgeError.from_findings([*audit_findings, *new_errors], log=log_path)
