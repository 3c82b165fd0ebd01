"""Removes the files that source builds installed into the checkout and the target Python."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from torchforge.backends.file_removal import remove_empty_parents
from torchforge.backends.source.installation import InstallationRecord
from torchforge.checkout.location import get_package_name
from torchforge.common.errors import ForgeError
from torchforge.distribution.published import read_published_files
from torchforge.distribution.registration import unregister_package
from torchforge.resolve.configuration import Configuration
from torchforge.runtime.steps.publish_record import read_record_json
from torchforge.runtime.workspace import get_forge_directory
from torchforge.tools import git


def uninstall_package(root: Path, configuration: Configuration | None) -> None:
    """Remove the installed files under `root` and the registration.

    With `configuration`, also remove the files that the code generators of its build wrote into the checkout.
    """
    forge_directory = get_forge_directory(root)
    outputs = read_published_files(root)
    outputs += map(Path, read_record_json(str(forge_directory / "published.json"), str(root))["copies"])
    if configuration and configuration.root == root:
        # The build graph may be missing or unreadable.
        with contextlib.suppress(ForgeError):
            rules_by_target = configuration.ninja.list_targets()
            outputs += [Path(target) for target, rule in rules_by_target.items() if rule == "CUSTOM_COMMAND"]
    _remove_untracked_files(root, outputs)
    site_packages = InstallationRecord.from_checkout(root).site_packages
    if site_packages:
        unregister_package(root, get_package_name(root), Path(site_packages))
    for name in ("published.json", "installed.json", "active"):
        (forge_directory / name).unlink(missing_ok=True)


def _remove_untracked_files(root: Path, paths: Iterable[Path]) -> None:
    """Remove the files among `paths` that are in the source tree at `root` and that git does not track."""
    tracked_paths = git.list_tracked_files(root) or set()
    for path in paths:
        is_in_source_tree = path.is_relative_to(root) and not path.is_relative_to(root / "build")
        if is_in_source_tree and str(path.relative_to(root)) not in tracked_paths and not path.is_dir():
            path.unlink(missing_ok=True)
            remove_empty_parents(root, path)
