"""The toolchains that `forge setup` has installed in forge's data directory."""

import json
import os
import platform
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

lazy import platformdirs

from torchforge.common.errors import Finding, ForgeError
from torchforge.common.files import glob_sorted, read_text_if_readable
from torchforge.common.versions import format_version, parse_version
from torchforge.discovery.lockfile import Toolchain, parse_toolchain, read_lockfile

MARKER_FILE_NAME = "forge-toolchain.json"
"""This file is written last, so a toolchain directory without it is incomplete."""
LOCK_FILE_VARIABLE = "FORGE_LOCK_FILE"
"""The variable that passes the path of the checkout's `forge.lock` to discovery."""
SETUP_ORIGIN = "forge setup"
"""The origin of a tool or library in an installed toolchain."""
CONDA_SUBDIRS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}


def get_toolchains_directory() -> Path:
    return platformdirs.user_data_path("torchforge") / "toolchains"


def list_installed_toolchains(environ: Mapping[str, str]) -> list[Path]:
    """Return the prefixes of the toolchains that match the lock file, then of those that it has no entry for.

    Each group has the most recent first. A toolchain that conflicts with the lock file is omitted.
    """
    locked_toolchains = _read_locked_toolchains(environ)
    markers = glob_sorted(get_toolchains_directory(), f"*/{MARKER_FILE_NAME}")
    locked_prefixes = []
    unlocked_prefixes = []
    for marker in sorted(markers, key=lambda marker: marker.stat().st_mtime_ns, reverse=True):
        prefix = marker.parent
        installed = read_installed_toolchain(prefix)
        if installed and any(check_sysroot_version(installed)):
            # Machines with different glibc versions can share one home directory.
            continue
        toolchain_name = prefix.name.partition("-")[0]
        locked = locked_toolchains.get(f"{CONDA_SUBDIRS.get(platform.machine())}/{toolchain_name}")
        if locked is None:
            unlocked_prefixes.append(prefix)
        elif installed and set(locked.packages) <= set(installed.packages):
            locked_prefixes.append(prefix)
    return locked_prefixes + unlocked_prefixes


def _read_locked_toolchains(environ: Mapping[str, str]) -> dict[str, Toolchain]:
    if LOCK_FILE_VARIABLE not in environ:
        return {}
    try:
        return read_lockfile(Path(environ[LOCK_FILE_VARIABLE]).parent)
    except ForgeError:
        # `forge setup` reports an invalid lock file.
        return {}


def read_installed_toolchain(prefix: Path) -> Toolchain | None:
    """Return the toolchain in `prefix`, or None if its marker file is missing or invalid."""
    try:
        return parse_toolchain(json.loads(read_text_if_readable(prefix / MARKER_FILE_NAME)))
    except KeyError, TypeError, ValueError:
        return None


def check_sysroot_version(toolchain: Toolchain) -> Iterator[Finding]:
    """Yield an error if the sysroot of `toolchain` is newer than this machine's glibc.

    conda's compilers link against their sysroot, so their output requires at least that glibc version.
    """
    glibc_version = parse_version(platform.libc_ver()[1])
    if not glibc_version:
        return
    for package in toolchain.packages:
        if package.name.startswith("sysroot_") and parse_version(package.version)[:2] > glibc_version:
            yield Finding(
                "sysroot-newer-than-glibc",
                "error",
                f"The toolchain is for glibc {package.version}, and this machine has {format_version(glibc_version)}, "
                "so its output might not run here.",
                f"It contains {package.name} {package.version}.",
                "Delete forge.lock and run `forge setup`. "
                "A lock file from the machine with the lowest glibc version works on all of them.",
            )


def find_cuda_program(name: str, toolkit_root: Path | None, environ: Mapping[str, str]) -> Path | None:
    """Return the program `name`, such as cuobjdump, from `toolkit_root`, else PATH, else an installed toolchain."""
    search_path = get_tool_search_path(environ)
    if toolkit_root:
        search_path = os.pathsep.join([str(toolkit_root / "bin"), search_path])
    program = shutil.which(name, path=search_path)
    if program is None:
        return None
    return Path(program)


def get_tool_search_path(environ: Mapping[str, str]) -> str:
    """Return PATH followed by the `bin` directory of each installed toolchain."""
    toolchain_directories = [str(prefix / "bin") for prefix in list_installed_toolchains(environ)]
    return os.pathsep.join([environ.get("PATH", os.defpath), *toolchain_directories])
