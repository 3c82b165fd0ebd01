"""Cache a successful audit for `forge doctor` until an input of the loader changes."""

import json
from collections.abc import Mapping
from pathlib import Path

from torchforge.common.errors import Finding
from torchforge.diagnose.audit import audit_build, find_built_libraries
from torchforge.diagnose.audit.loader import get_loadable_paths
from torchforge.discovery.cache import run_cached_probe
from torchforge.discovery.loader import trace_load
from torchforge.discovery.python import TargetPython
from torchforge.resolve.configuration import Configuration

_RELEVANT_VARIABLE_PREFIXES = ("LD_", "PYTHON", "MKL_")


def audit_build_if_changed(
    configuration: Configuration, python: TargetPython, environ: Mapping[str, str], cwd: Path
) -> list[Finding]:
    """Run `audit_build`, unless it had no findings for the same files, variables and `configuration` before."""
    package_directory = configuration.package_directory
    libraries = find_built_libraries(package_directory)
    trace = trace_load(python.executable, get_loadable_paths(libraries, configuration), package_directory, environ)
    input_files = [
        *libraries,
        *trace.loaded.values(),
        *python.search_path,
        package_directory / "__init__.py",
        package_directory / "version.py",
    ]
    variables = sorted((name, value) for name, value in environ.items() if name.startswith(_RELEVANT_VARIABLE_PREFIXES))
    findings: list[Finding] = []

    def run_audit() -> bool:
        findings.extend(audit_build(configuration, environ, cwd))
        return not findings

    # `cached_probe` stores only a true result, so an audit with findings runs again.
    run_cached_probe(json.dumps(["audit", configuration.to_json(), variables, trace.missing]), input_files, run_audit)
    return findings
