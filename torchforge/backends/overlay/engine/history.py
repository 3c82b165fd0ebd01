"""The overlay's git queries about a checkout. Each is limited to the paths that can affect the wheel."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from pathlib import Path

from torchforge.backends.overlay.engine import torch_layout
from torchforge.common.errors import ForgeError
from torchforge.runtime.files import get_file_signature, read_text_or_empty, write_if_changed
from torchforge.tools import git

_MAX_PATHS_PER_COMMAND = 2000
_FIRST_PARTY_PATHS = [name for name in torch_layout.WATCHED_PATHS if name != "third_party"]
# With core.ignoreStat, git would mark every index entry that it refreshes as assume-unchanged.
_INDEX_CONFIG = ("core.ignoreStat=false",)
# The `git ls-files -v` tags of assume-unchanged and skip-worktree entries.
_UNCHECKED_ENTRY_TAGS = ("h", "s", "S")


def list_blob_hashes(root: Path, commit: str) -> dict[str, str]:
    """Return the git object hash of each file in `commit`, by path."""
    hashes = {}
    for entry in _split_output(
        git.check_output(root, "ls-tree", "-r", "-z", commit, "--", *torch_layout.WATCHED_PATHS)
    ):
        metadata, _, path = entry.partition("\t")
        _mode, _type, hashes[path] = metadata.split()
    return hashes


def read_file_at_commit(root: Path, commit: str, path: str) -> str:
    # `git.check_output` would remove the file's final newline.
    result = git.run_command(root, "cat-file", "blob", f"{commit}:./{path}")
    if not result.ok:
        raise ForgeError(
            "git-failed",
            f"git cannot read {path} at the wheel's commit {commit[:10]}.",
            evidence=result.stderr.strip(),
            fix=f"Check that `git status` works in {root}, then run `forge configure` again.",
        )
    return result.stdout


def list_changed_files(root: Path, commit: str, work_directory: Path) -> dict[str, str]:
    """Return git's status letter for each path that differs from `commit`: `A`, `D`, or another for a modified file.

    Committed, staged, unstaged and untracked changes all count. `work_directory` receives a copy of the index.
    """
    command = ("diff", "--name-status", "--no-renames", "--relative", "--ignore-submodules=untracked", "-z", commit)
    index = _update_private_index(root, work_directory)
    output = git.check_output(root, *command, "--", *torch_layout.WATCHED_PATHS, index=index, config=_INDEX_CONFIG)
    fields = _split_output(output)
    statuses = dict(zip(fields[1::2], fields[::2]))
    for path in git.list_untracked_files(root, _FIRST_PARTY_PATHS):
        # A file that was removed only from the index is reported as deleted, although it exists.
        statuses[path] = "M" if statuses.get(path) == "D" else "A"
    return dict(sorted(statuses.items()))


def extract_commit(root: Path, commit: str, directory: Path) -> None:
    """Replace the content of `directory` with the first-party files of `commit`."""
    import tarfile

    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    archive_path = directory / ".tar"
    paths = _split_output(git.check_output(root, "ls-tree", "--name-only", "-z", commit, "--", *_FIRST_PARTY_PATHS))
    git.check_output(root, "archive", "--format=tar", f"--output={archive_path}", commit, "--", *paths)

    def copy_modification_time(member: tarfile.TarInfo, _directory: str) -> tarfile.TarInfo:
        """GCC's `#pragma once` takes two files with equal content and time for one, so both trees must agree."""
        with suppress(OSError):
            member.mtime = int(os.lstat(f"{root}/{member.name}").st_mtime)
        return member

    with tarfile.open(archive_path) as archive:
        # The archive is a commit of the user's checkout. Checking each member's path would double the time.
        archive.extraction_filter = copy_modification_time
        archive.extractall(directory)


def _update_private_index(root: Path, work_directory: Path) -> Path:
    """Return an up-to-date copy of the repository's index in `work_directory`.

    `git diff` locks the index to refresh it, so an interruption would otherwise leave the user's repository locked.
    """
    original_index = root / git.check_output(root, "rev-parse", "--git-path", "index")
    private_index = work_directory / "git-index"
    stamp_file = work_directory / "git-index.stamp"
    current_signature = get_file_signature(original_index)
    work_directory.mkdir(parents=True, exist_ok=True)
    (work_directory / "git-index.lock").unlink(missing_ok=True)
    if read_text_or_empty(stamp_file) != current_signature or not private_index.exists():
        stamp_file.unlink(missing_ok=True)
        # The copy retains the modification time, from which git determines the racily clean entries.
        shutil.copy2(original_index, private_index)
        _clear_unchecked_flags(root, private_index)
        write_if_changed(stamp_file, current_signature)
    return private_index


def _clear_unchecked_flags(root: Path, index: Path) -> None:
    """Clear assume-unchanged and skip-worktree in `index` for the files that exist, which can still be edited."""
    output = git.check_output(
        root, "ls-files", "-v", "-z", "--", *torch_layout.WATCHED_PATHS, index=index, config=_INDEX_CONFIG
    )
    flagged_paths = []
    for entry in _split_output(output):
        tag, _, path = entry.partition(" ")
        if tag in _UNCHECKED_ENTRY_TAGS and (root / path).exists():
            flagged_paths.append(path)
    for start in range(0, len(flagged_paths), _MAX_PATHS_PER_COMMAND):
        batch = flagged_paths[start : start + _MAX_PATHS_PER_COMMAND]
        for option in ("--no-assume-unchanged", "--no-skip-worktree"):
            git.check_output(root, "update-index", option, "--", *batch, index=index, config=_INDEX_CONFIG)


def _split_output(output: str) -> list[str]:
    """Return the NUL-terminated fields in the `output` of a command with `-z`."""
    return output.split("\0")[:-1]
