"""Reads what a tree declares about its own release and, in its compatibility matrix, about other releases."""

import re
from pathlib import Path

from torchforge.checkout.releases import Release, load_releases
from torchforge.common.files import read_text_if_readable
from torchforge.common.versions import Version, format_version, parse_version

_BUILD_MATRIX_SCRIPT = ".github/scripts/generate_binary_build_matrix.py"
METADATA_FILES = (_BUILD_MATRIX_SCRIPT, "RELEASE.md", "README.md", "pyproject.toml", "CMakeLists.txt")
"""The files that this module reads."""
_SERIES = r"[0-9]+\.[0-9]+"


def read_declared_release(root: Path, version: Version) -> Release:
    """Return what the tree at `root`, whose version is `version`, declares about itself.

    `min_versions` has only the documented minimums. `version_constraints.py` reads those that the build enforces.
    """
    script = read_text_if_readable(root / _BUILD_MATRIX_SCRIPT)
    pyproject = read_text_if_readable(root / "pyproject.toml")
    matrix_row = read_compatibility_matrix(root).get(version[:2], Release())
    python_versions = re.findall(rf"Programming Language :: Python :: ({_SERIES})", pyproject)
    if python_versions:
        # The script can be ahead of the classifiers. In trees older than those, it omits experimental versions.
        python_versions += _parse_version_list(script, "FULL_PYTHON_VERSIONS")
    python_versions.append(matrix_row.max_python_version)
    documented_minimums = {}
    readme = read_text_if_readable(root / "README.md")
    cudnn_match = re.search(r"cuDNN\]\([^)]*\) v([0-9]+(?:\.[0-9]+)*) or above", readme)
    if cudnn_match:
        documented_minimums["cudnn"] = cudnn_match[1]
    cmake_code = read_text_if_readable(root / "CMakeLists.txt")
    standard_match = re.search(r"^\s*set\(\s*CMAKE_CXX_STANDARD\s+([0-9]+)", cmake_code, re.M)
    return Release(
        min_versions=documented_minimums,
        max_python_version=max(python_versions, key=parse_version),
        wheel_cuda_versions=_parse_version_list(script, "CUDA_ARCHES") or matrix_row.wheel_cuda_versions,
        cxx_standard=standard_match[1] if standard_match else matrix_row.cxx_standard,
    )


def read_release(root: Path, package: str, version: Version) -> Release:
    """Return what the tree at `root` declares about itself, completed from the row of `releases.toml` for `version`."""
    return read_declared_release(root, version).fill_from(load_releases(package).get(version[:2], Release()))


def read_wheel_cuda_versions(root: Path, package: str, version: Version) -> list[Version]:
    """Return the CUDA versions of the tree's own wheels, or else those of the closest earlier release in the table."""
    versions = read_declared_release(root, version).wheel_cuda_versions
    releases = load_releases(package)
    earlier_series = [series for series in releases if series <= version[:2]]
    if not versions and earlier_series:
        versions = releases[max(earlier_series)].wheel_cuda_versions
    return [parse_version(text) for text in versions]


def read_compatibility_matrix(root: Path) -> dict[Version, Release]:
    return parse_compatibility_matrix(read_text_if_readable(root / "RELEASE.md"))


def parse_compatibility_matrix(markdown: str) -> dict[Version, Release]:
    """Parse the table in `markdown` whose first column is `PyTorch version`. Columns are identified by their titles."""
    releases = {}
    titles: list[str] = []
    for line in markdown.splitlines():
        cells = [cell.strip() for cell in line.strip().strip("|").split("|")]
        if not line.lstrip().startswith("|"):
            titles = []
        elif cells[0] == "PyTorch version":
            titles = cells
        elif titles and re.fullmatch(_SERIES, cells[0]):
            releases[parse_version(cells[0])] = _parse_matrix_row(dict(zip(titles, cells, strict=False)))
    return releases


def _parse_matrix_row(cells: dict[str, str]) -> Release:
    python_versions = sorted(re.findall(_SERIES, cells.get("Python", "")), key=parse_version)
    cuda_text = " ".join(text for title, text in cells.items() if "CUDA" in title)
    cuda_versions = sorted(set(re.findall(rf"CUDA ({_SERIES})", cuda_text)), key=parse_version)
    min_versions = {}
    if python_versions:
        min_versions["python"] = python_versions[0]
    return Release(
        min_versions=min_versions,
        max_python_version=max(python_versions, key=parse_version, default=""),
        wheel_cuda_versions=tuple(cuda_versions),
        cxx_standard=format_version(parse_version(cells.get("C++", ""))),
    )


def _parse_version_list(script: str, variable: str) -> tuple[str, ...]:
    """Return the versions in the list literal that the Python code `script` assigns to `variable`."""
    assignment = re.search(rf"^{variable}(?::[^=\n]*)? = \[([^\]]*)\]", re.sub(r"#.*", "", script), re.M)
    if not assignment:
        return ()
    return tuple(re.findall(_SERIES, assignment[1]))
