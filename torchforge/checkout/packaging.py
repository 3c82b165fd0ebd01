"""Reads requirements and entry points from `pyproject.toml` and `setup.py`, without running any of the tree's code."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
lazy import tomllib

from torchforge.checkout.setup_script import SetupScript
from torchforge.common.errors import ForgeError
from torchforge.common.files import read_text_if_readable
from torchforge.common.versions import Version, parse_version

# The presets refer to forge's copies of these programs, so the target Python does not need them.
_SUPPLIED_BY_FORGE = ("cmake", "ninja")
# PyTorch's test harness imports these before it runs any test.
_TEST_HARNESS_PACKAGES = frozenset({"expecttest", "hypothesis", "numpy", "psutil"})


@dataclass(frozen=True)
class PackagingMetadata:
    uses_scikit_build: bool
    min_python_version: Version
    build_requirements: tuple[str, ...]
    run_requirements: tuple[str, ...]
    test_requirements: tuple[str, ...]
    entry_points: Mapping[str, tuple[str, ...]]
    """The `name = module:function` lines of each group."""
    package_data: tuple[str, ...] = ()
    """Glob patterns for the data files that `setup.py` packages."""
    backend_variables: Mapping[str, str] = field(default_factory=dict)
    """See `BackendDeclarations.backend_variables`. Empty until the backend has been queried."""


def parse_requirement_name(requirement: str) -> str:
    """Return the normalized distribution name of `requirement`: `typing-extensions` for `Typing_Extensions>=4`."""
    match = re.match(r"[A-Za-z0-9._-]+", requirement.strip())
    if not match:
        return ""
    return re.sub(r"[_.]+", "-", match[0]).lower()


def read_packaging(root: Path) -> PackagingMetadata:
    """Return the metadata of the checkout at `root`. `pyproject.toml` takes precedence over `setup.py`."""
    pyproject = _read_pyproject(root / "pyproject.toml")
    build_system_table = pyproject.get("build-system", {})
    project_table = pyproject.get("project", {})
    uses_scikit_build = build_system_table.get("build-backend") == "scikit_build_core.build"
    setup_script = SetupScript("") if uses_scikit_build else _read_setup_script(root / "setup.py")
    min_python_version = parse_version(project_table.get("requires-python", ""))
    return PackagingMetadata(
        uses_scikit_build=uses_scikit_build,
        min_python_version=min_python_version or tuple(setup_script.get_first_literal("python_min_version")),
        build_requirements=_filter_build_requirements(build_system_table.get("requires", ())),
        run_requirements=tuple(project_table.get("dependencies") or setup_script.get_first_literal("install_requires")),
        test_requirements=_read_test_requirements(root),
        entry_points=setup_script.get_entry_points() | _get_project_entry_points(project_table),
        package_data=setup_script.get_package_data(),
    )


def _filter_build_requirements(requirements: Iterable[str]) -> tuple[str, ...]:
    """Return `requirements` without duplicates and without the programs that forge supplies."""
    return tuple(line for line in dict.fromkeys(requirements) if parse_requirement_name(line) not in _SUPPLIED_BY_FORGE)


def _read_test_requirements(root: Path) -> tuple[str, ...]:
    requirements = ["pytest"]
    for line in read_text_if_readable(root / "requirements.txt").splitlines():
        requirement = line.partition("#")[0].strip()
        if parse_requirement_name(requirement) in _TEST_HARNESS_PACKAGES:
            requirements.append(requirement)
    return tuple(requirements)


def _get_project_entry_points(project_table: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    groups = {"console_scripts": project_table.get("scripts", {}), **project_table.get("entry-points", {})}
    entry_points = {}
    for group, targets in groups.items():
        if targets:
            entry_points[group] = tuple(f"{name} = {target}" for name, target in targets.items())
    return entry_points


def _read_pyproject(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text_if_readable(path))
    except ValueError as error:
        raise _create_parse_error(path, error) from error


def _read_setup_script(path: Path) -> SetupScript:
    try:
        return SetupScript(read_text_if_readable(path))
    except (SyntaxError, ValueError) as error:
        raise _create_parse_error(path, error) from error


def _create_parse_error(path: Path, error: Exception) -> ForgeError:
    return ForgeError(
        "checkout-file-broken",
        f"{path} cannot be parsed.",
        evidence=str(error),
        fix=f"Fix the syntax of {path.name}. An unfinished merge is the usual cause; `git diff` shows what changed.",
    )
