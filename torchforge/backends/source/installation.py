"""Keeps the package registered and importable in the target Python, repeating only the steps whose inputs changed."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torchforge import __version__
from torchforge.checkout.build_outputs import read_built_version
from torchforge.common.errors import Finding, ForgeError, has_error
from torchforge.common.files import glob_sorted
from torchforge.reporter import Reporter
from torchforge.resolve.configuration import Configuration
from torchforge.runtime.files import get_file_signature, read_text_or_empty, write_if_changed
from torchforge.runtime.workspace import get_forge_directory
lazy from torchforge.backends.source.import_check import check_import
lazy from torchforge.checkout.tree import read_checkout
lazy from torchforge.diagnose.audit import compute_linkage_digest
lazy from torchforge.discovery.python import TargetPython, inspect_python
lazy from torchforge.distribution import registration
lazy from torchforge.resolve.environment import check_requirements

_FORMAT_VERSION = 1
_METADATA_INPUTS = ("pyproject.toml", "setup.py", "version.txt")
_SYMBOL_DIGEST_LENGTH = 12


@dataclass
class InstallationRecord:
    """`.forge/installed.json`: the inputs with which each step last succeeded. Without it, every step runs again."""

    site_packages: str = ""
    site_packages_signature: str = ""
    """Changes when a package is installed or removed."""
    registration_key: list[str] = field(default_factory=list)
    registered_files: list[str] = field(default_factory=list)
    audit_key: list[str] = field(default_factory=list)
    symbol_digests: list[str] = field(default_factory=list)
    """For each library, the digest of the symbols that it defined and referenced at the last successful import."""

    @classmethod
    def from_checkout(cls, root: Path) -> InstallationRecord:
        """Load the record under `root`. A missing, corrupt or incompatible file gives an empty record."""
        try:
            document = json.loads(read_text_or_empty(_get_record_path(root)))
            if document["format"] != _FORMAT_VERSION:
                return cls()
            return cls(
                site_packages=document["site_packages"],
                site_packages_signature=document["site_identity"],
                registration_key=document["registered_for"],
                registered_files=document["files"],
                audit_key=document["audited_for"],
                symbol_digests=document["imported_for"],
            )
        except KeyError, TypeError, ValueError:
            return cls()

    def save_to_checkout(self, root: Path) -> None:
        document = {
            "format": _FORMAT_VERSION,
            "site_packages": self.site_packages,
            "site_identity": self.site_packages_signature,
            "registered_for": self.registration_key,
            "files": self.registered_files,
            "audited_for": self.audit_key,
            "imported_for": self.symbol_digests,
        }
        write_if_changed(_get_record_path(root), json.dumps(document, indent=1) + "\n")

    def set_site_packages(self, site_packages: Path) -> None:
        self.site_packages = str(site_packages)
        self.site_packages_signature = get_file_signature(site_packages)

    def is_registered(self, configuration: Configuration) -> bool:
        """Return whether the registration is current for `configuration` and all of its files exist."""
        if self.registration_key != _compute_registration_key(configuration):
            return False
        return all(map(os.path.exists, self.registered_files))


def prepare_installation(configuration: Configuration, reporter: Reporter) -> None:
    """Raise ForgeError before compiling if registering the package would fail afterwards."""
    _log_if_other_environment_is_active(configuration, reporter)
    record = InstallationRecord.from_checkout(configuration.root)
    is_registered = record.is_registered(configuration)
    if is_registered and record.site_packages_signature == get_file_signature(record.site_packages):
        return

    checkout = read_checkout(configuration.root)
    python = _inspect_target_python(configuration)
    _report_or_raise(configuration, registration.check_registration(checkout, python), reporter)
    if not is_registered:
        # Registration is the last step, so read the metadata now to detect an error in it before an hour of compiling.
        checkout.build_system.read_metadata(python.executable, configuration.get_build_environment())
    if record.site_packages not in ("", str(python.site_packages)):
        registration.unregister_package(configuration.root, configuration.package, Path(record.site_packages))
    requirement_warnings = check_requirements(python, checkout.packaging.run_requirements, "run-time", "warning")
    _report_or_raise(configuration, requirement_warnings, reporter)
    record.set_site_packages(python.site_packages)
    # The installed packages may have changed, so the last successful import proves nothing.
    record.symbol_digests = []
    record.save_to_checkout(configuration.root)


def finish_installation(
    configuration: Configuration,
    get_environment: Callable[[], Mapping[str, str]],
    reporter: Reporter,
    *,
    has_run_steps: bool,
    skip_import_check: bool,
) -> None:
    """Register the package, then import it in `get_environment()` if the build may have broken the import.

    An import takes seconds, so it runs in two cases only. If the configuration or the dependencies between the
    libraries changed, it runs with an audit. If the symbols of a library changed, it runs unless `skip_import_check`
    is true, because a shared library links successfully even with an undefined symbol.
    """
    record = InstallationRecord.from_checkout(configuration.root)
    if not record.is_registered(configuration):
        _register_package(configuration, record)
    audit_key = _compute_audit_key(configuration, record.audit_key, has_run_steps=has_run_steps)
    symbol_digests = [
        path.read_text(encoding="utf-8")[:_SYMBOL_DIGEST_LENGTH]
        for path in glob_sorted(configuration.records_directory, "exports/*.txt.fit")
    ]
    should_audit = record.audit_key != audit_key
    should_check_symbols = record.symbol_digests != symbol_digests and not skip_import_check
    if not should_audit and not should_check_symbols:
        return

    # Clear the key first, so that the next build repeats a check that fails or is interrupted.
    record.audit_key = []
    record.save_to_checkout(configuration.root)
    with reporter.start_activity(f"Importing {configuration.package}"):
        findings = check_import(configuration, get_environment(), should_audit=should_audit)
    _report_or_raise(configuration, findings, reporter)
    record.audit_key = audit_key
    record.symbol_digests = symbol_digests
    record.save_to_checkout(configuration.root)


def _log_if_other_environment_is_active(configuration: Configuration, reporter: Reporter) -> None:
    python = configuration.python
    active_environment = os.environ.get("VIRTUAL_ENV")
    if active_environment and python.origin == "VIRTUAL_ENV" and not python.path.is_relative_to(active_environment):
        reporter.log_info(f"This builds for {python.path}, not the active environment; `forge configure` changes that.")


def _register_package(configuration: Configuration, record: InstallationRecord) -> None:
    python = _inspect_target_python(configuration)
    registered_files = registration.register_checkout(configuration, read_checkout(configuration.root), python)
    record.registered_files = [str(path) for path in registered_files]
    record.registration_key = _compute_registration_key(configuration)
    record.set_site_packages(python.site_packages)
    record.save_to_checkout(configuration.root)


def _compute_registration_key(configuration: Configuration) -> list[str]:
    """Return the inputs of the package metadata. The commit is not one, because querying the metadata takes seconds."""
    root = configuration.root
    version_without_commit = read_built_version(root, configuration.package).partition("+git")[0]
    version = configuration.environment.get("PYTORCH_BUILD_VERSION") or version_without_commit
    signatures = [get_file_signature(root / name) for name in _METADATA_INPUTS]
    return [__version__, str(configuration.python.path), str(root), version, *signatures]


def _compute_audit_key(configuration: Configuration, recorded_key: list[str], *, has_run_steps: bool) -> list[str]:
    """Return the inputs of the audit: the configure stamp, the target Python and the dependencies of the libraries."""
    configuration_key = [
        get_file_signature(configuration.records_directory / "configured"),
        str(configuration.python.path),
    ]
    if not has_run_steps and recorded_key[:-1] == configuration_key:
        # No library was relinked, so a no-op build need not read them.
        return recorded_key
    return [*configuration_key, compute_linkage_digest(configuration.package_directory)]


def _inspect_target_python(configuration: Configuration) -> TargetPython:
    return inspect_python(str(configuration.python.path), "the configuration", os.environ)


def _get_record_path(root: Path) -> Path:
    return get_forge_directory(root) / "installed.json"


def _report_or_raise(configuration: Configuration, findings: Iterable[Finding], reporter: Reporter) -> None:
    """Report the `findings` that `--skip-check` does not suppress, or raise them if one is an error."""
    active_findings = [finding for finding in findings if finding.kind not in configuration.skipped_checks]
    if has_error(active_findings):
        raise ForgeError.from_findings(active_findings)
    reporter.report_findings(active_findings)
