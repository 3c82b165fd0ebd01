"""Build the baseline commit and the working tree with the same compiler, flags and set of optimized sources."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from torchforge.backends.cmake_backend import CMakeBackend
from torchforge.common.errors import Finding, ForgeError
from torchforge.presets.tuning import DEBUG_INFO_VARIABLE, DEVICE_DEBUG_VARIABLE, OPTIMIZE_VARIABLE, get_list_variable
from torchforge.runtime.disk_cache import load_entry, save_entry
from torchforge.workflows.worktrees.revisions import list_changed_paths
from torchforge.workflows.worktrees.secondary_checkout import SecondaryCheckout, create_matching_request

_MAX_OPTIMIZED_SOURCES = 200


class BenchmarkBuild(NamedTuple):
    name: str
    """`before` for the baseline commit, or `after` for the working tree."""
    root: Path
    environment: dict[str, str]
    """The environment in which Python imports this build."""


class BuildPair(NamedTuple):
    before: BenchmarkBuild
    after: BenchmarkBuild
    changed_paths: list[str]
    optimized_sources: list[str]
    """The sources that both builds compiled with optimization, even under a -dev or -debug preset."""


def build_pair(primary_backend: CMakeBackend, work_directory: Path, commit: str) -> BuildPair:
    """Build `commit` and the working tree under `work_directory`, with the settings of `primary_backend`."""
    # Paths of equal length give both builds the same stack and string layout, which can affect a timing.
    baseline_checkout = SecondaryCheckout(primary_backend, work_directory / "old")
    candidate_checkout = SecondaryCheckout(primary_backend, work_directory / "new")
    snapshot_tree = candidate_checkout.copy_working_tree()
    baseline_checkout.check_out_commit(commit)
    changed_paths = list_changed_paths(candidate_checkout.root, commit, snapshot_tree)

    # Starting from the previous run's set of optimized sources saves a second configure.
    configuration = primary_backend.configuration
    cache_path = work_directory / "optimized"
    cache_key = json.dumps([commit, changed_paths, configuration.preset])
    optimized_sources = set(get_list_variable(configuration.variables, OPTIMIZE_VARIABLE))
    optimized_sources.update(load_entry(cache_path, cache_key) or ())

    # Configure and build until the set includes every source that the change affects.
    while True:
        defines = {
            OPTIMIZE_VARIABLE: ";".join(sorted(optimized_sources)),
            DEBUG_INFO_VARIABLE: "",
            DEVICE_DEBUG_VARIABLE: "",
        }
        request = create_matching_request(primary_backend, defines)
        baseline = baseline_checkout.configure_build(request)
        candidate = candidate_checkout.configure_build(request)
        baseline.refresh_build_graph()
        candidate.refresh_build_graph()
        affected_sources = _find_affected_sources([baseline, candidate], changed_paths, configuration.preset)
        if affected_sources <= optimized_sources:
            before = _build_checkout("before", baseline, f"Commit {commit[:10]}", "Pass another commit to --against.")
            after = _build_checkout("after", candidate, "The working tree", "Run `forge build` to see the same error.")
            # Only a finished build records all the sources that include a changed header.
            affected_sources = _find_affected_sources([baseline, candidate], changed_paths, configuration.preset)
            if affected_sources <= optimized_sources:
                save_entry(cache_path, cache_key, sorted(optimized_sources))
                return BuildPair(before, after, changed_paths, sorted(optimized_sources))
        optimized_sources |= affected_sources


def _find_affected_sources(backends: Iterable[CMakeBackend], changed_paths: list[str], preset: str) -> set[str]:
    """Return the sources that must be optimized to time `changed_paths`. Raise ForgeError if there are too many."""
    sources: set[str] = set()
    for backend in backends:
        sources.update(backend.get_sources_to_optimize(changed_paths))
    if len(sources) > _MAX_OPTIMIZED_SOURCES:
        raise ForgeError(
            "too-much-to-optimize",
            f"The change affects {len(sources)} sources, which preset {preset} would have to recompile with "
            f"optimization in both builds. The limit is {_MAX_OPTIMIZED_SOURCES}.",
            fix="Pass a more recent commit to --against, or configure a source preset without -dev or -debug.",
        )
    return sources


def _build_checkout(name: str, backend: CMakeBackend, description: str, fix: str) -> BenchmarkBuild:
    """Build `backend`. On failure, add a finding with `description` and `fix` to the build's findings."""
    try:
        return BenchmarkBuild(name, backend.root, backend.build_without_installing())
    except ForgeError as error:
        cause = f"{description} cannot be built, so there is nothing to compare."
        finding = Finding("side-not-built", "error", cause, fix=fix)
        raise ForgeError.from_findings([*error.findings, finding], log=error.log) from error
