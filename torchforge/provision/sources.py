"""Fetches the third-party sources that a build needs. Only the pinned commits are downloaded, without history."""

import shutil
from pathlib import Path

from torchforge.checkout.nccl_ep import NcclEpSource
from torchforge.diagnose.checks import nccl_ep
from torchforge.diagnose.checks.submodules import classify_submodules
from torchforge.provision.steps import run_setup_step
from torchforge.reporter import Reporter
from torchforge.resolve.plan import Plan
from torchforge.runtime.workspace import get_forge_directory
from torchforge.tools.git_submodules import (
    find_superproject,
    is_empty_checkout,
    is_repository,
    iter_declared_submodules,
)

_PARALLEL_DOWNLOADS = 8


def find_missing_submodules(plan: Plan) -> list[str]:
    """Return the empty submodules that `plan` needs. A nested one appears only after its parent has been fetched."""
    root = plan.checkout.root
    if not is_repository(root):
        return []
    empty_paths = [path for path in iter_declared_submodules(root) if is_empty_checkout(root / path)]
    if plan.submodules_override is not None:
        # These are top-level submodules. Their nested ones are needed only if a header is missing without them.
        return [
            path
            for path in empty_paths
            if any(Path(path).is_relative_to(parent) for parent in plan.submodules_override)
        ]
    to_fetch = classify_submodules(plan).to_fetch
    return [path for path in empty_paths if path in to_fetch]


def fetch_submodules(plan: Plan, reporter: Reporter) -> None:
    """Fetch the missing submodules of `plan`, one level of nesting at a time. An override gets only one level."""
    root = plan.checkout.root
    fetched_paths: set[str] = set()
    while True:
        missing_paths = [path for path in find_missing_submodules(plan) if path not in fetched_paths]
        if not missing_paths:
            break
        paths_by_superproject: dict[Path, list[str]] = {}
        for path in missing_paths:
            superproject = find_superproject(root, path) or root
            paths_by_superproject.setdefault(superproject, []).append(str((root / path).relative_to(superproject)))
        for superproject, paths in paths_by_superproject.items():
            command = ["git", "--literal-pathspecs", "submodule", "update", "--init", "--depth=1"]
            # An interrupted clone has the right HEAD and no files. The directories are empty, so nothing is lost.
            command += ["--force", f"--jobs={_PARALLEL_DOWNLOADS}", "--", *paths]
            run_setup_step("Fetching submodules", command, superproject, reporter)
        fetched_paths.update(missing_paths)
        if plan.submodules_override is not None:
            break


def find_missing_clone(plan: Plan) -> NcclEpSource | None:
    """Return the source that CMake would clone, or whose clone is not at the pinned revision."""
    if plan.submodules_override is not None:
        return None
    source = nccl_ep.get_required_source(plan)
    if source and (is_empty_checkout(plan.checkout.root / source.path) or nccl_ep.is_outdated(plan, source)):
        return source
    return None


def fetch_clone(root: Path, source: NcclEpSource, reporter: Reporter) -> None:
    """Clone `source` into the checkout `root`, or update an existing clone to the pinned revision.

    A new clone is created in a temporary directory and renamed, since CMake treats any existing directory as complete.
    """
    destination = root / source.path
    title = f"Fetching {source.path}"
    clone = destination
    if not is_repository(destination):
        clone = get_forge_directory(root) / "partial-clone"
        shutil.rmtree(clone, ignore_errors=True)
        clone.mkdir(parents=True)
        run_setup_step(title, ["git", "init", "--quiet"], clone, reporter)
    run_setup_step(title, ["git", "fetch", "--depth=1", "--", source.url, source.revision], clone, reporter)
    run_setup_step(title, ["git", "checkout", "--quiet", "--detach", "FETCH_HEAD"], clone, reporter)
    if clone != destination:
        destination.parent.mkdir(parents=True, exist_ok=True)
        clone.rename(destination)
