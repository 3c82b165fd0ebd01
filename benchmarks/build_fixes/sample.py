"""List candidates for the benchmark of build fixes in seeded order: `python benchmarks/build_fixes/sample.py CLONE`.

README.md describes how `commits.toml` was selected from this list.
"""

import argparse
import random
import re
from pathlib import Path

from torchforge.tools import git

SEED = 28
# From the first commit of 2025 to the commit at which release 2.16 left main.
START_DATE = "2025-01-01T00:00:00Z"
LAST_COMMIT = "c5cca9357bf"
MAX_CHANGED_FILE_COUNT = 10

FAILURE_PATTERN = re.compile(
    r"\b(?:fix\w*|unbreak)\b.{0,50}\b(?:build|builds|building|compilation|linking|linker)\b"
    r"|\b(?:build|compil(?:e|er|ation)|link(?:er|ing)?) (?:error|failure|break|issue|fails)"
    r"|fail\w* to (?:build|compile|link)|undefined (?:reference|symbol)|:\d+: (?:fatal )?error: |\(\d+\): error: ",
    re.IGNORECASE,
)
EXCLUDED_SUBJECT_PATTERN = re.compile(
    r"^Revert|^Back out|\b(?:win|windows|msvc|mac|macos|mps|metal|ios|android|rocm|hip|amd|xpu|sycl|mtia|s390x?|ppc\w*"
    r"|power\w*|risc-?v|buck|bazel|fbcode|internal|inductor|dynamo|aoti|ci|cd)\b",
    re.IGNORECASE,
)
BUILD_INPUT_PATTERN = re.compile(r"\.(?:c|cc|cpp|cu|cuh|h|hpp|cmake)$|CMakeLists\.txt$|^build_variables\.bzl$")


def list_candidates(clone: Path) -> list[str]:
    """Return the hash and subject of each commit whose message mentions a build failure, in seeded order."""
    arguments = ("log", "-z", "--first-parent", f"--since={START_DATE}", "--format=%H %s%n%b", LAST_COMMIT)
    titles = {}
    for record in git.split_paths(git.check_output(clone, *arguments)):
        commit, _, message = record.partition(" ")
        subject = message.partition("\n")[0]
        if FAILURE_PATTERN.search(message) and not EXCLUDED_SUBJECT_PATTERN.search(subject):
            titles[commit] = f"{commit[:11]} {subject}"
    output = git.check_output(clone, "show", "--name-only", "--no-renames", "--format=%x00%H", *titles)
    candidates = []
    for record in git.split_paths(output):
        commit, *paths = record.split()
        if len(paths) <= MAX_CHANGED_FILE_COUNT and any(map(BUILD_INPUT_PATTERN.search, paths)):
            candidates.append(titles[commit])
    candidates.sort()
    random.Random(SEED).shuffle(candidates)
    return candidates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=Path)
    for rank, candidate in enumerate(list_candidates(parser.parse_args().clone), 1):
        print(rank, candidate)
