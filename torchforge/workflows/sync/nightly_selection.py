"""Select the nightly to install: its CUDA version, its package index and its day."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from torchforge.backends.planning import PlanInputs, create_source_plan
from torchforge.common.errors import ForgeError, UsageError
from torchforge.common.versions import Version, parse_version
from torchforge.discovery.python import TargetPython
from torchforge.tools.git_upstream import count_commits_between
from torchforge.workflows.nightlies.commits import read_installed_version_field
from torchforge.workflows.nightlies.index import (
    CPU_VARIANT,
    INDEX_VARIABLE,
    Nightly,
    PackageIndex,
    get_pytorch_index_url,
    get_variant_name,
    parse_nightly,
)

_DATE = re.compile(r"(?:dev)?(?P<year>[0-9]{4})[-/.]?(?P<month>[0-9]{2})[-/.]?(?P<day>[0-9]{2})")
_MAX_SUGGESTIONS = 3


class NightlyQuery(NamedTuple):
    """The constraints from `--to` and `--variant`. An empty field matches every nightly."""

    day: date | None = None
    variant: str = ""
    version: str = ""
    """The version without its `+variant` label."""


def parse_nightly_query(date_or_version: str | None, variant: str | None) -> NightlyQuery:
    """Parse the values of `--to` and `--variant`. Raise UsageError if either is invalid, or if they conflict."""
    variant = (variant or "").strip().lower()
    if variant and variant != CPU_VARIANT and not _parse_cuda_version(variant):
        cause = f"--variant {variant} is not a wheel variant."
        raise UsageError("usage", cause, fix="Pass `cpu`, or a CUDA variant such as `cu126`.")
    if date_or_version is None:
        return NightlyQuery(variant=variant)
    text = date_or_version.strip().removeprefix("torch==")
    nightly = parse_nightly(text)
    if nightly:
        version, _, label = text.partition("+")
        if label and variant and label != variant:
            cause = f"--to specifies the variant {label}, which conflicts with --variant {variant}."
            raise UsageError("usage", cause, fix=f"Remove --variant, or remove +{label} from --to.")
        return NightlyQuery(nightly.day, label or variant, version)
    match = _DATE.fullmatch(text)
    if match:
        with suppress(ValueError):
            return NightlyQuery(date(int(match["year"]), int(match["month"]), int(match["day"])), variant)
    cause = f"--to {date_or_version[:80]!r} is neither a date nor the version of a nightly."
    raise UsageError("usage", cause, fix="Pass a date such as 2025-01-31, or a version such as 2.7.0.dev20250131.")


def select_cuda_version(inputs: PlanInputs, query: NightlyQuery) -> Version:
    """Return the CUDA version that the new wheel should have, or an empty version for a CPU wheel.

    The order of precedence is `query`, the CUDA setting, the installed wheel, and the toolkit of a source build.
    """
    if query.variant:
        return _parse_cuda_version(query.variant)
    setting = inputs.settings.dependencies["cuda"]
    if setting.switch == "off":
        return ()
    is_cuda_required = setting.switch == "on" or setting.is_from_flag
    if "torch" in inputs.python.distributions and not setting.is_from_flag:
        installed_version = parse_version(read_installed_version_field(inputs.python, "cuda"))[:2]
        if installed_version or not is_cuda_required:
            return installed_version
    toolkit = create_source_plan(inputs).selection.toolkit
    if toolkit:
        return toolkit.version[:2]
    if is_cuda_required:
        raise ForgeError(
            "cuda-not-found",
            f"Preset {inputs.settings.preset.name} requires CUDA, and no usable toolkit determines the version.",
            fix="Select a toolkit with `--cuda DIR`, or a wheel with `--variant cu126`.",
        )
    return ()


def select_index(python: TargetPython, explicit_url: str | None, variant: str) -> PackageIndex:
    """Return the first of: `explicit_url`, FORGE_NIGHTLY_INDEX, the installer's custom index and PyTorch's index."""
    index = PackageIndex(python, explicit_url or os.environ.get(INDEX_VARIABLE, "").strip())
    if index.is_user_configured():
        return index
    return PackageIndex(python, get_pytorch_index_url(variant))


def list_compatible_variants(cuda_version: Version, available_versions: list[Version]) -> list[str]:
    """Return the variants of `available_versions` that can replace `cuda_version`: newer before older, nearest first.

    Only the same major version is compatible, because edited CUDA sources run on the wheel's runtime library.
    """
    if not cuda_version:
        return [CPU_VARIANT]
    versions = [version for version in available_versions if version[0] == cuda_version[0]]
    versions.sort(key=lambda version: (version < cuda_version, abs(version[1] - cuda_version[1])))
    return [get_variant_name(version) for version in versions]


def find_preferred_nightly(index: PackageIndex, query: NightlyQuery, cuda_version: Version) -> Nightly | None:
    """Return the nightly of the day in `query`, by default the newest one, whether or not its commit is known."""
    nightlies = _iter_compatible_nightlies(index, query, cuda_version)
    return next((nightly for nightly in nightlies if query.day in (None, nightly.day)), None)


def select_nightly(
    index: PackageIndex,
    query: NightlyQuery,
    cuda_version: Version,
    commits_by_day: Mapping[date, str],
    near: tuple[Path, str] | None,
) -> Nightly:
    """Return the nightly of the day in `query`, or else the one nearest to `near`, or else the newest.

    `near` is the root of a checkout and a commit in it. Raise ForgeError if `index` has no such nightly.
    """
    candidates = []
    for nightly in _iter_compatible_nightlies(index, query, cuda_version):
        if nightly.day not in commits_by_day:
            continue
        if query.day:
            if nightly.day == query.day and query.version in ("", nightly.version.partition("+")[0]):
                return nightly
        elif near is None:
            return nightly
        candidates.append(nightly)

    variant = query.variant or get_variant_name(cuda_version)
    description = f"{variant} nightly of torch for this Python"
    if not candidates:
        raise ForgeError(
            "no-nightly",
            f"There is no {description} in {index} whose commit is on the fetched nightly branch.",
            fix=f"PyTorch's nightlies are at {get_pytorch_index_url(variant)}. Select an index with --index or "
            f"{INDEX_VARIABLE}, or another CUDA version with --variant.",
        )
    requested_day = query.day
    if requested_day:
        candidates.sort(key=lambda nightly: abs(nightly.day - requested_day))
        raise ForgeError(
            "no-nightly",
            f"There is no {description} for {query.version or requested_day} in {index}.",
            fix=f"The nearest are {', '.join(nightly.version for nightly in candidates[:_MAX_SUGGESTIONS])}.",
        )
    assert near
    root, commit = near
    return min(candidates, key=lambda nightly: count_commits_between(root, commit, commits_by_day[nightly.day]))


def _iter_compatible_nightlies(index: PackageIndex, query: NightlyQuery, cuda_version: Version) -> Iterator[Nightly]:
    """Yield the nightly with the best variant for each day, newest first."""
    for _day, nightlies in groupby(index.iter_nightlies(), key=lambda nightly: nightly.day):
        nightlies_by_variant = {nightly.variant: nightly for nightly in nightlies}
        available_versions = list(filter(None, map(_parse_cuda_version, nightlies_by_variant)))
        variants = [query.variant] if query.variant else list_compatible_variants(cuda_version, available_versions)
        if variants and variants[0] in nightlies_by_variant:
            yield nightlies_by_variant[variants[0]]


def _parse_cuda_version(variant: str) -> Version:
    """Return `(12, 6)` for `cu126`, and an empty version if `variant` is not a CUDA variant."""
    match = re.fullmatch(r"cu([0-9]{2})([0-9])", variant)
    if not match:
        return ()
    return int(match[1]), int(match[2])
