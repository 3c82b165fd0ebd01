"""List the commits that a rebase replays.

`git rebase` omits merge commits, and with them conflict resolutions and any other change that only a merge contains.
Such a history is first rewritten as a linear one with the same final tree.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from torchforge.tools import git
from torchforge.workflows.sync import trees

_COPIED_HEADERS = ("author ", "committer ", "encoding ")


class ReplayPlan(NamedTuple):
    commits: Sequence[str]
    """Oldest first."""
    is_linearized: bool = False
    """Whether `commits` are rewritten copies, which git would not select by itself."""


def list_modifying_merges(root: Path, start: str, head: str) -> list[str]:
    """Return the merge commits in `start..head` that differ from git's automatic merge, newest first."""
    modifying_merges = []
    for merge in git.check_output(root, "rev-list", "--merges", "--topo-order", f"{start}..{head}", "--").split():
        options = ("--remerge-diff", "--format=", "--no-show-signature", "--no-ext-diff", "--ignore-submodules=none")
        result = git.run_command(root, "show", *options, merge, "--")
        # git before 2.36 lacks --remerge-diff. Linearizing is correct for any merge.
        if not result.ok or result.output:
            modifying_merges.append(merge)
    return modifying_merges


@cache
def plan_replay(root: Path, start: str, head: str) -> ReplayPlan:
    """Return non-merge commits that together contain all changes between the commit IDs `start` and `head`."""
    options = ("--reverse", "--topo-order", "--no-merges")
    commits = git.check_output(root, "rev-list", *options, f"{start}..{head}", "--").split()
    merges = list_modifying_merges(root, start, head)
    if not merges:
        return ReplayPlan(commits)
    final_entries = trees.read_tree(root, head)
    copies = [start]
    for commit in commits:
        tree = _apply_commit(root, commit, copies[-1], final_entries)
        copies.append(_copy_commit(root, commit, tree, copies[-1]))
    if trees.read_changes(root, copies[-1], head):
        tree = git.check_output(root, "rev-parse", f"{head}^{{tree}}")
        subjects = git.check_output(root, "log", "--no-walk", "--no-show-signature", "--format=%H %s", *merges, "--")
        message = f"Keep the changes made in merge commits\n\n{subjects}"
        copies.append(_copy_commit(root, merges[0], tree, copies[-1], message))
    return ReplayPlan(copies[1:], is_linearized=True)


def _apply_commit(root: Path, commit: str, parent: str, final_entries: Mapping[str, trees.Entry]) -> str:
    """Return the tree of `parent` with the changes of `commit`.

    A file that conflicts gets its version in `final_entries`, in which the user has already resolved the conflict.
    """
    parent_entries = trees.read_tree(root, parent)
    entries = {}
    for path, change in trees.read_changes(root, commit).items():
        result = trees.merge_entries(root, change.old, parent_entries.get(path), change.new)
        entries[path] = result.entry if result.is_clean else final_entries.get(path)
    return trees.create_tree(root, parent, entries)


def _copy_commit(root: Path, commit: str, tree: str, parent: str, message: str = "") -> str:
    """Return a commit of `tree` with the author and dates of `commit`, and by default its message."""
    header, _, original_message = git.check_output(root, "cat-file", "commit", commit).partition("\n\n")
    copied_lines = [line for line in header.split("\n") if line.startswith(_COPIED_HEADERS)]
    lines = [f"tree {tree}", f"parent {parent}", *copied_lines, "", message or original_message, ""]
    with trees.open_input_file("\n".join(lines)) as file:
        return git.check_output(root, "hash-object", "-t", "commit", "-w", file)
