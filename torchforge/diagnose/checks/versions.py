"""Report incompatible versions in cases where the resolver has no alternative candidate."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
lazy import tomllib

lazy from packaging.specifiers import SpecifierSet

from torchforge.checkout.architectures import ARCHITECTURE_MODULE
from torchforge.checkout.release_metadata import read_release
from torchforge.checkout.releases import Release, load_releases
from torchforge.common.errors import Finding, Severity
from torchforge.common.files import glob_sorted, read_text_if_readable
from torchforge.common.versions import Version, exceeds_series, format_version, parse_version
from torchforge.diagnose.catalog import create_finding
from torchforge.diagnose.checks.features import satisfies_conditions
from torchforge.diagnose.checks.try_compile import get_compiler_flags
from torchforge.diagnose.checks.workarounds import FBGEMM_FLAGS
from torchforge.discovery.cuda_releases import load_cuda_releases
from torchforge.resolve.environment import format_pip_command
from torchforge.resolve.plan import Plan


@dataclass(frozen=True)
class _FailingCombination:
    """One table of `combinations.toml`, which describes the fields."""

    finding: str
    versions: Mapping[str, str]
    features: Sequence[str] = ()
    file: str = ""
    has: str = ""
    lacks: str = ""
    unless_flag: str = ""


def check_versions(plan: Plan, environ: Mapping[str, str]) -> Iterator[Finding]:
    yield from _check_release_limits(plan)
    yield from _check_numpy_version(plan)
    yield from _check_nvtx_library(plan)
    yield from _check_architecture_syntax(plan)
    yield from _check_failing_combinations(plan)


def _format_release(plan: Plan) -> str:
    return f"{plan.checkout.package} {format_version(plan.checkout.version[:2])}"


def _check_release_limits(plan: Plan) -> Iterator[Finding]:
    checkout = plan.checkout
    releases = load_releases(checkout.package)
    if not releases:
        return
    latest_version = max(releases)
    release = read_release(checkout.root, checkout.package, checkout.version[:2])
    if checkout.version[:2] > latest_version and not (release.max_python_version and release.wheel_cuda_versions):
        max_version = format_version(latest_version)
        yield create_finding("version-newer-than-known", version=_format_release(plan), max_version=max_version)
    toolkit = plan.selection.toolkit
    if toolkit and toolkit.version[:2] > max(load_cuda_releases()):
        max_version = format_version(max(load_cuda_releases()))
        yield create_finding("version-newer-than-known", version=toolkit, max_version=max_version)
    yield from _check_python_version(plan, release, releases[latest_version])
    yield from _check_documented_cudnn_version(plan, release)


def _check_python_version(plan: Plan, release: Release, latest_release: Release) -> Iterator[Finding]:
    version = plan.machine.python.version[:2]
    max_version = parse_version(release.max_python_version)
    if not max_version or version <= max_version:
        return
    template_name = "python-version-unsupported"
    severity: Severity = "error"
    if max_version >= parse_version(latest_release.max_python_version):
        # No release in forge's table supports this Python, so it is not known to fail.
        template_name = "version-newer-than-known/python"
        severity = "note"
    elif version == (max_version[0], max_version[1] + 1):
        # Support for the next Python is added one release before it is declared, so this often builds.
        severity = "warning"
    yield create_finding(
        template_name,
        severity=severity,
        version=format_version(version),
        release=_format_release(plan),
        max_version=format_version(max_version),
    )


def _check_documented_cudnn_version(plan: Plan, release: Release) -> Iterator[Finding]:
    cudnn = plan.selection.libraries.get("cudnn")
    min_version = release.confirmed_min_versions.get("cudnn", ())
    if cudnn and cudnn.version and cudnn.version < min_version:
        yield create_finding(
            "cudnn-too-old/documented",
            version=format_version(cudnn.version),
            release=_format_release(plan),
            min_version=format_version(min_version),
        )


def _check_numpy_version(plan: Plan) -> Iterator[Finding]:
    python = plan.machine.python
    numpy = python.distributions.get("numpy")
    if not numpy or not plan.settings.is_enabled("USE_NUMPY", default=True):
        return
    max_version = plan.checkout.version_constraints.max_versions.get("numpy", ())
    if exceeds_series(parse_version(numpy.version), max_version):
        yield create_finding(
            "numpy2-incompatible",
            version=numpy.version,
            release=_format_release(plan),
            max_version=max_version[0],
            command=format_pip_command(python, "install", f"numpy<{max_version[0] + 1}"),
        )


def _check_nvtx_library(plan: Plan) -> Iterator[Finding]:
    toolkit = plan.selection.toolkit
    identifiers = plan.checkout.cmake_identifiers
    needs_library = bool(identifiers & {"nvToolsExt", "LIBNVTOOLSEXT"}) and "nvtx3" not in identifiers
    if not toolkit or not needs_library:
        return
    if not any(glob_sorted(directory, "libnvToolsExt.so*") for directory in toolkit.library_dirs):
        yield create_finding("nvtoolsext-missing", toolkit=toolkit)


def _check_architecture_syntax(plan: Plan) -> Iterator[Finding]:
    """Match each architecture against the checkout's own pattern. Older ones reject `9.0a`, `10.0` or `12.0f`."""
    pattern = plan.checkout.architecture_syntax.number_pattern
    for architecture in plan.selection.architectures:
        if not re.match(pattern, str(replace(architecture, ptx=False))):
            evidence = f"cmake/{ARCHITECTURE_MODULE}"
            yield create_finding("gpu-arch-unknown-to-pytorch", evidence, architecture=architecture)


def _check_failing_combinations(plan: Plan) -> Iterator[Finding]:
    versions = _get_component_versions(plan)
    tables = tomllib.loads(Path(__file__).with_name("combinations.toml").read_text(encoding="utf-8"))
    for table in tables.get(plan.checkout.package, ()):
        combination = _FailingCombination(**table)
        if _matches_combination(combination, plan, versions):
            yield create_finding(
                combination.finding, combination.file, severity=None, fbgemm_flags=FBGEMM_FLAGS, **versions
            )


def _get_component_versions(plan: Plan) -> dict[str, str]:
    """Return the versions of the package, compiler, toolkit and libraries, by the names in `combinations.toml`."""
    selection = plan.selection
    versions: dict[str, Version] = {name: library.version for name, library in selection.libraries.items()}
    versions[plan.checkout.package] = plan.checkout.version
    if selection.compiler:
        versions[selection.compiler.family] = selection.compiler.version
    if selection.toolkit:
        versions["cuda"] = selection.toolkit.version[:2]
    return {name: format_version(version) for name, version in versions.items() if version}


def _matches_combination(combination: _FailingCombination, plan: Plan, versions: Mapping[str, str]) -> bool:
    for name, specifier in combination.versions.items():
        if name not in versions or versions[name] not in SpecifierSet(specifier):
            return False
    if combination.file:
        text = read_text_if_readable(plan.checkout.root / combination.file)
        if not text or combination.has not in text or (combination.lacks and combination.lacks in text):
            return False
    if combination.unless_flag and combination.unless_flag in " ".join(get_compiler_flags(plan, "CXXFLAGS")):
        return False
    return satisfies_conditions(plan, combination.features)
