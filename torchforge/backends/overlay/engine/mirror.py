"""The package mirror: a tree of symlinks that combines the checkout's Python files with the wheel's binaries."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.backends.overlay.engine.wheel import Wheel
from torchforge.runtime.torch_cache_script import PRECOMPILED_HEADER_NAMES

_EXTENSION_HEADER = "torch/include/torch/extension.h"
_NATIVE_MODULE_STUB = "torch/_C/__init__.py"
# Python and torch write these at run time. The mirror has its own, and does not link to those of the wheel.
_RUN_TIME_FILE_NAMES = {"__pycache__", *PRECOMPILED_HEADER_NAMES}


def update_package_mirror(
    config: OverlayConfig, wheel: Wheel, wheel_only_files: Iterable[str], replacement_files: Mapping[str, str]
) -> None:
    """Mirror the checkout's packages, with `wheel_only_files` from the wheel and `replacement_files` over both.

    The elements of `wheel_only_files` and the keys of `replacement_files` are relative to site-packages.
    """
    symlinks = {name: config.root / name for name in torch_layout.PYTHON_PACKAGES if (config.root / name).is_dir()}
    # Linking this header by itself makes its directory a real one, so that torch precompiles it outside the wheel.
    for path in (*wheel_only_files, *torch_layout.WHEEL_DIRECTORIES, _EXTENSION_HEADER):
        if (wheel.site_packages / path).exists():
            symlinks[path] = wheel.site_packages / path
    symlinks |= {path: Path(target) for path, target in replacement_files.items()}
    # A package takes precedence over the extension module, so no Python can load the latter without the import hook.
    symlinks[_NATIVE_MODULE_STUB] = config.import_stub
    update_symlink_tree(config.mirror_directory, None, symlinks)


def update_symlink_tree(path: Path, default_target: Path | None, overrides: Mapping[str, Path]) -> None:
    """Make `path` mirror `default_target`, except that each relative path in `overrides` links to its own target.

    A subtree without overrides is a single symlink. Entries that are already correct are not modified.
    """
    if default_target and not overrides:
        if not (path.is_symlink() and os.readlink(path) == str(default_target)):
            _remove_entry(path)
            path.symlink_to(default_target)
        return
    if path.is_symlink():
        path.unlink()
    path.mkdir(parents=True, exist_ok=True)
    child_targets = _list_mirrored_entries(default_target)
    child_overrides: dict[str, dict[str, Path]] = {}
    for relative_path, target in overrides.items():
        name, _, remainder = relative_path.partition("/")
        if remainder:
            child_overrides.setdefault(name, {})[remainder] = target
        else:
            child_targets[name] = target
    names = {*child_targets, *child_overrides}
    for name in set(os.listdir(path)) - names - _RUN_TIME_FILE_NAMES:
        _remove_entry(path / name)
    for name in names:
        update_symlink_tree(path / name, child_targets.get(name), child_overrides.get(name, {}))


def _list_mirrored_entries(directory: Path | None) -> dict[str, Path]:
    if directory is None or not directory.is_dir():
        return {}
    # A source build leaves shared libraries in the checkout, which must not be loaded in place of the wheel's.
    names = [name for name in os.listdir(directory) if name not in _RUN_TIME_FILE_NAMES and not name.endswith(".so")]
    return {name: directory / name for name in names}


def _remove_entry(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
