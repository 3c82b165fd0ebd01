"""Time a second edit of the same function under `wheel-dev`, in seeded sources.

    python benchmarks/second_edit.py CHECKOUT [--count 20] [--seed 0] [--source PATH ...]

CHECKOUT must be configured with `wheel-dev` and have no edits; it is left that way. In each source a seeded function
gets a statement, and is built. Once forge's background preparation has finished, two further edits are timed: one
changes that statement, and one adds a line. A source whose first edit does not build is reported and replaced.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

from measure import FORGE, print_result, run_timed

from torchforge.backends.overlay.engine.syntax import heads
from torchforge.backends.overlay.engine.syntax.outline import blank_comments, parse_outline, walk_declarations

BUILD_DIRECTORY = "build/wheel-dev"
TARGET_SECONDS = 3
EDIT_NAMES = ("changed line", "added line")


def list_sources(root):
    """Return the tracked C++ sources that the wheel has."""
    entries = json.loads((root / BUILD_DIRECTORY / "compile_commands.json").read_text())
    tracked_paths = subprocess.check_output(["git", "ls-files", "*.cpp"], cwd=root, text=True).split("\n")
    return sorted({os.path.relpath(entry["file"], root) for entry in entries}.intersection(tracked_paths))


def find_body_offsets(text):
    """Return the offset after the opening brace of each function that no `#if` encloses and that is not `constexpr`."""
    return [
        declaration.start + declaration.body_offset + 1
        for declaration in walk_declarations(parse_outline(blank_comments(text)).declarations)
        if declaration.kind == heads.FUNCTION
        and declaration.body
        and not declaration.conditions
        and "constexpr" not in declaration.head_identifiers
    ]


def wait_for_preparation(root):
    """Return the seconds until no background preparation runs in `root`."""
    start = time.perf_counter()
    while subprocess.run(["pgrep", "-f", f"{root}/.*run_incremental.py prepare"], capture_output=True).stdout:
        time.sleep(0.1)
    return time.perf_counter() - start


def read_latest_method(root, start_time):
    """Return how the last object since `start_time` was compiled."""
    paths = (root / BUILD_DIRECTORY / "overlay/incremental").glob("*/method")
    path = max(paths, key=lambda path: path.stat().st_mtime, default=None)
    return path.read_text() if path and path.stat().st_mtime >= start_time else "not incremental"


def measure_source(root, path, random_generator):
    """Return the cost of the build after each of EDIT_NAMES and of the import, or None if `path` is unsuitable."""
    source = root / path
    original = source.read_bytes()
    text = original.decode()
    offsets = find_body_offsets(text)
    if not offsets:
        return None
    offset = random_generator.choice(offsets)

    def write_edit(line_count):
        # The marker is new in each run, so that the compiler cache has no object for it.
        marker = f"forge-edit-{time.time_ns()}"
        statement = f'\n  {{ [[maybe_unused]] const char* volatile marker = "{marker}"; }}'
        source.write_bytes((text[:offset] + statement * line_count + text[offset:]).encode())
        return marker.encode()

    def is_linked(marker):
        return marker in (root / BUILD_DIRECTORY / "overlay/libforge_overlay.so").read_bytes()

    try:
        marker = write_edit(1)
        try:
            first_build = run_timed([*FORGE, "build"], root)
        except SystemExit as error:
            print(f"{path}: skipped, because {str(error)[:400]}", flush=True)
            return None
        if not is_linked(marker):
            print(f"{path}: skipped, because the function is not in the wheel", flush=True)
            return None
        print(f"{path} ({text.count('\n')} lines)")
        print(f"  first edit    {first_build.wall:6.1f} s {first_build.cpu:6.1f} s of CPU")
        print(f"  preparation   {wait_for_preparation(root):6.1f} s")
        costs = []
        for line_count, name in enumerate(EDIT_NAMES, 1):
            start_time = time.time()
            marker = write_edit(line_count)
            cost = run_timed([*FORGE, "build"], root)
            assert is_linked(marker), f"The overlay lacks the edit of {path}."
            print(f"  {name:13} {cost.wall:6.1f} s {cost.cpu:6.1f} s of CPU  {read_latest_method(root, start_time)}")
            costs.append(cost)
        sys.stdout.flush()
        return [*costs, run_timed([*FORGE, "run", "python", "-c", "import torch"], root)]
    finally:
        source.write_bytes(original)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--source", action="append", metavar="PATH", help="use this source instead of seeded ones")
    options = parser.parse_args()
    root = options.checkout.resolve()
    if subprocess.check_output(["git", "status", "--porcelain", "--untracked-files=no"], cwd=root):
        sys.exit("The checkout has edits.")
    run_timed([*FORGE, "build"], root)
    sources = list_sources(root)
    random.Random(options.seed).shuffle(sources)
    results = []
    for path in options.source or sources:
        costs = measure_source(root, path, random.Random(f"{options.seed} {path}"))
        if costs:
            results.append(costs)
        if len(results) == options.count:
            break
    if not results:
        sys.exit("No source could be measured.")

    cases = [
        *(f"`forge build` after the {name}" for name in EDIT_NAMES),
        "`forge run python -c 'import torch'` after that",
    ]
    targets = [f"{TARGET_SECONDS} s", "none", "none"]
    for case, target, costs in zip(cases, targets, zip(*results, strict=True), strict=True):
        wall = statistics.median(cost.wall for cost in costs)
        cpu = statistics.median(cost.cpu for cost in costs)
        print_result(case, target, f"{wall:.1f} s on the clock and {cpu:.1f} s of CPU at the median of {len(costs)}")
    return 0 if statistics.median(costs[0].wall for costs in results) <= TARGET_SECONDS else 1


if __name__ == "__main__":
    sys.exit(main())
