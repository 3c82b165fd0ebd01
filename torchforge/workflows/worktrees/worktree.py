"""Check out a commit, or a snapshot of the working tree, into another directory.

`source` is always the top level of the user's repository. `destination` becomes a separate repository that uses the
objects of `source` as alternates. A worktree from `git worktree add` would share the user's `info/exclude`, run their
hooks, stay in their list of worktrees, and have no submodules.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import batched
from pathlib import Path

from torchforge.common.errors import ForgeError
from torchforge.runtime.files import read_bytes_or_empty, remove_files, write_if_changed
from torchforge.tools import git
from torchforge.workflows.worktrees.revisions import run_isolated_git

# A larger untracked file is probably a data set or a checkpoint, and git would keep a copy of it.
_MAX_UNTRACKED_FILE_BYTES = 2**20
_GITLINK_MODE = "160000"
_OBJECT_STORE_VARIABLE = "GIT_OBJECT_DIRECTORY"
_PATHS_PER_COMMAND = 1000


def check_out_commit(source: Path, destination: Path, commit: str, *, with_submodules: bool = True) -> None:
    """Check out `commit` into `destination`. Only files that differ are written, so builds stay incremental."""
    _initialize_repository(source, destination)
    _check_out_tree(source, destination, head_commit=commit, tree=commit)
    if with_submodules:
        _check_out_submodules(source, destination, commit)


def check_out_with_files(source: Path, destination: Path, commit: str, paths: Iterable[str]) -> None:
    """Check out `commit` into `destination`, but with `paths` as they are in the working tree, or absent."""
    _initialize_repository(source, destination)
    index = destination / ".git/snapshot"
    with _use_object_store(destination):
        run_isolated_git(source, "read-tree", "--reset", commit, index=index)
        for batch in batched(paths, _PATHS_PER_COMMAND, strict=False):
            run_isolated_git(source, "update-index", "--add", "--remove", "--replace", "--", *batch, index=index)
        tree = run_isolated_git(source, "write-tree", index=index)
        _check_out_tree(source, destination, head_commit=commit, tree=tree)
    _check_out_submodules(source, destination, commit)


def _check_out_submodules(source: Path, destination: Path, commit: str) -> None:
    """Check out the submodules that `commit`, which is checked out in `destination`, pins."""
    for path, pinned_commit in _get_initialized_submodules(source, destination).items():
        submodule = source / path
        if not git.resolve_commit(submodule, pinned_commit) and not _fetch_into_shallow_clone(submodule, pinned_commit):
            raise ForgeError(
                "submodule-commit-missing",
                f"Commit {commit[:10]} needs {path} at {pinned_commit[:10]}, which your clone of that submodule lacks.",
                fix=f"Run `git fetch origin {pinned_commit}` in {submodule}.",
            )
        check_out_commit(submodule, destination / path, pinned_commit)


def copy_working_tree(source: Path, destination: Path) -> str:
    """Copy the working tree into `destination` and return the hash of its git tree.

    The copy includes uncommitted changes and the untracked files that git does not ignore, in submodules too. They
    may be private, so only the owner can enter `destination`, and only its object store has the tree and their content.
    """
    _initialize_repository(source, destination)
    head_commit = run_isolated_git(source, "rev-parse", "HEAD")
    with _use_object_store(destination):
        tree = _write_snapshot_tree(source, destination / ".git/snapshot")
        _check_out_tree(source, destination, head_commit=head_commit, tree=tree)
    for path, pinned_commit in _get_initialized_submodules(source, destination).items():
        has_changes = bool(run_isolated_git(source / path, "--no-optional-locks", "status", "--porcelain"))
        if has_changes:
            copy_working_tree(source / path, destination / path)
        else:
            check_out_commit(source / path, destination / path, pinned_commit)
    return tree


@contextmanager
def _use_object_store(repository: Path) -> Iterator[None]:
    """Make every git command read and write the objects of `repository`, which include those of its alternate."""
    previous_value = os.environ.get(_OBJECT_STORE_VARIABLE)
    os.environ[_OBJECT_STORE_VARIABLE] = str(repository.absolute() / ".git/objects")
    try:
        yield
    finally:
        if previous_value is None:
            del os.environ[_OBJECT_STORE_VARIABLE]
        else:
            os.environ[_OBJECT_STORE_VARIABLE] = previous_value


def _fetch_into_shallow_clone(submodule: Path, commit: str) -> bool:
    """Fetch `commit` if `submodule` is a shallow clone, as `forge setup` creates. Return whether it was fetched."""
    is_shallow = git.check_output(submodule, "rev-parse", "--is-shallow-repository") == "true"
    return is_shallow and git.run_command(submodule, "fetch", "--quiet", "--depth=1", "origin", commit).ok


def _initialize_repository(source: Path, destination: Path) -> None:
    """Make `destination` a repository that can read the objects of `source`."""
    queries = ("--show-object-format", "--git-path", "objects", "--git-path", "shallow")
    object_format, objects_path, shallow_path = run_isolated_git(source, "rev-parse", *queries).split("\n")
    destination.mkdir(parents=True, exist_ok=True)
    # git does not preserve a file's read permissions.
    destination.chmod(0o700)
    run_isolated_git(destination, "init", "--quiet", "--template=", f"--object-format={object_format}", ".")
    git_directory = destination / ".git"
    write_if_changed(git_directory / "objects/info/alternates", f"{(source / objects_path).resolve()}\n")
    shallow_commits = read_bytes_or_empty(source / shallow_path)
    if shallow_commits:
        write_if_changed(git_directory / "shallow", shallow_commits)
    # The caller holds the lock of the work directory, so any lock file of git is left over from an interrupted run.
    remove_files(*git_directory.glob("*.lock"))


def _write_snapshot_tree(source: Path, index: Path) -> str:
    """Store the working tree as a git tree, using the scratch index file `index`, and return the tree's hash."""
    run_isolated_git(source, "read-tree", "--reset", "HEAD", index=index)
    run_isolated_git(source, "add", "--update", index=index)
    untracked_paths = run_isolated_git(source, "ls-files", "--others", "--exclude-standard", "-z", index=index)
    paths_to_add = [path for path in untracked_paths.split("\0") if _is_small_file(source / path)]
    for paths in batched(paths_to_add, _PATHS_PER_COMMAND, strict=False):
        run_isolated_git(source, "update-index", "--add", "--", *paths, index=index)
    return run_isolated_git(source, "write-tree", index=index)


