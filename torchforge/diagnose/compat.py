"""Describe the tool and library versions that a PyTorch release supports, as the JSON of `forge compat`."""

import re
from dataclasses import replace
from typing import Any

from torchforge.checkout.release_metadata import read_compatibility_matrix, read_declared_release
from torchforge.checkout.release_tags import extract_release_files, find_release_tag
from torchforge.checkout.releases import Release, load_releases
from torchforge.checkout.tree import Checkout, read_checkout
from torchforge.checkout.version_constraints import load_max_versions
from torchforge.common.errors import UsageError
from torchforge.common.versions import Version, exceeds_series, format_version, parse_version
from torchforge.discovery.cuda_releases import CudaRelease, load_cuda_releases

_RELEASE_VERSION = re.compile(r"(?:(?:py)?torch[-= ]*)?v?([0-9]{1,4}\.[0-9]{1,4})(?:[.a-z+-][\w.+-]*)?")


def parse_release_version(text: str) -> Version:
    """Return (major, minor) for `text` such as `2.6`, `v2.6.0`, `2.6.0a0+git1234` or `torch==2.6.0`."""
    match = _RELEASE_VERSION.fullmatch(text.strip().lower())
    if not match:
        raise UsageError("usage", f"{text!r} is not a PyTorch version.", fix="Pass a version such as 2.6 or v2.6.0.")
    return parse_version(match[1])


def describe_release(version: Version, checkout: Checkout | None) -> dict[str, Any]:
    """Return the JSON for `version`: from its tag, else from a `checkout` of that version, else from the tables."""
    is_supported = version >= min(load_releases("torch"))
    if checkout and is_supported:
        tag = find_release_tag(checkout.root, version)
        if tag:
            with extract_release_files(checkout.root, checkout.package, tag) as directory:
                return describe_checkout(read_checkout(directory), f"the tag {tag}")
    if checkout and checkout.version[:2] == version:
        return describe_checkout(checkout)
    descriptions = describe_all_releases(checkout)
    if version not in descriptions:
        raise _create_unknown_release_error(version, min(descriptions), max(descriptions))
    return descriptions[version]


def describe_all_releases(checkout: Checkout | None) -> dict[Version, dict[str, Any]]:
    """Return the JSON for each release in `releases.toml` or in the compatibility matrix of `checkout`."""
    table = load_releases("torch")
    matrix = read_compatibility_matrix(checkout.root) if checkout else {}
    descriptions = {}
    for version in sorted({*table, *matrix}):
        release = table.get(version, Release())
        sources = []
        if version in matrix:
            # The matrix's C++ column lags behind CMAKE_CXX_STANDARD in 2.0 and 2.12, so the table takes precedence.
            documented_release = replace(
                matrix[version], cxx_standard=release.cxx_standard or matrix[version].cxx_standard
            )
            release = documented_release.fill_from(release)
            sources.append("RELEASE.md")
        if version in table:
            sources.append("forge's table")
        max_versions = load_max_versions("torch", version)
        descriptions[version] = _create_description(version, release, max_versions, " and ".join(sources))
    return descriptions


def describe_checkout(checkout: Checkout, source: str = "this checkout") -> dict[str, Any]:
    """Return the JSON for `checkout`, with the higher of each enforced and each documented minimum version."""
    version = checkout.version[:2]
    documented_release = read_declared_release(checkout.root, version)
    min_versions = {
        name: format_version(minimum) for name, minimum in checkout.version_constraints.min_versions.items() if minimum
    }
    for name, documented_minimum in documented_release.min_versions.items():
        min_versions[name] = max(documented_minimum, min_versions.get(name, ""), key=parse_version)
    table_release = load_releases("torch").get(version, Release())
    release = replace(documented_release, min_versions=min_versions).fill_from(table_release)
    return _create_description(version, release, checkout.version_constraints.max_versions, source)


def _create_unknown_release_error(version: Version, min_version: Version, max_version: Version) -> UsageError:
    fix = f"`forge compat --all` lists the releases {format_version(min_version)} to {format_version(max_version)}."
    if version > max_version:
        fix += f" For a later one, run this in a clone of PyTorch that has the tag v{format_version(version)}.0."
    return UsageError("usage", f"forge has no data for PyTorch {format_version(version)}.", fix=fix)


def _create_description(
    version: Version, release: Release, max_versions: dict[str, Version], source: str
) -> dict[str, Any]:
    min_cuda = parse_version(release.min_versions.get("cuda") or next(iter(release.wheel_cuda_versions), ""))
    max_cuda = max_versions.get("cuda", ())
    return {
        "version": format_version(version),
        "source": source,
        **release.to_json(),
        "newest": {name: format_version(max_version) for name, max_version in max_versions.items()},
        "toolkits": {
            format_version(cuda_version): _describe_toolkit(toolkit)
            for cuda_version, toolkit in load_cuda_releases().items()
            if cuda_version >= min_cuda and not exceeds_series(cuda_version, max_cuda)
        },
    }


def _describe_toolkit(toolkit: CudaRelease) -> dict[str, Any]:
    min_target = toolkit.targets[0]
    max_target = toolkit.targets[-1]
    all_targets = {target for release in load_cuda_releases().values() for target in release.targets}
    unsupported_targets = sorted(
        target for target in all_targets.difference(toolkit.targets) if min_target < target < max_target
    )
    return {
        "architectures": f"{format_version(min_target)} to {format_version(max_target)}",
        "unsupported_architectures": [format_version(target) for target in unsupported_targets],
        "gcc": toolkit.max_gcc,
        "clang": toolkit.max_clang,
        "driver": toolkit.driver,
    }
