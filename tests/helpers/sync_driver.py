"""Runs the git part of `forge sync` and `forge sync --undo` in this process, with a stub of the wheel and its index."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from silent_reporter import SilentReporter
from support import run_command

from torchforge.project.project import Project
from torchforge.tools.git_upstream import find_fork_point
from torchforge.workflows.sync import branch, execution
from torchforge.workflows.sync.planning import SyncPlan
from torchforge.workflows.sync.undo import SyncUndo

INSTALLED_VERSION = "2.7.0.dev20250101+cpu"
STUB_PYTHON = SimpleNamespace(
    executable=sys.executable,
    distributions={"torch": SimpleNamespace(version=INSTALLED_VERSION, metadata_directory=Path("/nonexistent/torch"))},
)


@dataclass(frozen=True)
class StubIndex:
    python: SimpleNamespace
    on_install: Callable[[], None] | None
    has_custom_url = False

    def install_torch(self, version, reporter):
        self.on_install()


class UserState(NamedTuple):
    head: str
    branch: str
    index_entries: set[str]
    files: dict[str, bytes]
    is_rebasing: bool


def create_plan(root, commit, on_install=None):
    """Return a plan that rebases onto `commit`. With `on_install`, it installs a wheel by calling that function."""
    nightly = SimpleNamespace(version="2.7.0.dev20250102+cpu" if on_install else INSTALLED_VERSION)
    head = run_command("git", "rev-parse", "HEAD", cwd=root).stdout.strip()
    index = StubIndex(STUB_PYTHON, on_install)
    return SyncPlan(
        root, index, nightly, commit, "origin", find_fork_point(root), True, branch.get_current_branch(root), head
    )


def execute_plan(plan, reporter=None):
    project = Project(plan.root, reporter or SilentReporter())
    execution.execute_sync(project, plan, None)
    return project.reporter


def undo_sync(root, reporter=None):
    project = Project(root, reporter or SilentReporter())
    SyncUndo(project, None).apply_changes()
    return project.reporter


def read_working_files(root):
    """Return the content of every file in `root` by path, including ignored files and those of submodules."""
    files = {}
    for directory, subdirectories, names in os.walk(root):
        subdirectories[:] = set(subdirectories) - {".git", ".forge"}
        paths = [Path(directory, name) for name in names if name != ".git"]
        files |= {str(path.relative_to(root)): path.read_bytes() for path in paths}
    return files


def capture_user_state(root):
    head, branch_name = run_command("git", "rev-parse", "HEAD", "--abbrev-ref", "HEAD", cwd=root).stdout.split()
    index_entries = set(run_command("git", "ls-files", "--stage", "-v", cwd=root).stdout.splitlines())
    return UserState(head, branch_name, index_entries, read_working_files(root), (root / ".git/rebase-merge").exists())
