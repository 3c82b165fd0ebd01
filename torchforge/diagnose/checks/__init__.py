"""Detect, before a build, the failures that the resolver's constraints do not cover."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from torchforge.common.errors import Finding, sort_by_severity
from torchforge.diagnose.checks import (
    compiler_cache,
    compilers,
    driver,
    libraries,
    merge_conflicts,
    nccl_ep,
    pytorch_headers,
    remote_services,
    resources,
    shadowing,
    submodules,
    variables,
    versions,
    workarounds,
)
from torchforge.diagnose.foreign_torch import remove_foreign_torch_paths
from torchforge.resolve.plan import Plan

Check = Callable[[Plan, Mapping[str, str]], Iterable[Finding]]
"""A function of the plan and the shell's environment."""

COMPILER_CHECKS: tuple[Check, ...] = (
    merge_conflicts.check_merge_conflicts,
    compilers.check_host_compiler,
    compilers.check_cuda_compiler,
    compilers.check_python_headers,
    compiler_cache.check_cache_directory,
    remote_services.check_remote_services,
)
"""The checks for a build that compiles against an installed torch."""

# Findings are reported in this order, so each check precedes those whose failures it can explain.
_SOURCE_BUILD_CHECKS: tuple[Check, ...] = (
    merge_conflicts.check_merge_conflicts,
    submodules.check_submodules,
    nccl_ep.check_clone,
    versions.check_versions,
    resources.check_resources,
    libraries.check_libraries,
    shadowing.check_shadowing,
    compilers.check_host_compiler,
    compilers.check_cuda_compiler,
    pytorch_headers.check_host_headers,
    pytorch_headers.check_cuda_headers,
    compilers.check_python_headers,
    compiler_cache.check_cache_directory,
    driver.check_driver,
    remote_services.check_remote_services,
)


def run_checks(
    plan: Plan,
    environ: Mapping[str, str],
    checks: tuple[Check, ...] = _SOURCE_BUILD_CHECKS,
    package_directory: Path | None = None,
) -> Plan:
    """Run `checks` concurrently, and return `plan` with their findings (root cause first) and workarounds.

    `package_directory` is the torch package that will be loaded. It defaults to the one in the checkout.
    """
    with ThreadPoolExecutor(len(checks)) as pool:
        results = pool.map(lambda check: list(check(plan, environ)), checks)
        check_findings = [finding for result in results for finding in result]
    package_directory = package_directory or plan.checkout.root / plan.checkout.package
    _, path_findings = remove_foreign_torch_paths(environ, package_directory.parent, package_directory.name)
    findings = [*variables.check_variables(plan, environ), *plan.findings, *check_findings, *path_findings]
    return replace(workarounds.apply_workarounds(plan, check_findings), findings=tuple(sort_by_severity(findings)))
