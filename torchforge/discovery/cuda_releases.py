"""Loads `cuda_releases.toml`, which describes CUDA toolkits that need not be installed."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
lazy import tomllib

from torchforge.common.versions import Version, exceeds_series, format_version, parse_version


@dataclass(frozen=True)
class CudaRelease:
    version: Version
    targets: tuple[Version, ...]
    """The compute capabilities that its nvcc compiles for, sorted."""
    cusolver_version: Version
    """Empty if unknown."""
    max_gcc: str
    max_clang: str
    driver: str
    """The version of the driver that shipped with it."""

    def __str__(self) -> str:
        return f"CUDA {format_version(self.version)}"


@cache
def load_cuda_releases() -> Mapping[Version, CudaRelease]:
    """Return the releases by version, in ascending order."""
    table = _load_table()
    releases = {}
    cusolver_version: Version = ()
    for name, row in table["releases"].items():
        version = parse_version(name)
        # A release without a row inherits the cuSOLVER version of its predecessor.
        if name in table["cusolver"]:
            cusolver_version = parse_version(table["cusolver"][name])
        releases[version] = CudaRelease(
            version=version,
            targets=_list_targets(version),
            cusolver_version=cusolver_version,
            max_gcc=row["gcc"],
            max_clang=row["clang"],
            driver=row["driver"],
        )
    return releases


def get_nearest_cuda_release(version: Version) -> CudaRelease:
    """Return the latest release that is not after `version`, or the first release if there is none."""
    releases = load_cuda_releases()
    earlier_versions = [release_version for release_version in releases if release_version <= version]
    return releases[max(earlier_versions, default=min(releases))]


def is_tegra(capability: Version) -> bool:
    row = _load_table()["architectures"].get(format_version(capability), {})
    return bool(row.get("tegra"))


def get_suffix_minimums(suffix: str) -> tuple[Version, Version]:
    """Return the first compute capability and the first CUDA version that have `suffix`; both are () for ""."""
    row = _load_table()["suffixes"].get(suffix, {})
    return parse_version(row.get("capability", "")), parse_version(row.get("since", ""))


def get_min_driver(cuda_version: Version) -> Version:
    """Return the lowest driver version that runs the major version of `cuda_version`, or () if it is unknown."""
    return parse_version(_load_table()["min_driver"].get(str(cuda_version[0]), ""))


@cache
def _load_table() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def _list_targets(version: Version) -> tuple[Version, ...]:
    targets = []
    for capability, row in _load_table()["architectures"].items():
        first_release = parse_version(row.get("since", ""))
        last_release = parse_version(row.get("until", ""))
        if version >= first_release and not exceeds_series(version, last_release):
            targets.append(parse_version(capability))
    return tuple(sorted(targets))
