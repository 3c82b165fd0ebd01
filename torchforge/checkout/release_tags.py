"""Extracts the files that describe a release from its git tag, without changing the working tree."""

import re
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchforge.checkout.magma import SOURCE_PATTERNS
from torchforge.checkout.release_metadata import METADATA_FILES
from torchforge.checkout.tree import BUILD_FILES
from torchforge.checkout.version_constraints import NCCL_HEADER
from torchforge.common.errors import ForgeError
from torchforge.common.versions import Version, format_version, parse_version
from torchforge.tools import git
from torchforge.tools.process import ProcessResult

_RELEASE_FILES = (*BUILD_FILES, *METADATA_FILES, *SOURCE_PATTERNS, NCCL_HEADER, "setup.py", "{package}/csrc/stub.c")


def find_release_tag(root: Path, series: Version) -> str:
    """Return the tag of the last patch release of `series`, such as `v2.16.1`, or "" if it has no final tag."""
    if not git.is_inside_work_tree(root):
        return ""
    tags = git.check_output(root, "tag", "--list", f"v{format_version(series)}.*").split()
    return max((tag for tag in tags if re.fullmatch(r"v[0-9.]+", tag)), key=parse_version, default="")


@contextmanager
def extract_release_files(root: Path, package: str, tag: str) -> Iterator[Path]:
    """Yield a temporary directory with the files of `tag` that `read_checkout` and `read_release` need."""
    reference = f"refs/tags/{tag}"
    listing = git.run_command(root, "ls-tree", "-r", "--name-only", reference)
    _require_success(listing, root, tag)
    paths = filter(_compile_path_pattern(package).fullmatch, listing.stdout.splitlines())
    with tempfile.TemporaryDirectory(prefix="forge-release-") as directory_name:
        directory = Path(directory_name)
        archive_path = directory / "files.tar"
        _require_success(
            git.run_command(root, "archive", "--output", str(archive_path), reference, "--", *paths), root, tag
        )
        with tarfile.open(archive_path) as archive:
            archive.extractall(directory, [member for member in archive if member.isfile()], filter="data")
        # The version.txt of a release tag often has the development version, such as 2.6.0a0.
        (directory / "version.txt").write_text(tag.removeprefix("v"))
        yield directory


def _compile_path_pattern(package: str) -> re.Pattern[str]:
    """Return one regular expression for all the glob patterns in `_RELEASE_FILES`."""
    escaped_globs = [re.escape(glob.format(package=package)) for glob in _RELEASE_FILES]
    return re.compile("|".join(escaped_globs).replace(r"\*", "[^/]*"))


def _require_success(result: ProcessResult, root: Path, tag: str) -> None:
    if not result.ok:
        raise ForgeError(
            "checkout-file-broken",
            f"git cannot read the files of the tag {tag} in {root}.",
            evidence=result.output,
            fix=f"Fetch the tag again, or delete it: git tag --delete {tag}",
        )
