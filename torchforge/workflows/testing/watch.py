"""Detect saved files by polling.

inotify does not work on network file systems, and a tree of PyTorch's size exceeds its limit on watches.
"""

import os
import time
from pathlib import Path

from torchforge.runtime.files import get_file_signature

_SOURCE_SUFFIXES = (".py", ".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".cuh")
_BUILD_INPUT_SUFFIXES = (".yaml", ".in", ".cmake", ".txt", ".toml", ".bzl")
_WATCHED_SUFFIXES = _SOURCE_SUFFIXES + _BUILD_INPUT_SUFFIXES
_IGNORED_DIRECTORIES = frozenset({"build", "third_party", "docs", "generated", "packaged", "__pycache__"})
_GENERATED_PACKAGE_ENTRIES = ("include", "share", "version.py")
_POLL_INTERVAL_SECONDS = 0.4

type TreeSnapshot = dict[str, str]
"""The signature of each watched file, by path."""


def take_snapshot(root: Path, package: str) -> TreeSnapshot:
    """Record the editable files under `root`. Build outputs are excluded, or each build would trigger another."""
    generated_paths = {str(root / package / name) for name in _GENERATED_PACKAGE_ENTRIES}

    def is_watched(directory: str, name: str) -> bool:
        return not name.startswith(".") and f"{directory}/{name}" not in generated_paths

    snapshot = {}
    for directory, subdirectories, file_names in os.walk(root):
        if "pyvenv.cfg" in file_names:
            subdirectories.clear()
        subdirectories[:] = [
            name for name in subdirectories if name not in _IGNORED_DIRECTORIES and is_watched(directory, name)
        ]
        for name in file_names:
            if name.endswith(_WATCHED_SUFFIXES) and is_watched(directory, name):
                path = f"{directory}/{name}"
                snapshot[path] = get_file_signature(path)
    return snapshot


def wait_for_save(root: Path, package: str, initial_snapshot: TreeSnapshot) -> None:
    """Return when the tree differs from `initial_snapshot` and has been stable for one polling interval.

    Waiting for a stable tree makes a branch switch count as one save.
    """
    previous_snapshot = initial_snapshot
    while True:
        snapshot = take_snapshot(root, package)
        if snapshot != initial_snapshot and snapshot == previous_snapshot:
            return
        previous_snapshot = snapshot
        time.sleep(_POLL_INTERVAL_SECONDS)
