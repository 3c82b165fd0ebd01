"""Writes and unpacks wheel files."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

lazy from installer import destinations, install, sources

lazy from torchforge.distribution.reproducible_wheel import ReproducibleWheelFile


class WheelMember(NamedTuple):
    name: str
    content: bytes
    is_executable: bool = False


def format_wheel_metadata(tag: str) -> str:
    """Return the content of the `WHEEL` file of a wheel with the compatibility tag `tag`."""
    return f"Wheel-Version: 1.0\nGenerator: forge\nRoot-Is-Purelib: false\nTag: {tag}\n"


def write_wheel(path: Path, members: Iterable[WheelMember]) -> None:
    """Write `members` and their RECORD to the wheel file `path`."""
    with ReproducibleWheelFile(path, "w") as wheel:
        for name, content, is_executable in members:
            wheel.writestr(name, content, 0o755 if is_executable else 0o644)


def unpack_wheel(
    wheel: Path,
    python: Path,
    site_directory: Path,
    scripts_directory: Path,
    extra_metadata: Mapping[str, str],
    staging_root: Path | None = None,
) -> None:
    """Install `wheel` for the interpreter `python`, and add the files `extra_metadata` to its `.dist-info` directory.

    With `staging_root`, the files are written under that directory instead of `/`, as with DESTDIR.
    """
    scheme = {
        "purelib": str(site_directory),
        "platlib": str(site_directory),
        "scripts": str(scripts_directory),
        "data": str(scripts_directory.parent),
        "headers": str(scripts_directory.parent / "include"),
    }
    destination = destinations.SchemeDictionaryDestination(
        scheme, str(python), "posix", destdir=str(staging_root) if staging_root else None
    )
    metadata = {"INSTALLER": "forge\n", **extra_metadata}
    with sources.WheelFile.open(wheel) as source:
        install(source, destination, {name: text.encode() for name, text in metadata.items()})
