"""Makes the checkout's package importable from any directory, unless that would displace another installation."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from torchforge.checkout.tree import Checkout
from torchforge.common.errors import Finding
from torchforge.common.files import glob_sorted
from torchforge.discovery.python import TargetPython
from torchforge.distribution import site_packages
from torchforge.resolve.configuration import Configuration
from torchforge.resolve.environment import format_pip_command
from torchforge.runtime.torch_cache_script import create_startup_members

_INSTALLATION_PATTERNS = ("{package}-*.dist-info", "{package}-*.egg*", "{package}.egg-*", "{package}/__init__.py")


def check_registration(checkout: Checkout, python: TargetPython) -> Iterator[Finding]:
    """Yield an error for each reason that `checkout` cannot be registered in `python`."""
    package = checkout.package
    other_installation = next(find_other_installations(checkout.root, package, python), None)
    if other_installation:
        yield _create_conflict_finding(package, other_installation, python)
    if not _is_writable(python.site_packages):
        yield Finding(
            "site-packages-read-only",
            "error",
            f"forge cannot register {package}, because {python.site_packages} is not writable.",
            fix="Create a virtual environment and select it with `forge configure --python EXE`.",
        )


def register_checkout(configuration: Configuration, checkout: Checkout, python: TargetPython) -> list[Path]:
    """Register `checkout` as an editable install in `python`, and return the files that were written."""
    metadata = checkout.build_system.read_metadata(python.executable, configuration.get_build_environment())
    version = re.findall(r"^Version: (.+)", metadata["METADATA"], re.M)[0]
    members = site_packages.create_editable_members(checkout.package, version, checkout.root, metadata)
    members |= create_startup_members(checkout.root, checkout.package)
    return register_members(python, checkout.root, checkout.package, members)


def register_members(python: TargetPython, root: Path, name: str, members: Mapping[str, bytes]) -> list[Path]:
    """Replace forge's registration of the distribution `name` with the wheel `members`. Return the written files."""
    unregister_package(root, name, python.site_packages)
    return site_packages.install_editable(python, root, members)


def unregister_package(root: Path, package: str, site_directory: Path) -> None:
    """Uninstall from `site_directory` each version of `package` that forge registered for the checkout `root`."""
    for metadata_directory in glob_sorted(site_directory, f"{package}-*.dist-info"):
        if site_packages.is_registered_by_forge(metadata_directory, root):
            site_packages.uninstall_distribution(metadata_directory)


def find_other_installations(root: Path, package: str, python: TargetPython) -> Iterator[Path]:
    """Yield the metadata or `__init__.py` of each `package` on the path of `python`, except the checkout `root`."""
    for directory in python.search_path:
        if directory.resolve() in (root, root / "src"):
            continue
        for pattern in _INSTALLATION_PATTERNS:
            for path in glob_sorted(directory, pattern.format(package=package)):
                if not site_packages.is_registered_by_forge(path, root):
                    yield path


def _create_conflict_finding(package: str, other_installation: Path, python: TargetPython) -> Finding:
    alternative = "for an environment without it: `forge configure --python EXE`."
    if other_installation.is_relative_to(python.prefix):
        fix = f"Run: {format_pip_command(python, 'uninstall', package)}\nOr build {alternative}"
    else:
        fix = f"Build {alternative}"
    cause = (
        f"The target Python already has another {package}, which this build would replace, shadow or be shadowed by."
    )
    return Finding("other-torch-installed", "error", cause, evidence=str(other_installation), fix=fix)


def _is_writable(directory: Path) -> bool:
    """Return whether `directory` is writable or, if it does not exist, whether its closest existing ancestor is."""
    existing_directory = next(path for path in (directory, *directory.parents) if path.exists())
    return os.access(existing_directory, os.W_OK)
