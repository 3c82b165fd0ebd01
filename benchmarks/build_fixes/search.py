"""Measure the search for upstream fixes: `python benchmarks/build_fixes/search.py CLONE [--split held-out]`.

CLONE needs the commits of main, and no working tree. README.md describes the measurements.
"""

import argparse
import random
import re
import resource
from collections import Counter
from pathlib import Path

from recreate import read_commits
from sample import LAST_COMMIT

from torchforge.diagnose.explain import diagnose_text
from torchforge.diagnose.investigation import history
from torchforge.diagnose.investigation.error_profile import create_error_profile
from torchforge.diagnose.investigation.fix_ranking import ProbableFix, rank_fixes, select_build_fixes
from torchforge.tools import git

LOG_DIRECTORY = Path(__file__).with_name("logs")
# The first commit of main in 2025. Every sampled fix is later.
HISTORY_START = ("rev-list", "-1", "--first-parent", "--before=2025-01-01T00:00:00Z", LAST_COMMIT)
SOURCE_PATTERN = re.compile(r"(?:aten/src|c10|torch/csrc)/.*\.(?:cpp|cu|cuh|h|hpp)")
CALL_PATTERN = re.compile(r"^\s+[^/*#\"]*?\b([A-Za-z_]\w{5,})\(")
ERROR_TEMPLATES = (
    "'{name}' was not declared in this scope",
    "no matching function for call to '{name}'",
    "expected ';' before '}}' token",
)


def get_cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


class FixSearch:
    """Reads main's messages once, and searches the commits after any base."""

    def __init__(self, clone: Path) -> None:
        self.clone = clone
        self.commits = history.read_later_commits(clone, git.check_output(clone, *HISTORY_START), LAST_COMMIT)
        self.index_by_hash = {commit.hash: index for index, commit in enumerate(self.commits)}
        self.build_fixes = select_build_fixes(self.commits)

    def search_log(self, log: str, base: str, *, hidden_body_hash: str = "") -> list[ProbableFix]:
        """Return the fixes that are claimed for `log` at `base`. The commit `hidden_body_hash` has no body."""
        later_fixes = [fix for fix in self.build_fixes if self.index_by_hash[fix.hash] > self.index_by_hash[base]]
        if hidden_body_hash:
            later_fixes = [fix._replace(body="") if fix.hash == hidden_body_hash else fix for fix in later_fixes]
            later_fixes = select_build_fixes(later_fixes)
        diagnoses = diagnose_text(log)
        error = create_error_profile(self.clone, base, diagnoses[0]) if diagnoses else None
        return rank_fixes(self.clone, base, error, later_fixes) if error else []


def classify_result(fixes: list[ProbableFix], expected_hash: str) -> str:
    if not fixes:
        return "none"
    return "first" if fixes[0].commit.hash == expected_hash else "wrong"


def measure_fixes(search: FixSearch, split: str) -> None:
    counts: Counter[str] = Counter()
    for commit, entry in read_commits().items():
        if entry["split"] != split:
            continue
        if "source" not in entry:
            counts["no error text"] += 1
            continue
        expected_hash, base = git.check_output(search.clone, "rev-parse", commit, f"{commit}^").split()
        log = (LOG_DIRECTORY / f"{commit}.log").read_text(encoding="utf-8")
        fixes = search.search_log(log, base)
        results = {"quoted" if entry["source"] == "message" else "independent": fixes}
        if entry["source"] == "message":
            results["quoted, body hidden"] = search.search_log(log, base, hidden_body_hash=expected_hash)
        labels = [f"{group}: {classify_result(claims, expected_hash)}" for group, claims in results.items()]
        other_hashes = [fix.commit.hash[:11] for fix in fixes if fix.commit.hash != expected_hash]
        counts.update(labels + ["another commit also passes the threshold"] * bool(other_hashes))
        print(commit, "; ".join(labels), *other_hashes)
    for label, count in sorted(counts.items()):
        print(f"{count:4} {label}")


def measure_false_claims(search: FixSearch, error_count: int, seed: int) -> None:
    """Search for invented errors at random calls. Half are in files that a later build fix changes."""
    generator = random.Random(seed)
    claim_counts: Counter[str] = Counter()
    searched_count = 0
    while searched_count < error_count:
        group = ("any file", "file of a later fix")[searched_count % 2]
        fix = generator.choice(search.build_fixes)
        base = search.commits[max(0, search.index_by_hash[fix.hash] - generator.randint(1, 500))].hash
        if group == "any file":
            paths = history.list_paths(search.clone, base)
        else:
            paths = git.check_output(search.clone, "show", "--format=", "--name-only", "--no-renames", fix.hash).split()
        paths = list(filter(SOURCE_PATTERN.fullmatch, paths))
        if not paths:
            continue
        path = generator.choice(paths)
        matches = enumerate(map(CALL_PATTERN.match, history.read_file_lines(search.clone, base, path)), 1)
        calls = [(number, match[1]) for number, match in matches if match]
        if not calls:
            continue
        number, name = generator.choice(calls)
        log = f"/src/pytorch/{path}:{number}:5: error: {generator.choice(ERROR_TEMPLATES).format(name=name)}\n"
        searched_count += 1
        if claims := search.search_log(log, base):
            claim_counts[group] += 1
            print(base[:11], claims[0].commit.hash[:11], *(signal.name for signal in claims[0].signals), log, end="")
    print(f"False claims among {error_count // 2} errors of each group: {dict(claim_counts)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=Path)
    parser.add_argument("--split", choices=("tuning", "held-out"), nargs="+", default=[])
    parser.add_argument("--invented-errors", type=int, default=0, metavar="COUNT")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    search = FixSearch(options.clone)
    print(f"{len(search.commits)} commits, {len(search.build_fixes)} build fixes, {get_cpu_seconds():.1f} CPU s")
    for split in options.split:
        measure_fixes(search, split)
    if options.invented_errors:
        measure_false_claims(search, options.invented_errors, options.seed)


if __name__ == "__main__":
    main()
