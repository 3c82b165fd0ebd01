"""Completes a CUDA toolkit with the libraries that NVIDIA's pip packages installed in the target Python."""

import re
from pathlib import Path

from torchforge.common.files import glob_sorted
from torchforge.common.versions import Version, parse_version
from torchforge.discovery.python import TargetPython
from torchforge.discovery.toolkits import COMPONENT_HEADERS, STANDALONE_HEADERS, Toolkit, add_missing_components

# These have the version of their CUDA release. cuBLAS and the other math libraries have versions of their own.
_RELEASE_DISTRIBUTION = re.compile(r"cuda-toolkit|nvidia-cuda-(runtime|nvrtc)(-cu[0-9]+)?")
# From this version on, all packages install into `nvidia/cu<major>`. Earlier ones each have their own directory.
_MIN_MAJOR_WITH_SHARED_PREFIX = 13


def add_pip_components(toolkit: Toolkit, python: TargetPython, processor: str) -> Toolkit:
    """Return `toolkit` with the components that it lacks taken from `python`, if those are of its CUDA release."""
    if _is_complete(toolkit) or _get_pip_releases(python, toolkit.version[:1]) != {toolkit.version[:2]}:
        return toolkit
    for root in _list_package_roots(python, toolkit.version[0]):
        completed = add_missing_components(toolkit, root, processor)
        # A prefix that adds nothing, such as cuDNN's, must stay off the include path.
        if _get_contents(completed) != _get_contents(toolkit):
            toolkit = completed
    return toolkit


def list_pip_toolkit_directories(python: TargetPython) -> list[Path]:
    """Return the directories that pip modifies when it installs nvcc or a CUDA library into `python`."""
    return [python.site_packages / "nvidia", *glob_sorted(python.site_packages, "nvidia/cu[0-9]*/include")]


def _is_complete(toolkit: Toolkit) -> bool:
    return _get_contents(toolkit) >= {*COMPONENT_HEADERS, *STANDALONE_HEADERS}


def _get_contents(toolkit: Toolkit) -> set[str]:
    contents = {*toolkit.components, *toolkit.standalone_headers}
    if toolkit.cupti:
        contents.add("cupti")
    return contents


def _get_pip_releases(python: TargetPython, major: Version) -> set[Version]:
    """Return the CUDA releases with the `major` version of which `python` has packages."""
    releases = {
        parse_version(distribution.version)[:2]
        for name, distribution in python.distributions.items()
        if _RELEASE_DISTRIBUTION.fullmatch(name)
    }
    return {release for release in releases if release[:1] == major}


def _list_package_roots(python: TargetPython, major: int) -> list[Path]:
    roots = [root for directory in python.search_path for root in glob_sorted(directory, "nvidia/*")]
    if major >= _MIN_MAJOR_WITH_SHARED_PREFIX:
        return [root for root in roots if root.name == f"cu{major}"]
    return [root for root in roots if not re.fullmatch("cu[0-9]+", root.name)]
