"""Determine the files to find tests for: the changed files, or the paths given with `--for`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torchforge.common.errors import Finding, ForgeError
from torchforge.tools import git
from torchforge.workflows.testing.branch import find_branch_start, find_rebase_step_start
from torchforge.workflows.testing.changes import list_changed_files
from torchforge.workflows.testing.plan import format_name_list


class ChangeSet(NamedTuple):
    paths: list[str]
    """Relative to the checkout."""
    base_revision: str | None = None
    """The revision to diff the files against, or None to treat each file as changed entirely."""
    findings: Sequence[Finding] = ()
    is_rebase_step: bool = False
    """Whether these are the changes of the commit at which a rebase has stopped."""
    branch: ChangeSet | None = None
    """All the changes of the branch, if `paths` has only the uncommitted ones."""

    @classmethod
    def from_branch(cls, root: Path, since: str | None) -> ChangeSet:
        """Collect the committed and uncommitted changes since the revision `since`.

        If that is None, they start where the branch does, or during a rebase before the current commit.
        """
        if since:
            return cls(list_changed_files(root, since), since)
        step_start = find_rebase_step_start(root)
        base_revision = step_start or find_branch_start(root) or "HEAD"
        return cls(list_changed_files(root, base_revision), base_revision, is_rebase_step=bool(step_start))

    @classmethod
    def from_working_tree(cls, root: Path, since: str | None) -> ChangeSet:
        """Collect the changes since the revision `since`.

        If that is None, collect the uncommitted changes, or the branch's commits if there are none.
        """
        branch = cls.from_branch(root, since)
        if not since and git.resolve_commit(root, "HEAD") != branch.base_revision != "HEAD":
            paths = list_changed_files(root, "HEAD")
            if paths:
                return cls(paths, "HEAD", branch=branch)
        if branch.paths:
            return branch
        fix = "Select tests by path, with -k or with --for, or include older commits with `--since REV`."
        raise ForgeError("no-test-matches", f"Nothing has changed since {since or 'HEAD'}.", fix=fix)

    @classmethod
    def from_arguments(cls, root: Path, cwd: Path, arguments: Sequence[str]) -> ChangeSet:
        """Collect the files that `arguments` name. A directory expands to its tracked files.

        A missing file is only a warning, because its name and its history can still identify tests.
        """
        paths = [path for argument in arguments for path in _expand_argument(root, cwd, argument)]
        missing_paths = [path for path in paths if not os.path.lexists(root / path)]
        findings = []
        if missing_paths:
            cause = f"There is no {format_name_list(missing_paths)}, so tests are selected by name and history only."
            findings.append(Finding("path-not-found", "warning", cause, fix="Check the path given to --for."))
        return cls(list(dict.fromkeys(paths)), findings=findings)


def _expand_argument(root: Path, cwd: Path, argument: str) -> list[str]:
    """Return the files that `argument` names, relative to `root`. It is looked up in `cwd`, then in `root`."""
    path = cwd / argument
    if not os.path.lexists(path) and os.path.lexists(root / argument):
        path = root / argument
    # Only the parent is resolved, so that a symbolic link in the checkout keeps its own name.
    relative_path = os.path.relpath(os.path.join(os.path.realpath(path.parent), path.name), root)
    if relative_path.split("/")[0] == "..":
        cause = f"{argument} is outside the checkout {root}."
        raise ForgeError("no-test-matches", cause, fix="Check the path given to --for.")
    if path.is_dir():
        return sorted(git.list_tracked_files(root, [relative_path]) or [relative_path])
    return [relative_path]
