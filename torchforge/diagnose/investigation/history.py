"""Read commits from a clone without fetching. An object that a partial clone lacks gives an empty result."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from torchforge.tools import git
from torchforge.tools.process import run_captured

CONTEXT_LINE_COUNT = 3
_TIMEOUT_SECONDS = 20
# Releases of git before 2.39.4 ignore the first variable. The second leaves them no transport to fetch with.
_OFFLINE_ENVIRONMENT = {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "", "GIT_OPTIONAL_LOCKS": "0"}
_LOG_OPTIONS = ("--no-show-signature", "--no-notes", "--no-follow")
_DIFF_OPTIONS = ("--no-color", "--no-ext-diff", "--no-textconv", "--no-renames", "--no-prefix", "--submodule=short")
_WHOLE_FILE_CONTEXT = "--unified=1000000"
_CODE_PATHSPECS = ("*.cpp", "*.cu", "*.cuh", "*.h", "*.hpp")
_FILE_HEADER = re.compile(r"^diff --git (.+) \1\n", re.MULTILINE)

Patch = dict[str, list[str]]
"""The lines of a diff by path. Each line starts with `+`, `-` or a space."""


class Commit(NamedTuple):
    hash: str
    subject: str
    body: str


def query_git(root: Path, *arguments: str) -> str | None:
    """Return the output of git in `root`, or None if it fails, times out or would have to fetch an object."""
    command = ["git", "-c", "diff.suppressBlankEmpty=false", *arguments]
    result = run_captured(command, cwd=root, env=os.environ | _OFFLINE_ENVIRONMENT, timeout=_TIMEOUT_SECONDS)
    return result.stdout if result.ok else None


def read_later_commits(root: Path, base: str, upstream: str) -> list[Commit]:
    """Return the commits of `upstream` that `base` lacks, oldest first."""
    # The oldest commit of a shallow clone has no parent, so its diff would add every file.
    options = ("-z", "--first-parent", "--min-parents=1", "--format=%H%n%B", *_LOG_OPTIONS)
    output = query_git(root, "log", *options, f"{base}..{upstream}", "--") or ""
    return [Commit._make(f"{record}\n".split("\n", 2)) for record in reversed(git.split_paths(output))]


def find_changed_paths(root: Path, commits: Sequence[Commit], paths: Collection[str]) -> dict[str, set[str]]:
    """Return, by hash, those of `paths` that each of `commits` changes. This reads trees but no blobs."""
    if not commits or not paths:
        return {}
    options = ("--no-walk", "--name-only", "--format=%x00%H", *_LOG_OPTIONS, *_DIFF_OPTIONS)
    output = query_git(root, "log", *options, *(commit.hash for commit in commits), "--", *paths) or ""
    changed_paths = {}
    for record in git.split_paths(output):
        commit_hash, *lines = record.splitlines()
        if any(lines):
            changed_paths[commit_hash] = set(filter(None, lines))
    return changed_paths


def read_commit_patch(root: Path, commit: Commit, whole_files: Collection[str] = ()) -> Patch:
    """Return the hunks of `commit` or, if `whole_files` is not empty, all lines of only those paths."""
    context = _WHOLE_FILE_CONTEXT if whole_files else f"--unified={CONTEXT_LINE_COUNT}"
    return _read_patch(root, context, f"{commit.hash}^", commit.hash, "--", *whole_files) or {}


def read_local_patch(root: Path, base: str) -> Patch | None:
    """Return the lines that differ between `base` and the working tree, or None if git cannot compare them."""
    return _read_patch(root, "--unified=0", "--ignore-submodules=dirty", base, "--")


def read_file_lines(root: Path, revision: str, path: str) -> list[str]:
    return (query_git(root, "cat-file", "blob", f"{revision}:{path}") or "").split("\n")


def count_files_with_word(root: Path, revision: str, word: str) -> int:
    """Count the C++ and CUDA files of `revision` that contain `word`."""
    options = ("--no-recurse-submodules", "-l", "-w", "-F", "-e", word)
    return len((query_git(root, "grep", *options, revision, "--", *_CODE_PATHSPECS) or "").splitlines())


def list_paths(root: Path, revision: str) -> list[str]:
    """Return the files and submodules of `revision`."""
    return git.split_paths(query_git(root, "ls-tree", "-r", "-z", "--name-only", revision) or "")


def _read_patch(root: Path, *arguments: str) -> Patch | None:
    output = query_git(root, "diff", *_DIFF_OPTIONS, *arguments)
    if output is None:
        return None
    _, *sections = _FILE_HEADER.split(output)
    patch = {}
    for path, text in zip(sections[::2], sections[1::2], strict=True):
        hunk_lines = text.partition("\n@@")[2].split("\n")[1:]
        patch[path] = [line for line in hunk_lines if line.startswith(("+", "-", " "))]
    return patch
