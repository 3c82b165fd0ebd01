"""Determines the versions of tools and libraries that a checkout can be built with.

Minimums come from the tree's own checks, then from `releases.toml`. Maximums come from `max_versions.toml`.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path
lazy import tomllib

from torchforge.checkout.releases import load_releases
from torchforge.common.files import read_text_if_readable
from torchforge.common.versions import Version, exceeds_series, parse_version

NCCL_HEADER = "torch/csrc/distributed/c10d/NCCLUtils.hpp"
_MAX_VERSIONS_FILE = Path(__file__).with_name("max_versions.toml")
# For each dependency, a pattern for the CMake condition that precedes `VERSION_LESS`.
_VERSION_OPERANDS = {
    "cuda": r"CUDA(?:Toolkit)?_VERSION",
    "cudnn": "CUDNN_VERSION",
    "gcc": r'(?:GNUCXX|"GNU") AND CMAKE_CXX_COMPILER_VERSION',
    "clang": r'"Clang" AND CMAKE_CXX_COMPILER_VERSION',
}


@dataclass(frozen=True)
class VersionConstraints:
    min_versions: dict[str, Version]
    """By dependency name. An empty version means no minimum."""
    max_versions: dict[str, Version]
    """The last series that works, only for a dependency whose later versions are known to fail."""


def read_version_constraints(
    root: Path, package: str, version: Version, cmake_code: str, min_python_version: Version
) -> VersionConstraints:
    """Return the constraints of the tree at `root`, which holds `version` of `package` and has `cmake_code`."""
    min_versions = {"python": min_python_version, **read_enforced_min_versions(root, cmake_code)}
    release = load_releases(package).get(version[:2])
    if release:
        for name, min_version in release.confirmed_min_versions.items():
            if not min_versions[name]:
                min_versions[name] = min_version
    return VersionConstraints(min_versions, load_max_versions(package, version))


def read_enforced_min_versions(root: Path, cmake_code: str) -> dict[str, Version]:
    """Return the minimums that `cmake_code` and the headers under `root` enforce, with () where there is none."""
    min_versions = {}
    for name, operand in _VERSION_OPERANDS.items():
        fatal_check = rf'if\([^()]*?{operand} VERSION_LESS "?([0-9.]+)"?\)\s*message\(\s*FATAL_ERROR'
        min_versions[name] = max(map(parse_version, re.findall(fatal_check, cmake_code)), default=())
    cmake_match = re.search(r"cmake_minimum_required\(\s*VERSION\s+([0-9.]+)", cmake_code)
    min_versions["cmake"] = parse_version(cmake_match[1]) if cmake_match else ()
    min_versions["nccl"] = parse_min_nccl(read_text_if_readable(root / NCCL_HEADER))
    return min_versions


def parse_min_nccl(header: str) -> Version:
    """Return the NCCL version that a `static_assert` in `header` requires, or (). Feature tests do not count."""
    min_versions = []
    for assertion in re.findall(r"^[ \t]*static_assert\s*\(([^;]*);", header, re.M):
        match = re.search(r">=\s*NCCL_VERSION\(\s*([0-9]+),\s*([0-9]+),\s*([0-9]+)\s*\)", assertion)
        if not match:
            match = re.search(r"NCCL_MAJOR == ([0-9]+) && NCCL_MINOR >= ([0-9]+)", assertion)
        if match:
            version = parse_version(".".join(match.groups()))
            if not any(version[2:]):
                version = version[:2]
            min_versions.append(version)
    return max(min_versions, default=())


def load_max_versions(package: str, version: Version) -> dict[str, Version]:
    """Return, by dependency name, the lowest maximum that `max_versions.toml` has for `version` of `package`."""
    table = tomllib.loads(_MAX_VERSIONS_FILE.read_text(encoding="utf-8"))
    max_versions: dict[str, Version] = {}
    for row in table.get(package, ()):
        if exceeds_series(version, parse_version(row["last_release"])):
            continue
        name = row["dependency"]
        series = parse_version(row["max_version"])
        max_versions[name] = min(series, max_versions.get(name, series), key=_get_series_upper_bound)
    return max_versions


def _get_series_upper_bound(series: Version) -> tuple[float, ...]:
    """Return a sort key under which the series 12 comes after 12.3, which it includes."""
    return (*series, math.inf)
