"""Binary search over a linear history that starts with a good commit and ends with a bad one."""

import math
from collections.abc import Mapping, Sequence
from enum import StrEnum
from itertools import groupby
from typing import NamedTuple

# If almost no commit builds, testing all of them would take hours without narrowing the range.
MAX_CONSECUTIVE_SKIPS = 16


class Verdict(StrEnum):
    GOOD = "good"
    BAD = "bad"
    SKIP = "skip"


class BisectSearch(NamedTuple):
    commits: Sequence[str]
    """Oldest first. The first is assumed to be good and the last to be bad."""
    verdicts: Mapping[str, Verdict]
    """The verdict of each commit that has been tested."""

    @property
    def bad_index(self) -> int:
        """The index of the earliest commit that is known to be bad."""
        for index, commit in enumerate(self.commits):
            if self.verdicts.get(commit) == Verdict.BAD:
                return index
        return len(self.commits) - 1

    @property
    def good_index(self) -> int:
        """The index of the last good commit before `bad_index`."""
        for index in reversed(range(self.bad_index)):
            if self.verdicts.get(self.commits[index]) == Verdict.GOOD:
                return index
        return 0

    @property
    def suspects(self) -> Sequence[str]:
        """The commits that could be the first bad one. The last of them is known to be bad."""
        return self.commits[self.good_index + 1 : self.bad_index + 1]

    @property
    def remaining_step_count(self) -> int:
        """The number of steps that remain if no further commit is skipped."""
        untested_count = sum(commit not in self.verdicts for commit in self.suspects[:-1])
        return math.ceil(math.log2(1 + untested_count))

    def select_next_commit(self) -> str | None:
        """Return the middle of the longest range of untested suspects, or None if none is untested.

        This avoids the neighbors of a skipped commit, which are likely to fail to build too.
        """
        groups = groupby(self.suspects[:-1], key=lambda commit: commit in self.verdicts)
        untested_ranges = [list(commits) for is_tested, commits in groups if not is_tested]
        if not untested_ranges:
            return None
        longest_range = max(untested_ranges, key=len)
        return longest_range[len(longest_range) // 2]
