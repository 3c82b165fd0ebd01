import math

from hypothesis import given
from hypothesis import strategies as st

from torchforge.workflows.bisect.search import BisectSearch, Verdict


def complete_search(last_commit, first_bad_commit, unbuildable_commits):
    """Bisect the commits numbered 0 to `last_commit`, and return the final state."""
    search = BisectSearch(range(last_commit + 1), {})
    while (commit := search.select_next_commit()) is not None:
        if commit in unbuildable_commits:
            search.verdicts[commit] = Verdict.SKIP
        elif commit >= first_bad_commit:
            search.verdicts[commit] = Verdict.BAD
        else:
            search.verdicts[commit] = Verdict.GOOD
    return search


@given(st.data(), st.integers(1, 70))
def test_search_ends_with_only_indistinguishable_commits(data, last_commit):
    first_bad_commit = data.draw(st.integers(1, last_commit))
    unbuildable_commits = data.draw(st.sets(st.integers(1, last_commit), max_size=8)) - {last_commit}
    search = complete_search(last_commit, first_bad_commit, unbuildable_commits)
    last_known_good = max(set(range(first_bad_commit)) - unbuildable_commits)
    first_known_bad = min(set(range(first_bad_commit, last_commit + 1)) - unbuildable_commits)
    assert list(search.suspects) == list(range(last_known_good + 1, first_known_bad + 1))


@given(st.data(), st.integers(1, 70))
def test_search_without_skips_takes_logarithmic_steps(data, last_commit):
    search = complete_search(last_commit, data.draw(st.integers(1, last_commit)), set())
    assert len(search.verdicts) <= math.ceil(math.log2(last_commit))
