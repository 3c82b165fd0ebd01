"""Checks that the target Python, the build tools and the options are compatible with the checkout."""

import shlex
from collections.abc import Iterable, Iterator
from typing import NamedTuple

lazy from packaging.requirements import InvalidRequirement, Requirement
lazy from packaging.version import InvalidVersion

from torchforge.checkout.packaging import parse_requirement_name
from torchforge.checkout.path_validation import check_path_characters
from torchforge.checkout.tree import Checkout
from torchforge.common.errors import Finding, Severity, suggest_closest
from torchforge.common.versions import Version, format_version
from torchforge.discovery.machine import Machine
from torchforge.discovery.python import TargetPython
from torchforge.discovery.tools import MIN_CCACHE_VERSION
from torchforge.settings.layer import parse_boolean
from torchforge.settings.model import Settings

_STANDARD_BUILD_TYPES = ("Release", "Debug", "RelWithDebInfo", "MinSizeRel")
_BOOLEAN_OPTION_PREFIXES = ("USE_", "BUILD_")
# Only setup.py needs these. `forge setup` installs those that a checkout declares, but a build does not require them.
_SETUP_PY_REQUIREMENTS = frozenset({"wheel", "requests", "astunparse", "future", "cffi", "dataclasses"})


class UnmetRequirements(NamedTuple):
    missing: list[str]
    mismatched: dict[str, str]
    """The installed version for each requirement that it does not satisfy."""


def check_build_environment(checkout: Checkout, settings: Settings, machine: Machine) -> Iterator[Finding]:
    python = machine.python
    yield from _check_min_version("Python", python.version, checkout, "Specify a newer one with `--python EXE`.")
    cmake_fix = "Run `pip install --upgrade cmake` in forge's own environment."
    yield from _check_min_version("CMake", machine.tools.cmake.version, checkout, cmake_fix)
    yield from _check_python_paths(python)
    yield from check_requirements(python, _list_build_requirements(checkout, settings), "build", "error")
    yield from check_requirements(python, checkout.packaging.run_requirements, "run-time", "warning")
    if machine.tools.ccache is None and settings.is_enabled("USE_CCACHE", default=True):
        yield Finding(
            "ccache-missing",
            "warning",
            f"ccache {format_version(MIN_CCACHE_VERSION)} or newer is not on PATH, "
            "so every preset or branch switch compiles from scratch.",
            fix="Install it (`apt install ccache`, `dnf install ccache` or `conda install -c conda-forge ccache`) "
            "and run `forge configure` again.",
        )
    yield from _check_options(checkout, settings)


def check_requirements(
    python: TargetPython, requirements: Iterable[str], purpose: str, severity: Severity
) -> Iterator[Finding]:
    """Yield a `<purpose>-requirements-missing` finding if `python` does not satisfy `requirements`.

    It has `severity` if a package is missing. Another version of a package often works, so that is only a warning.
    """
    missing, mismatched = find_unmet_requirements(python, requirements)
    if not missing and not mismatched:
        return
    descriptions = missing + [f"{requirement} (it has {version})" for requirement, version in mismatched.items()]
    yield Finding(
        f"{purpose}-requirements-missing",
        severity if missing else "warning",
        f"The target Python lacks {purpose} requirements: {', '.join(descriptions)}.",
        fix=f"Run: {format_pip_command(python, 'install', *missing, *mismatched)}",
    )


def find_unmet_requirements(python: TargetPython, requirements: Iterable[str]) -> UnmetRequirements:
    """Return the `requirements` that apply to `python` and that it does not satisfy. Invalid ones are ignored."""
    missing = []
    mismatched = {}
    for line in requirements:
        try:
            requirement = Requirement(line)
            if requirement.marker and not requirement.marker.evaluate({**python.markers, "extra": ""}):
                continue
            name_and_specifier = f"{requirement.name}{requirement.specifier}"
            installed = python.distributions.get(parse_requirement_name(line))
            if installed is None:
                missing.append(name_and_specifier)
            elif installed.version and not requirement.specifier.contains(installed.version, prereleases=True):
                mismatched[name_and_specifier] = installed.version
        except InvalidRequirement, InvalidVersion:
            continue
    return UnmetRequirements(list(dict.fromkeys(missing)), mismatched)


def get_pip_arguments(python: TargetPython, subcommand: str, *arguments: str) -> list[str]:
    """Return the command line that runs pip's `subcommand` for `python`, through uv if the environment has no pip."""
    if "pip" in python.distributions:
        return [str(python.executable), "-m", "pip", subcommand, *arguments]
    return ["uv", "pip", subcommand, "--python", str(python.executable), *arguments]


def format_pip_command(python: TargetPython, subcommand: str, *arguments: str) -> str:
    return shlex.join(get_pip_arguments(python, subcommand, *arguments))


def _check_min_version(title: str, version: Version, checkout: Checkout, fix: str) -> Iterator[Finding]:
    name = title.lower()
    min_version = checkout.version_constraints.min_versions.get(name, ())
    if version < min_version:
        cause = f"{title} is {format_version(version)}, and this checkout needs {format_version(min_version)} or newer."
        yield Finding(f"{name}-too-old", "error", cause, fix=fix)


def _check_python_paths(python: TargetPython) -> Iterator[Finding]:
    """Yield an error for the first path of `python` that contains an unsupported character."""
    for path in (python.executable, python.site_packages, python.include_dir):
        error = check_path_characters(path, "The target Python's", "Use one in a path without it.")
        if error:
            yield error
            return


def _list_build_requirements(checkout: Checkout, settings: Settings) -> list[str]:
    unused_names = set(_SETUP_PY_REQUIREMENTS)
    if not settings.is_enabled("USE_NUMPY", default=True):
        unused_names.add("numpy")
    return [line for line in checkout.packaging.build_requirements if parse_requirement_name(line) not in unused_names]


def _check_options(checkout: Checkout, settings: Settings) -> Iterator[Finding]:
    """Yield a finding for each option whose name or value is probably misspelled."""
    identifiers = checkout.cmake_identifiers
    for name, (value, origin) in settings.options.items():
        if name.upper().startswith(_BOOLEAN_OPTION_PREFIXES) and name not in identifiers:
            valid_names = sorted(option for option in identifiers if option.startswith(_BOOLEAN_OPTION_PREFIXES))
            cause = f"This checkout's own CMake files never mention {name}."
            fix = suggest_closest(name.upper(), valid_names).strip()
            # This is only a note, because a third-party project in the checkout may read the option.
            yield Finding("unknown-option", "note", cause, f"It comes from {origin}.", fix)
        elif name.startswith(_BOOLEAN_OPTION_PREFIXES) and value.isalpha() and parse_boolean(value) is None:
            cause = f"{name} is '{value}' ({origin}), and CMake treats any unrecognized value as true."
            yield Finding("bad-setting", "warning", cause, fix="Use 1 or 0.")
        elif name == "CMAKE_BUILD_TYPE" and value and value not in _STANDARD_BUILD_TYPES and value not in identifiers:
            cause = f"The build type '{value}' ({origin}) defines no compiler flags: no -DNDEBUG, and no -g."
            yield Finding("bad-setting", "warning", cause, fix=suggest_closest(value, _STANDARD_BUILD_TYPES).strip())
