"""Recognizes a project that compiles against torch, and checks that its version matches the installed torch."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from torchforge.checkout.releases import load_releases
from torchforge.common.errors import Finding, Severity
from torchforge.common.files import read_text_if_readable
from torchforge.common.versions import format_version, parse_version

# Each release of these packages works with one release of torch.
_COMPANION_PACKAGES = ("torchvision", "torchaudio")
_EXCLUDED_DIRECTORIES = frozenset({"build", "third_party", "test", "tests"})
_SOURCE_SUFFIXES = (".cpp", ".cc", ".h", ".hpp", ".cu", ".cuh")
_TORCH_IMPORT = re.compile(r"^\s*(import|from) torch\b", re.M)


def find_extension_root(start_directory: Path) -> Path | None:
    """Return the nearest directory at or above `start_directory` with a setup.py that imports torch."""
    start_directory = Path(os.path.realpath(start_directory))
    for directory in (start_directory, *start_directory.parents):
        if _TORCH_IMPORT.search(read_text_if_readable(directory / "setup.py")):
            return directory
    return None


def find_companion_package(root: Path) -> str:
    """Return `torchvision` or `torchaudio` if the project at `root` is one of them, or else ""."""
    for name in _COMPANION_PACKAGES:
        if (root / name).is_dir() or (root / "src" / name).is_dir():
            return name
    return ""


def find_native_sources(root: Path) -> Iterator[Path]:
    """Yield the project's C++ and CUDA files, except those in tests, third-party code and Python environments."""
    for directory, subdirectories, file_names in os.walk(root):
        if "pyvenv.cfg" in file_names or "conda-meta" in subdirectories:
            subdirectories.clear()
        subdirectories[:] = sorted(
            name for name in subdirectories if name not in _EXCLUDED_DIRECTORIES and not name.startswith(".")
        )
        yield from (Path(directory, name) for name in sorted(file_names) if name.endswith(_SOURCE_SUFFIXES))


def has_cuda_sources(root: Path) -> bool:
    return any(source.suffix == ".cu" for source in find_native_sources(root))


def check_companion_version(root: Path, torch_version: str) -> Iterator[Finding]:
    """Report a checkout of torchvision or torchaudio at `root` whose version does not match `torch_version`."""
    project_series = parse_version(read_text_if_readable(root / "version.txt"))[:2]
    package = find_companion_package(root)
    if not project_series or not package:
        return
    versions_by_torch_series = {series: getattr(release, package) for series, release in load_releases("torch").items()}
    torch_series = parse_version(torch_version)[:2]
    if torch_series not in versions_by_torch_series:
        cause = f"forge has no record of the {package} version for torch {torch_version}."
        yield Finding("companion-version-unknown", "note", cause)
        return
    required_version = versions_by_torch_series[torch_series]
    required_series = parse_version(required_version)
    if required_series == project_series:
        return
    cause = (
        f"This is {package} {format_version(project_series)}, "
        f"and torch {torch_version} needs {format_version(required_series)}."
    )
    fix = f"Check out {package} v{format_version(required_series)}.0"
    matching_torch_series = [
        series for series, version in versions_by_torch_series.items() if parse_version(version) == project_series
    ]
    if matching_torch_series:
        fix += f", or install torch {format_version(matching_torch_series[-1])}"
    # A trailing `?` in releases.toml marks a version that is not confirmed.
    severity: Severity = "warning" if required_version.endswith("?") else "error"
    yield Finding("companion-version-mismatch", severity, cause, fix=f"{fix}.")