def _is_small_file(path: Path) -> bool:
    return path.is_file() and path.stat().st_size <= _MAX_UNTRACKED_FILE_BYTES


def _check_out_tree(source: Path, destination: Path, *, head_commit: str, tree: str) -> None:
    """Make the files of `destination` match `tree`, and detach its HEAD at `head_commit`."""
    previous_submodules = _read_gitlinks(destination)
    # The files are written through the source repository, because only it can fetch the blobs of a partial clone.
    source_git_directory = run_isolated_git(source, "rev-parse", "--absolute-git-dir")
    location = (f"--git-dir={source_git_directory}", f"--work-tree={destination}")
    run_isolated_git(destination, *location, "read-tree", "--reset", "-u", tree, index=destination / ".git/index")
    run_isolated_git(destination, "update-ref", "--no-deref", "HEAD", head_commit)
    for removed_submodule in previous_submodules.keys() - _read_gitlinks(destination).keys():
        if (destination / removed_submodule / ".git").is_dir():
            shutil.rmtree(destination / removed_submodule)
            # The tree may have regular files where the submodule was.
            run_isolated_git(destination, "checkout-index", "--all", "--force", "--index")


def _get_initialized_submodules(source: Path, destination: Path) -> dict[str, str]:
    """Return the commit that `destination` pins for each submodule that is checked out in `source`."""
    gitlinks = _read_gitlinks(destination)
    return {path: commit for path, commit in gitlinks.items() if (source / path / ".git").exists()}


def _read_gitlinks(repository: Path) -> dict[str, str]:
    """Return the pinned commit of each submodule in the index of `repository`, by path."""
    gitlinks = {}
    for entry in run_isolated_git(repository, "ls-files", "--stage", "-z").split("\0"):
        if entry.startswith(_GITLINK_MODE):
            metadata, _, path = entry.partition("\t")
            _mode, commit, _stage = metadata.split()
            gitlinks[path] = commit
    return gitlinks
