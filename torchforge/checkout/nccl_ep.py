"""Reads which repository a tree clones for NCCL EP while CMake configures it."""

import re
from dataclasses import dataclass
from pathlib import Path

from torchforge.common.files import read_text_if_readable
from torchforge.common.versions import Version, parse_version

OPTION = "USE_NCCL_EP"
CMAKE_MODULE = "cmake/External/nccl_ep.cmake"
_TREE_PATH = r'"\$\{PROJECT_SOURCE_DIR\}/([^"$]+)"'


@dataclass(frozen=True)
class NcclEpSource:
    url: str
    revision: str
    path: str
    """The clone's directory, relative to the checkout."""
    min_nccl_version: Version
    min_architecture: int
    """As in `sm_90`. With an older NCCL, or only older architectures, CMake disables the option and clones nothing."""


def read_nccl_ep_source(root: Path) -> NcclEpSource | None:
    """Return the repository that the tree at `root` clones for NCCL EP, or None if it clones nothing."""
    module = read_text_if_readable(root / CMAKE_MODULE)
    url = re.search(r"GIT_REPOSITORY\s+(\S+)", module)
    pin_file = re.search(rf"file\(READ {_TREE_PATH}", module)
    directory = re.search(rf"set\(\w+SOURCE_DIR {_TREE_PATH}", module)
    if not (url and pin_file and directory):
        return None
    version_check = rf'VERSION_LESS "([0-9.]+)"\)\s*message\(.*\s*\w+\({OPTION} OFF\)'
    min_version = re.search(version_check, read_text_if_readable(root / "cmake/Dependencies.cmake"))
    min_architecture = re.search(r"arch GREATER_EQUAL ([0-9]+)", module)
    return NcclEpSource(
        url=url[1],
        revision=read_text_if_readable(root / pin_file[1]).strip(),
        path=directory[1],
        min_nccl_version=parse_version(min_version[1]) if min_version else (),
        min_architecture=int(min_architecture[1]) if min_architecture else 0,
    )
