"""Runs git."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from torchforge.common.errors import ForgeError
from torchforge.runtime.files import read_text_or_empty, write_if_changed
from torchforge.tools.process import ProcessResult, run_captured

_TIMEOUT_SECONDS = 600
_NO_MATCH_STATUS = 1
_MAX_EVIDENCE_LENGTH = 500


def run_command(root: Path, *arguments: str, index: Path | None = None) -> ProcessResult:
    """Run git in `root` and return its result, whatever the exit status. `index` replaces the index file."""
    environment = None
    if index:
        environment = {**os.environ, "GIT_INDEX_FILE": str(index)}
    return run_captured(["git", *arguments], cwd=root, env=environment, timeout=_TIMEOUT_SECONDS)


def check_output(root: Path, *arguments: str, index: Path | None = None, config: Iterable[str] = ()) -> str:
    """Run git in `root` and return its stdout without the final newline. Raise ForgeError if git fails.

    `config` holds `name=value` settings for this command, and `index` replaces the repository's index file.
    """
    options = [option for setting in config for option in ("-c", setting)]
    result = run_command(root, *options, *arguments, index=index)
    if not result.ok:
        raise _create_error(root, arguments, result)
    return result.stdout.removesuffix("\n")


def query(root: Path, *arguments: str) -> str | None:
    """Run a git command for which exit status 1 means "no match", and return its stripped stdout or None.

    Examples are `config --get`, `merge-base` and `rev-parse --verify --quiet`. Any other failure raises ForgeError.
    """
    result = run_command(root, *arguments)
    if result.status == _NO_MATCH_STATUS:
        return None
    if not result.ok:
        raise _create_error(root, arguments, result)
    return result.stdout.strip()


def is_inside_work_tree(directory: Path) -> bool:
    """Return whether `directory` belongs to a git checkout. A source archive does not, and git may be missing."""
    return run_command(directory, "rev-parse", "--is-inside-work-tree").stdout.strip() == "true"


def _create_error(root: Path, arguments: Iterable[str], result: ProcessResult) -> ForgeError:
    subcommand = next(argument for argument in arguments if not argument.startswith("-"))
    return ForgeError(
        "git-failed",
        f"`git {subcommand}` failed in {root} with exit status {result.status}.",
        evidence=result.stderr.strip()[-_MAX_EVIDENCE_LENGTH:],
        fix=f"Check that `git status` works in {root}, then run the command again.",
    )


def resolve_commit(root: Path, revision: str) -> str:
    """Return the commit hash of `revision`, or "" if it names no commit or `root` is not in a git checkout."""
    arguments = ("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    result = run_command(root, *arguments)
    if result.ok:
        return result.stdout.strip()
    if result.status == _NO_MATCH_STATUS or not is_inside_work_tree(root):
        return ""
    raise _create_error(root, arguments, result)


def list_tracked_files(root: Path, paths: Iterable[str] = ()) -> set[str] | None:
    """Return the tracked files among `paths` (by default, all of them), or None outside a git checkout."""
    arguments = ("--literal-pathspecs", "ls-files", "-z", "--", *paths)
    result = run_command(root, *arguments)
    if result.ok:
        return set(split_paths(result.stdout))
    if not is_inside_work_tree(root):
        return None
    raise _create_error(root, arguments, result)


def list_untracked_files(root: Path, directories: Iterable[str]) -> list[str]:
    """Return the files in `directories` that are neither tracked nor ignored. Outside a git checkout there are none."""
    arguments = ("--literal-pathspecs", "ls-files", "--others", "--exclude-standard", "-z", "--", *directories)
    result = run_command(root, *arguments)
    if not result.ok and is_inside_work_tree(root):
        raise _create_error(root, arguments, result)
    return split_paths(result.stdout)


def split_paths(output: str) -> list[str]:
    """Split the `output` of a git command that was given `-z`."""
    return [path for path in output.split("\0") if path]


def update_exclude_file(root: Path, patterns: Iterable[str]) -> None:
    """Replace forge's marked block for `root` in `info/exclude` with `patterns`. Without patterns, remove the block."""
    result = run_command(root, "rev-parse", "--git-path", "info/exclude", "--show-prefix")
    if not result.ok:
        return
    relative_path, prefix = result.stdout.split("\n")[:2]
    exclude_file = root / relative_path
    begin_marker = f"# torchforge: begin /{prefix}\n"
    end_marker = f"# torchforge: end /{prefix}\n"
    block = "".join(f"{_anchor_pattern(pattern, prefix)}\n" for pattern in patterns)
    if block:
        block = begin_marker + block + end_marker
    text = read_text_or_empty(exclude_file)
    before, has_block, remainder = text.partition(begin_marker)
    if has_block and end_marker in remainder:
        write_if_changed(exclude_file, before + block + remainder.partition(end_marker)[2])
    elif block:
        if text and not text.endswith("\n"):
            text += "\n"
        write_if_changed(exclude_file, text + block)


def _anchor_pattern(pattern: str, prefix: str) -> str:
    """Restrict the ignore `pattern` to the subdirectory `prefix` of the repository."""
    escaped_prefix = re.sub(r"[\\*?\[]", r"\\\g<0>", prefix)
    if pattern.startswith("/"):
        return f"/{escaped_prefix}{pattern[1:]}"
    return f"/{escaped_prefix}**/{pattern}"
