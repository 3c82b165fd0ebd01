"""Find the commit that a wheel was built from, and verify it against the files that the wheel ships."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

from torchforge.backends.overlay.engine import history, naming, torch_layout
from torchforge.backends.overlay.engine.wheel import Wheel
from torchforge.common.errors import ForgeError
from torchforge.tools import git

_MAX_LISTED_FILES = 5
_SHA1_HEX_LENGTH = 40


class BaseCommit(NamedTuple):
    commit: str
    origin: str
    """How the commit was determined, for messages."""


def find_base_commit(root: Path, wheel: Wheel, requested_revision: str, install_command: str) -> BaseCommit:
    """Return the commit for `requested_revision` (`--base`), or else for the wheel's git_version or release tag.

    The error for a missing commit suggests `install_command`, which installs the wheel that matches the checkout.
    """
    if requested_revision:
        commit = git.resolve_commit(root, requested_revision)
        if not commit:
            raise ForgeError(
                "base-not-found",
                f"--base {requested_revision} is not a commit of this checkout.",
                fix="Check the revision, or fetch it.",
            )
        return BaseCommit(commit, "--base")
    if re.fullmatch(r"[0-9a-f]{7,64}", wheel.commit):
        commit = git.resolve_commit(root, wheel.commit)
        if commit:
            return BaseCommit(commit, "the wheel's git_version")
    tag = f"v{wheel.version.partition('+')[0]}"
    commit = git.resolve_commit(root, f"refs/tags/{tag}")
    if commit:
        return BaseCommit(commit, f"tag {tag}")
    # A nightly wheel has no tag.
    refspec = wheel.commit if ".dev" in tag else f"tag {tag}"
    raise ForgeError(
        "base-not-found",
        f"The checkout lacks the commit that torch {wheel.version} was built from.",
        evidence=f"Searched for {wheel.commit or 'a git_version'} and for the tag {tag}.",
        fix=f"Fetch it (`git fetch origin {refspec}`), or specify a commit with the same sources: `--base REV`.\n"
        f"If it is the wrong wheel: {install_command}",
    )


def find_differing_files(root: Path, wheel: Wheel, commit: str) -> list[str]:
    """Return the checkout paths of the headers and Python files that differ between `wheel` and `commit`."""
    blob_hashes = history.list_blob_hashes(root, commit)
    package_init = f"{torch_layout.PACKAGE}/__init__.py"
    if package_init not in blob_hashes:
        return [package_init]
    paths_by_shipped_path = {}
    for path in blob_hashes:
        if path.endswith(".py"):
            paths_by_shipped_path[path] = path
        elif path.endswith(torch_layout.HEADER_SUFFIXES) and path not in torch_layout.SHIPPED_CONFIGURED_HEADERS:
            paths_by_shipped_path[naming.get_shipped_path(path)] = path
    differing_files = []
    for shipped_path in wheel.list_files():
        source_path = paths_by_shipped_path.get(shipped_path)
        if source_path and not _matches_blob(wheel.site_packages / shipped_path, blob_hashes[source_path]):
            differing_files.append(source_path)
    return differing_files


def create_mismatch_error(
    wheel: Wheel, base: BaseCommit, differing_files: list[str], install_command: str
) -> ForgeError:
    return ForgeError(
        "wheel-is-not-base",
        f"torch {wheel.version} was not built from {base.commit[:10]} ({base.origin}). These files differ:",
        evidence="\n".join(differing_files[:_MAX_LISTED_FILES]),
        fix=f"Specify the wheel's commit with `--base REV`, or install the wheel for this checkout: {install_command}",
    )


def find_base_release(root: Path, version: tuple[int, ...]) -> str:
    """Return the latest release in the series of `version` that is an ancestor of HEAD, or "" if there is none.

    A branch of main has none; `forge sync` finds its nightly.
    """
    series = ".".join(map(str, version[:2]))
    # The command fails if no tag matches, or if `root` is not a git checkout.
    result = git.run_command(root, "describe", "--tags", "--abbrev=0", "--match", f"v{series}.*", "--exclude", "*-rc*")
    if not result.ok:
        return ""
    return result.stdout.strip().removeprefix("v")


def _matches_blob(file: Path, blob_hash: str) -> bool:
    """Return whether `file`, apart from the wrapping that packaging adds to a header, has the git hash `blob_hash`."""
    try:
        content = file.read_bytes()
    except OSError:
        return False
    if _has_blob_hash(content, blob_hash):
        return True
    wrapping = torch_layout.HEADER_WRAPPING.match(content)
    if wrapping is None:
        return False
    # The wrapping does not preserve the number of final newlines.
    body = wrapping[1]
    return any(_has_blob_hash(variant, blob_hash) for variant in (body, body + b"\n", body.removesuffix(b"\n")))


def _has_blob_hash(content: bytes, blob_hash: str) -> bool:
    algorithm = "sha1" if len(blob_hash) == _SHA1_HEX_LENGTH else "sha256"
    return hashlib.new(algorithm, b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest() == blob_hash
