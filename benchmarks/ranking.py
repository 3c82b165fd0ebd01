"""How often `forge test --for` has a test that the author edited among its first five, and how long it takes.

    python benchmarks/ranking.py CHECKOUT PULL_REQUESTS [--commits 100000]

In a scratch clone, one part of the pull requests becomes git history, and the held-out part is asked about. Exits 1
below 70% with history or 45% without, or above 2 s of CPU time in a clone of that many commits.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import FORGE, run_timed
from pull_requests import iter_queries, read_splits

from torchforge.workflows.testing.history import MAX_COMMITS, read_history
from torchforge.workflows.testing.operators import OperatorTests
from torchforge.workflows.testing.ranking import FileRanker
from torchforge.workflows.testing.suite import SuiteIndex

TIMED_QUERY_COUNT = 9


def add_commits(root, commits):
    """Each is a list of paths. Only their names matter, so the working tree stays as it is."""
    lines = []
    for number, paths in enumerate(commits):
        lines += ["commit refs/heads/learned", f"committer a <a@example.invalid> {2 * 10**9 + number} +0000", "data 0"]
        lines += ["from HEAD^0"] if number == 0 else []
        mark = os.urandom(4).hex()
        lines += [f"M 100644 inline {json.dumps(path)}\ndata {len(mark)}\n{mark}" for path in paths]
    subprocess.run(
        ["git", "fast-import", "--quiet", "--force"], cwd=root, input="\n".join(lines) + "\n", text=True, check=True
    )
    subprocess.run(["git", "update-ref", "HEAD", "learned"], cwd=root, check=True)


def measure_hit_rate(label, root, suite, operators, queries):
    ranker = FileRanker(suite, read_history(root), operators)
    firsts = [[candidate.path for candidate in ranker.rank_tests(question.changes, 5)] for question in queries]
    rates = [
        statistics.mean(bool(q.edited_tests & set(first[:n])) for q, first in zip(queries, firsts, strict=True))
        for n in (1, 5)
    ]
    print(f"{label}: {rates[1]:.1%} of {len(queries)} among the first five, {rates[0]:.1%} first", flush=True)
    return rates[1]


def measure_selection_seconds(root, queries):
    def choose(question):
        return run_timed(
            [*FORGE, "test", "--dry-run", "--json", "--for", *(c.path for c in question.changes)], root
        ).cpu

    by_size = sorted((question for question in queries if question.changes), key=lambda question: len(question.changes))
    print(f"indexing the history: {choose(by_size[0]):.1f} s", flush=True)
    costs = [choose(by_size[(len(by_size) - 1) * step // (TIMED_QUERY_COUNT - 1)]) for step in range(TIMED_QUERY_COUNT)]
    largest, median = len(by_size[-1].changes), statistics.median(costs)
    print(f"choosing, for 1 to {largest} files: median {median:.2f} s, most {max(costs):.2f} s")
    return max(costs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("pull_requests", type=Path)
    parser.add_argument("--commits", type=int, default=100_000, help="0 leaves the timing out")
    arguments = parser.parse_args()
    learned, held_out = read_splits(arguments.pull_requests)
    with tempfile.TemporaryDirectory(prefix="forge-ranking-") as scratch:
        os.environ["XDG_CACHE_HOME"], root = f"{scratch}/cache", Path(scratch).resolve() / "pytorch"
        subprocess.run(["git", "clone", "--quiet", "--shared", arguments.checkout, root], check=True)
        operators = OperatorTests(suite := SuiteIndex(root))
        queries = list(iter_queries(held_out, suite, operators))
        is_met = measure_hit_rate("without history", root, suite, operators, queries) >= 0.45
        add_commits(root, [learned[number] for number in sorted(learned)])
        is_met &= measure_hit_rate(f"with {len(learned)} commits", root, suite, operators, queries) >= 0.70
        if arguments.commits:
            # forge reads only the newest commits, so the older ones can be empty.
            newest = list(itertools.islice(itertools.cycle(learned.values()), min(MAX_COMMITS, arguments.commits)))
            add_commits(root, [[]] * (arguments.commits - len(newest)) + newest)
            is_met &= measure_selection_seconds(root, queries) < 2
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
