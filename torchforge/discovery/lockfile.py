"""`forge.lock`: the exact packages of each toolchain, by platform and CUDA version.

It records file names and hashes but no server, so it works with any mirror and contains no credentials.
"""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torchforge.common.errors import ForgeError
from torchforge.common.files import read_user_text
from torchforge.runtime.files import write_if_changed

FORMAT_VERSION = 1
FILE_NAME = "forge.lock"
_SAFE_NAME = re.compile(r"\w[\w.+!-]*")


# The field names of these two classes are keys in `forge.lock`.
@dataclass(frozen=True)
class LockedPackage:
    name: str
    version: str
    build: str
    subdir: str
    file: str
    size: int
    sha256: str


@dataclass(frozen=True)
class Toolchain:
    parts: tuple[str, ...]
    """The tools and libraries that `packages` provide, such as `cudnn` and `compiler`."""
    packages: tuple[LockedPackage, ...]


def read_lockfile(root: Path) -> dict[str, Toolchain]:
    """Return the toolchains that are locked in the checkout `root`, by a key such as `linux-64/cu121`."""
    path = root / FILE_NAME
    if not path.exists():
        return {}
    try:
        document = json.loads(read_user_text(path))
        if document["format"] != FORMAT_VERSION:
            cause = f"{path} is in format {document['format']}, and this forge reads {FORMAT_VERSION}."
            raise ForgeError("newer-format", cause, fix="Upgrade forge.")
        return {key: parse_toolchain(entry) for key, entry in document["toolchains"].items()}
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise ForgeError(
            "lock-file-broken",
            f"{path} is not a valid lock file. It was not modified.",
            evidence=str(error),
            fix="Restore it, or delete it so that `forge setup` resolves the packages again.",
        ) from error


def write_lockfile(root: Path, toolchains: dict[str, Toolchain]) -> None:
    entries = {key: asdict(toolchain) for key, toolchain in sorted(toolchains.items())}
    document = {"format": FORMAT_VERSION, "toolchains": entries}
    write_if_changed(root / FILE_NAME, json.dumps(document, indent=1) + "\n")


def parse_toolchain(entry: dict[str, Any]) -> Toolchain:
    """Convert the JSON object `entry`. Raise KeyError, TypeError or ValueError if it is malformed."""
    return Toolchain(tuple(entry["parts"]), tuple(_parse_package(fields) for fields in entry["packages"]))


def _parse_package(fields: dict[str, Any]) -> LockedPackage:
    package = LockedPackage(**fields)
    # These become parts of URLs and directory names.
    names = (package.name, package.version, package.build, package.subdir, package.file)
    has_safe_names = all(_SAFE_NAME.fullmatch(name) for name in names)
    if not (has_safe_names and re.fullmatch("[0-9a-f]{64}", package.sha256) and package.size >= 0):
        raise ValueError(f"The entry for {package.name!r} is malformed.")
    return package
