"""Read from the git history which test files were changed together with which other files."""

import os
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache, partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple
lazy from concurrent.futures import ThreadPoolExecutor

from torchforge.runtime.files import get_file_signature
from torchforge.tools import git
from torchforge.workflows.testing.index_cache import load_index, save_index
from torchforge.workflows.testing.suite import is_test_file

# About a year and a half of PyTorch's main. Older commits mostly refer to files that have moved since.
MAX_COMMITS = 20_000
_MAX_CACHED_COMMITS = 2 * MAX_COMMITS
# A larger commit is a bulk edit, such as a change of formatter.
_MAX_FILES_PER_COMMIT = 60
_HALF_LIFE_COMMITS = 5000
_COMMITS_PER_COMMAND = 2000
_MAX_CONCURRENT_COMMANDS = 4
# Added to the total weight of the commits, because a single commit that changed two files is weak evidence.
_SMOOTHING_WEIGHT = 1.0
_SOURCE_COUNT_EXPONENT = -0.3
_TEST_COUNT_EXPONENT = -0.5

type WeightedCommit = tuple[tuple[str, ...], float]
"""The test files that a commit changed, and a weight that decreases with its age and with its number of other files."""


class CommitHistory(NamedTuple):
    """The commits that changed a test file, indexed by the other files that they changed."""

    commit_count: int
    test_frequencies: dict[str, float]
    """The result of `compute_change_frequencies` for all commits."""
    commits_by_file: dict[str, list[WeightedCommit]]
    commits_by_directory: dict[str, list[WeightedCommit]]

    @classmethod
    def from_commits(cls, changed_paths_by_commit: Iterable[Sequence[str]]) -> CommitHistory:
        """Index `changed_paths_by_commit`, which has the changed paths of each commit, newest first."""
        commits = []
        commits_by_file = defaultdict(list)
        commits_by_directory = defaultdict(list)
        get_directory = cache(os.path.dirname)
        for age, paths in enumerate(changed_paths_by_commit):
            # An interned string is stored once in the cache.
            tests = tuple(map(sys.intern, _select_test_files(paths)))
            if not tests:
                continue
            sources = [path for path in paths if path not in tests]
            commit = (tests, 0.5 ** (age / _HALF_LIFE_COMMITS) * (1 + len(sources)) ** _SOURCE_COUNT_EXPONENT)
            commits.append(commit)
            for path in sources:
                commits_by_file[path].append(commit)
            for directory in set(map(get_directory, sources)):
                commits_by_directory[directory].append(commit)
        return cls(len(commits), compute_change_frequencies(commits), dict(commits_by_file), dict(commits_by_directory))


def compute_change_frequencies(commits: Iterable[WeightedCommit]) -> dict[str, float]:
    """Return the weighted fraction of `commits` that changed each test file."""
    test_weights: dict[str, float] = defaultdict(float)
    total_weight = _SMOOTHING_WEIGHT
    for tests, weight in commits:
        total_weight += weight
        for test in tests:
            test_weights[test] += weight * len(tests) ** _TEST_COUNT_EXPONENT
    return {test: weight / total_weight for test, weight in test_weights.items()}


def read_history(root: Path) -> CommitHistory:
    """Read the history of HEAD. Commits are cached by hash, so after a rebase only the new ones are read."""
    # Deepening a shallow clone changes the history of the same HEAD.
    head = git.run_command(root, "rev-parse", "HEAD", "--git-path", "shallow")
    if not head.ok:
        # `root` is not a git checkout, or it has no commits.
        return CommitHistory.from_commits([])
    head_commit, shallow_path = head.stdout.splitlines()
    cache_key = f"{head_commit} {get_file_signature(root / shallow_path)}"
    index = load_index(root, "history", cache_key)
    if index is not None:
        return CommitHistory(**index)
    commits = git.run_command(
        root, "rev-list", "--no-merges", f"--max-count={MAX_COMMITS}", "HEAD", "--"
    ).stdout.split()
    paths_by_commit = load_index(root, "commits") or {}
    uncached_commits = [commit for commit in commits if commit not in paths_by_commit]
    if uncached_commits:
        batches = batched(uncached_commits, _COMMITS_PER_COMMAND, strict=False)
        with ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MAX_CONCURRENT_COMMANDS)) as executor:
            for batch_paths in executor.map(partial(_read_changed_paths, root), batches):
                paths_by_commit |= batch_paths
        save_index(root, "commits", dict(list(paths_by_commit.items())[-_MAX_CACHED_COMMITS:]))
    history = CommitHistory.from_commits(paths_by_commit.get(commit, ()) for commit in commits)
    if paths_by_commit.keys() >= set(commits):
        save_index(root, "history", history._asdict(), cache_key)
    return history


def _select_test_files(changed_paths: Sequence[str]) -> list[str]:
    """Return the test files among the `changed_paths` of one commit, or none if the commit is a bulk edit."""
    if len(changed_paths) > _MAX_FILES_PER_COMMIT:
        return []
    return list(filter(is_test_file, changed_paths))


def _read_changed_paths(root: Path, commits: Collection[str]) -> dict[str, list[str]]:
    """Return the paths that each of `commits` changed. The list is empty for a commit that the history ignores."""
    # Detecting renames would read file contents, which a partial clone would have to fetch.
    options = ("--no-walk=unsorted", "--name-only", "--no-renames", "--relative", "--no-show-signature", "-z")
    # No path starts with a slash, so a slash after a NUL starts the next commit.
    result = git.run_command(root, "log", *options, "--format=/%H", *commits, "--")
    if not result.ok:
        # A treeless clone cannot list paths while it is offline. The other signals still rank the tests.
        return {}
    paths_by_commit = {}
    for entry in ("\0" + result.stdout).split("\0/")[1:]:
        commit, *paths = [field.strip("\n") for field in entry.split("\0") if field]
        paths_by_commit[commit] = list(map(sys.intern, paths)) if _select_test_files(paths) else []
    return paths_by_commit
