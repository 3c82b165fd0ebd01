"""Installs an editable distribution into the target Python, in the standard form that pip can uninstall."""

import csv
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from torchforge.common.files import glob_sorted, read_text_if_readable
from torchforge.discovery.python import TargetPython
from torchforge.distribution.wheel_format import WheelMember, format_wheel_metadata, unpack_wheel, write_wheel
from torchforge.runtime.files import read_text_or_empty, write_if_changed

# This file in the `.dist-info` directory names the checkout that forge registered.
_OWNER_FILE_NAME = "forge.json"
_EDITABLE_TAG = "py3-none-any"


def is_registered_by_forge(metadata_directory: Path, root: Path) -> bool:
    """Return whether forge wrote `metadata_directory` for the checkout `root`, or for one that no longer exists."""
    try:
        checkout = json.loads(read_text_if_readable(metadata_directory / _OWNER_FILE_NAME))["checkout"]
        return checkout == str(root) or not os.path.exists(checkout)
    except KeyError, TypeError, ValueError:
        return False


def create_editable_members(
    name: str, version: str, source_directory: Path, metadata: Mapping[str, str]
) -> dict[str, bytes]:
    """Return, by path, the members of a wheel that adds `source_directory` to the import path.

    `metadata` has the files of the `.dist-info` directory.
    """
    members = {f"__editable__.{name}.pth": os.fsencode(source_directory) + b"\n"}
    dist_info_name = f"{name}-{version.replace('-', '_')}.dist-info"
    for file_name, text in {"WHEEL": format_wheel_metadata(_EDITABLE_TAG), **metadata}.items():
        members[f"{dist_info_name}/{file_name}"] = text.encode("utf-8", "surrogateescape")
    return members


def install_editable(python: TargetPython, root: Path, members: Mapping[str, bytes]) -> list[Path]:
    """Install the wheel `members` for the checkout `root` into `python`, and return the installed files.

    The complete `.dist-info` directory is renamed into place first, so that after an interruption its RECORD lists
    every file that was written.
    """
    dist_info_name = next(name.split("/")[0] for name in members if ".dist-info/" in name)
    extra_metadata = {
        "direct_url.json": json.dumps({"url": root.as_uri(), "dir_info": {"editable": True}}),
        _OWNER_FILE_NAME: json.dumps({"checkout": str(root)}),
    }
    python.site_packages.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".forge-", dir=python.site_packages) as temporary_directory:
        wheel = Path(temporary_directory, f"{dist_info_name.removesuffix('.dist-info')}-{_EDITABLE_TAG}.whl")
        staging_root = Path(temporary_directory, "root")
        write_wheel(wheel, [WheelMember(name, content) for name, content in members.items()])
        unpack_wheel(
            wheel, python.executable, python.site_packages, python.scripts_directory, extra_metadata, staging_root
        )
        staged_files = [file for file in glob_sorted(staging_root, "**/*") if file.is_file()]
        destinations = {file: "/" / file.relative_to(staging_root) for file in staged_files}
        metadata_directory = python.site_packages / dist_info_name
        (staging_root / metadata_directory.relative_to("/")).rename(metadata_directory)
        for file, destination in destinations.items():
            if file.exists():
                write_if_changed(destination, file.read_bytes(), mode=file.stat().st_mode & 0o777)
    return list(destinations.values())


def uninstall_distribution(metadata_directory: Path) -> None:
    """Delete the files that the RECORD in `metadata_directory` lists, and then that directory."""
    for row in csv.reader(read_text_or_empty(metadata_directory / "RECORD").splitlines()):
        if not row:
            continue
        path = metadata_directory.parent / row[0]
        if not path.is_relative_to(metadata_directory):
            path.unlink(missing_ok=True)
    # The rename is atomic, so an interruption cannot leave a partial `.dist-info` directory.
    renamed_directory = metadata_directory.with_name(".forge-removed")
    shutil.rmtree(renamed_directory, ignore_errors=True)
    metadata_directory.rename(renamed_directory)
    shutil.rmtree(renamed_directory)
