"""Plans `forge sync`. Planning fetches upstream's branches and changes nothing else."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from torchforge.backends.cmake_backend import OVERLAY_PRESET_BASE
from torchforge.backends.factory import get_backend_class
from torchforge.backends.planning import PlanInputs
from torchforge.backends.state import ConfigureRequest, load_state
from torchforge.common.errors import ForgeError
from torchforge.common.units import format_count
from torchforge.project.project import Project
from torchforge.reporter import CommandOutput
from torchforge.resolve.environment import format_pip_command
from torchforge.settings.layer import FLAGS_SOURCE, SettingsLayer
from torchforge.tools import git, git_upstream
from torchforge.workflows.nightlies.commits import (
    fetch_main_history,
    get_main_commits_by_day,
    read_installed_version_field,
)
from torchforge.workflows.nightlies.index import Nightly, PackageIndex
from torchforge.workflows.sync import branch, rebase
from torchforge.workflows.sync.nightly_selection import NightlyQuery, select_cuda_version, select_nightly
from torchforge.workflows.sync.nightly_source import SourceRequest, find_fork_point_on_main, find_nightly_source
from torchforge.workflows.sync.replay_plan import list_modifying_merges

BASE_VARIABLE = "FORGE_BASE"


class _FileCategory(NamedTuple):
    suffixes: tuple[str, ...]
    description: str


# The keys are those of `upstream_cost` in the JSON output.
_FILE_CATEGORIES = {
    "sources": _FileCategory((".cpp", ".cc", ".c", ".cu"), "C++ and CUDA sources, each compiled once"),
    "headers": _FileCategory((".h", ".hpp", ".cuh"), "headers, whose includers are compiled"),
    "build_inputs": _FileCategory(
        (".yaml", ".cmake", ".bzl", ".in", "CMakeLists.txt"), "build inputs, which may be refused"
    ),
    "python": _FileCategory((".py",), "Python files, which need no build"),
}
_UNBUILT_PATH_PREFIXES = ("test/", "docs/", "benchmarks/", ".")
# Main is ahead of its newest wheel by up to a day, plus the time that building and publishing the wheel takes.
_MAX_NIGHTLY_LAG = timedelta(days=2)


@dataclass(frozen=True)
class SyncPlan:
    root: Path
    index: PackageIndex
    nightly: Nightly
    commit: str
    """The commit of main that `nightly` was built from."""
    remote: str
    fork_point: str
    may_rebase: bool
    branch: str
    """Empty if HEAD is detached."""
    head: str

    @property
    def installed_version(self) -> str:
        """The version of torch in the target Python, or "" if it has none."""
        distribution = self.index.python.distributions.get("torch")
        return distribution.version if distribution else ""

    @property
    def needs_install(self) -> bool:
        return self.installed_version != self.nightly.version

    @property
    def needs_rebase(self) -> bool:
        return self.may_rebase and git_upstream.resolve_main_commit(self.root, self.fork_point) != self.commit


def create_sync_request(project: Project, flags: SettingsLayer, base_revision: str = "") -> ConfigureRequest:
    """Return the request that the sync configures with: from `flags`, or the recorded one if `flags` is empty.

    A recorded `--base` applies to the old wheel, so it is removed, or replaced with `base_revision`.
    """
    state = load_state(project.root, ignore_corrupt=True)
    request = project.create_request(flags)
    if state is None:
        request = replace(request, fallback_preset=OVERLAY_PRESET_BASE)
    elif flags == SettingsLayer(FLAGS_SOURCE):
        request = replace(state.request, variables={**state.request.variables, **request.variables})
    defines = {name: value for name, value in request.flags.variables.items() if name != BASE_VARIABLE}
    if base_revision:
        defines[BASE_VARIABLE] = base_revision
    return replace(request, flags=replace(request.flags, variables=defines))


def require_wheel_preset(inputs: PlanInputs) -> None:
    """Raise ForgeError if installing a wheel would replace a source build, which the sync could not restore."""
    get_backend_class(inputs.root, inputs.settings.preset.name).check_wheel_installable(inputs)
    python = inputs.python
    if "torch" in python.distributions and not read_installed_version_field(python, "__version__"):
        cause = f"The torch in {python.executable} is not from a wheel, so `forge sync --undo` could not restore it."
        fix = f"Select another Python with --python, or run: {format_pip_command(python, 'uninstall', 'torch')}"
        raise ForgeError("other-torch-installed", cause, fix=fix)


def plan_sync(
    project: Project,
    inputs: PlanInputs,
    selector: NightlyQuery,
    *,
    index_url: str | None,
    remote: str,
    may_rebase: bool,
) -> SyncPlan:
    """Choose the nightly that matches `selector`. Unless `may_rebase`, prefer the one nearest to the fork point."""
    root = project.root
    rebase.require_no_interrupted_rebase(root)
    branch.require_no_operation_in_progress(root)
    branch_name = branch.get_current_branch(root)
    head = git.resolve_commit(root, "HEAD")
    cuda_version = select_cuda_version(inputs, selector)
    request = SourceRequest(inputs.python, index_url, selector, cuda_version, may_rebase)
    remote, index = find_nightly_source(root, request, remote, project.reporter)
    fork_point = find_fork_point_on_main(root, remote)
    commits_by_day = get_main_commits_by_day(root, remote)
    preferred_position = None
    if not may_rebase:
        preferred_position = (root, git_upstream.resolve_main_commit(root, fork_point))
    nightly = select_nightly(index, selector, cuda_version, commits_by_day, preferred_position)
    commit = commits_by_day[nightly.day]
    fetch_main_history(root, remote, commit, project.reporter)
    if not git.resolve_commit(root, commit):
        cause = f"The checkout lacks {commit[:10]}, which torch {nightly.version} was built from."
        raise ForgeError("base-not-found", cause, fix=f"Run: git fetch {remote} {commit}")
    plan = SyncPlan(root, index, nightly, commit, remote, fork_point, may_rebase, branch_name, head)
    if plan.needs_rebase:
        if not selector.day:
            _require_no_rewind(plan)
        rebase.require_no_overwritten_files(root, fork_point, commit)
    return plan


def _require_no_rewind(plan: SyncPlan) -> None:
    """Raise ForgeError if `plan` moves the branch backwards, other than from today's main to today's nightly."""
    root = plan.root
    fork_point = git_upstream.resolve_main_commit(root, plan.fork_point)
    if not git_upstream.is_ancestor(root, plan.commit, fork_point):
        return
    newest_day, newest_commit = max(get_main_commits_by_day(root, plan.remote).items())
    is_current = newest_day - plan.nightly.day < _MAX_NIGHTLY_LAG and fork_point != newest_commit
    if is_current and _get_commit_time(root, fork_point) - _get_commit_time(root, plan.commit) <= _MAX_NIGHTLY_LAG:
        return
    distance = format_count(git_upstream.count_commits_between(root, plan.commit, fork_point), "upstream commit")
    raise ForgeError(
        "nightly-too-old",
        f"The newest matching nightly in {plan.index} is torch {plan.nightly.version}, "
        f"which is {distance} before where your branch starts.",
        fix=f"Select another --variant or --index. To move the branch backwards, pass `--to {plan.nightly.day}`.",
    )


def _get_commit_time(root: Path, commit: str) -> datetime:
    return datetime.fromisoformat(git.check_output(root, "log", "-1", "--no-show-signature", "--format=%cI", commit))


def describe_plan(plan: SyncPlan) -> CommandOutput:
    root = plan.root
    main_fork_point = git_upstream.resolve_main_commit(root, plan.fork_point)
    user_commit_count = branch.count_commits_after(root, plan.fork_point)
    upstream_commit_count = git_upstream.count_commits_between(root, main_fork_point, plan.commit)
    branch_name = plan.branch
    file_counts = {}
    if not plan.needs_rebase:
        file_counts = _count_changed_files(root, plan.commit, main_fork_point)
    document = {
        "version": plan.nightly.version,
        "variant": plan.nightly.variant,
        "index": plan.index.url or None,
        "commit": plan.commit,
        "fork_point": main_fork_point,
        "branch": branch_name or None,
        "replaces": plan.installed_version or None,
        "installs": plan.needs_install,
        "rebases": plan.needs_rebase,
        "own_commits": user_commit_count,
        "upstream_commits": upstream_commit_count,
        "upstream_cost": file_counts,
    }
    rows = [
        ("Wheel", f"torch {plan.nightly.version}, from {plan.index}"),
        ("", _describe_install(plan)),
        ("Its commit", _describe_commit(plan, main_fork_point, upstream_commit_count)),
        ("Branch", f"{branch_name or 'HEAD'} {_describe_rebase(plan, user_commit_count)}"),
    ]
    output = CommandOutput(document, [rows])
    merges = list_modifying_merges(root, plan.fork_point, plan.head) if plan.needs_rebase else []
    if merges:
        output.text.append(
            f"The changes made in {format_count(len(merges), 'merge commit')} are kept in regular commits."
        )
    if file_counts:
        output.text.append("The upstream changes in between become part of the overlay, like your own edits:")
        output.text.append([(str(count), _FILE_CATEGORIES[name].description) for name, count in file_counts.items()])
    return output


def _describe_install(plan: SyncPlan) -> str:
    python = plan.index.python.executable
    if not plan.needs_install:
        return f"is in {python} already"
    if plan.installed_version:
        return f"replaces {plan.installed_version} in {python}"
    return f"goes into {python}"


def _describe_commit(plan: SyncPlan, main_fork_point: str, distance: int) -> str:
    position = "which is"
    if distance:
        direction = "before" if git_upstream.is_ancestor(plan.root, plan.commit, main_fork_point) else "after"
        position = f"{format_count(distance, 'upstream commit')} {direction}"
    return f"{plan.commit[:10]} of {plan.remote}/main, {position} where your branch starts"


def _describe_rebase(plan: SyncPlan, user_commit_count: int) -> str:
    if not plan.needs_rebase:
        return "stays where it is"
    description = f"is rebased onto it, with {format_count(user_commit_count, 'commit')} of yours"
    if branch.has_uncommitted_changes(plan.root):
        description += " and your uncommitted edits"
    return description


def _count_changed_files(root: Path, first_commit: str, second_commit: str) -> dict[str, int]:
    """Return, for each file category that has any, the number of files that differ between the two commits."""
    changed_paths = git_upstream.list_changed_paths(root, first_commit, second_commit)
    built_paths = [path for path in changed_paths if not path.startswith(_UNBUILT_PATH_PREFIXES)]
    file_counts = {}
    for name, category in _FILE_CATEGORIES.items():
        file_count = sum(path.endswith(category.suffixes) for path in built_paths)
        if file_count:
            file_counts[name] = file_count
    return file_counts
