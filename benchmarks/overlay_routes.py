"""How many real pull requests need no source build, and whether the files that `forge why` calls `overlay` load.

    python benchmarks/overlay_routes.py CHECKOUT PULL_REQUESTS [--build N] [--most-edited N]

CHECKOUT is configured with a wheel preset and has no edits; it is edited and restored. PULL_REQUESTS has a JSON object
a line, with the paths under "files". Each sampled source gets a line that prints at load time, each header a new inline
function, and any other file a comment.
"""

import argparse
import json
import random
import resource
import sys
from collections import Counter
from pathlib import Path

from overlay_survey import run_forge

SOURCES, HEADERS = (".cpp", ".cc", ".cu", ".c"), (".h", ".hpp", ".cuh")


def create_canary(path, number):
    if path.endswith(SOURCES):
        body = f'{{ __builtin_puts("canary {path}"); }}'
        return f"\n__attribute__((constructor)) static void forge_canary(void) {body}\n"
    if path.endswith(HEADERS):
        return (
            f"\n#ifndef CANARY{number}\n#define CANARY{number}\ninline int canary{number}() {{ return 1; }}\n#endif\n"
        )
    return "\n# An edit.\n"


def classify_pull_requests(root, pull_requests):
    """Returns how often each file of a native pull request was edited, and each file's route."""
    paths = sorted({path for files in pull_requests for path in files})
    result = run_forge(root, "why", "--json", "--", *paths)
    assert result.returncode == 0, result.stderr
    routes = json.loads(result.stdout)["files"]

    def is_native(path):
        return routes[path]["route"] in ("overlay", "source") and not path.endswith(".pyi.in")

    native = [files for files in pull_requests if any(map(is_native, files))]
    stopped = [[path for path in files if routes[path]["route"] == "source"] for files in native]
    print(f"{stopped.count([])} of {len(native)} native pull requests need no source build")
    for reason, count in Counter(routes[files[0]]["reason"] for files in stopped if files).most_common():
        print(f"  {count}: {reason}")
    return Counter(path for files in native for path in files), routes


def check_edits_load(root, paths):
    before = {path: (root / path).read_bytes() for path in paths}
    try:
        for number, (path, content) in enumerate(before.items()):
            (root / path).write_bytes(content + create_canary(path, number).encode())
        ran = run_forge(root, "run", "python", "-c", "import torch; print(torch.ones(2).sum().item())")
    finally:
        for path, content in before.items():
            (root / path).write_bytes(content)
    silent = [path for path in paths if path.endswith(SOURCES) and f"canary {path}" not in ran.stdout]
    is_loaded = "2.0" in ran.stdout.splitlines() and not silent
    print(f"{len(paths)} files load together" if is_loaded else f"Did not run: {silent}\n{ran.stderr[-3000:]}")
    return is_loaded


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=lambda text: Path(text).resolve())
    parser.add_argument("pull_requests", type=Path)
    parser.add_argument("--build", type=int, default=60, help="how many files to edit, build and load")
    parser.add_argument("--most-edited", type=int, default=20, help="how many of those are the most edited ones")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    root = options.checkout
    times, routes = classify_pull_requests(
        root, [json.loads(line)["files"] for line in options.pull_requests.read_text().splitlines()]
    )
    ranked = [path for path, _ in times.most_common() if routes[path]["route"] == "overlay" and (root / path).is_file()]
    # torchgen compares these tracked files with its own output, so any build refuses an edit by hand.
    ranked = [path for path in ranked if "/aoti_torch/generated/" not in path]
    first, rest = ranked[: min(options.most_edited, options.build)], sorted(ranked[options.most_edited :])
    sample = first + random.Random(options.seed).sample(rest, options.build - len(first))
    print(*sample, sep="\n", flush=True)
    is_loaded = not sample or check_edits_load(root, sample)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU time")
    return 0 if is_loaded else 1


if __name__ == "__main__":
    sys.exit(main())
