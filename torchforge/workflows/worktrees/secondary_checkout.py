"""Checkouts of other commits under `.forge/sides`, which are built with the settings of the user's primary checkout."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from torchforge.backends.cmake_backend import CMakeBackend
from torchforge.backends.factory import get_backend_class, require_cmake_backend
from torchforge.backends.interface import Backend
from torchforge.backends.planning import read_plan_inputs
from torchforge.backends.state import ConfigureRequest
from torchforge.checkout.location import get_package_name
from torchforge.common.errors import Finding, ForgeError
from torchforge.presets.upstream import bind_to_tree
from torchforge.project.project import PlannedBuild, Project
from torchforge.reporter import Activity, Reporter
from torchforge.resolve.plan import Plan
from torchforge.runtime.locks import acquire_lock
from torchforge.runtime.workspace import get_forge_directory
from torchforge.tools import git
from torchforge.workflows.worktrees import worktree


def require_primary_backend(project: Project, command_name: str) -> CMakeBackend:
    """Return the user's configured build of PyTorch, which `forge <command_name>` reads and does not modify."""
    cause = f"`forge {command_name}` compares commits of PyTorch, and {project.root} is a project that is built on it."
    error = ForgeError("not-a-checkout", cause, fix="Run it in your clone of PyTorch.")
    return require_cmake_backend(project.require_configured_backend(), error)


def create_matching_request(primary_backend: Backend, defines: Mapping[str, str]) -> ConfigureRequest:
    """Return a request for a secondary checkout, with the settings of `primary_backend` plus `defines`."""
    request = primary_backend.state.request
    configuration = primary_backend.configuration
    # A secondary checkout has no tags and its HEAD moves, so it needs the resolved hash of a wheel's commit.
    base_commit = {name: value for name, value in configuration.variables.items() if name == "FORGE_BASE"}
    variables = {**request.flags.variables, **base_commit, **defines}
    return replace(request, flags=replace(request.flags, preset=configuration.preset, variables=variables))


@contextmanager
def lock_work_directory(primary_backend: Backend, command_name: str) -> Iterator[Path]:
    """Lock and yield the work directory of `forge <command_name>`. The primary build stays unlocked and usable."""
    work_directory = get_forge_directory(primary_backend.root) / "sides" / command_name

    def log_waiting(holder_pid: str) -> None:
        primary_backend.reporter.log_info(
            f"Waiting for another `forge {command_name}` (process {holder_pid}) to finish in this checkout."
        )

    with acquire_lock(work_directory / "lock", log_waiting):
        # The directory receives copies of the user's uncommitted files, and logs that may quote them.
        work_directory.chmod(0o700)
        yield work_directory


class SecondaryCheckout:
    """A second working tree of the user's repository, in `directory`."""

    def __init__(self, primary_backend: Backend, directory: Path) -> None:
        self._primary_backend = primary_backend
        self._directory = directory
        self._repository_root = Path(git.check_output(primary_backend.root, "rev-parse", "--show-toplevel")).resolve()
        # PyTorch may be in a subdirectory of the repository.
        self.root = directory / primary_backend.root.relative_to(self._repository_root)

    def check_out_commit(self, commit: str, *, with_submodules: bool = True) -> None:
        worktree.check_out_commit(self._repository_root, self._directory, commit, with_submodules=with_submodules)

    def check_out_with_files(self, commit: str, paths: Iterable[str]) -> None:
        """Check out `commit` with the user's current version of `paths`, which are relative to the primary checkout."""
        prefix = self.root.relative_to(self._directory)
        repository_paths = [str(prefix / path) for path in paths]
        worktree.check_out_with_files(self._repository_root, self._directory, commit, repository_paths)

    def copy_working_tree(self) -> str:
        """Copy the user's working tree with its uncommitted edits, and return the hash of its git tree."""
        return worktree.copy_working_tree(self._repository_root, self._directory)

    def configure_build(self, request: ConfigureRequest) -> CMakeBackend:
        # This raises if the commit is not a PyTorch source tree.
        get_package_name(self.root)
        # forge.toml and forge.lock are read from the primary checkout, so that relative paths in them stay valid.
        inputs = read_plan_inputs(self._primary_backend.root, request, os.environ)
        # This commit's CMakePresets.json may define other presets than the primary checkout's.
        settings = replace(inputs.settings, preset=bind_to_tree(self.root, inputs.settings.preset))
        inputs = replace(inputs, root=self.root, settings=settings)
        backend_class = get_backend_class(self.root, settings.preset.name)
        project = Project(self.root, _QuietReporter(self._primary_backend.reporter))
        backend, _ = project.apply_plan(PlannedBuild(backend_class, request, backend_class.create_plan(inputs)))
        return backend


class _QuietReporter:
    """Forwards progress, warnings and errors. Other messages would seem to be about the primary build, so need `-v`."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self.is_verbose = reporter.is_verbose

    def log_info(self, text: str) -> None:
        if self.is_verbose:
            self._reporter.log_info(text)

    def report_findings(self, findings: Iterable[Finding]) -> None:
        self._reporter.report_findings(finding for finding in findings if finding.severity != "note")

    def request_confirmation(self, question: str) -> bool | None:
        return self._reporter.request_confirmation(question)

    def print_plan(self, plan: Plan) -> None:
        if self.is_verbose:
            self._reporter.print_plan(plan)

    @contextmanager
    def start_activity(self, title: str) -> Iterator[Activity]:
        with self._reporter.start_activity(title) as activity:
            if self.is_verbose:
                yield activity
            else:
                yield _ProgressOnlyActivity(activity)


class _ProgressOnlyActivity:
    """Discards compiler output, which can be pages long. A failure still reports its first error and its log."""

    def __init__(self, activity: Activity) -> None:
        self._activity = activity

    def update_progress(self, done: int, total: int, step: str) -> None:
        self._activity.update_progress(done, total, step)

    def log_output(self, line: str) -> None:
        pass

    def log_verbose(self, line: str) -> None:
        pass
