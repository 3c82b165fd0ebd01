"""Replays real commits over the wheel, and reports the outcome, forecast, CPU time and test verdict of each.

    python benchmarks/replay.py CHECKOUT COMMITS [--output FILE] [--cpu-limit SECONDS] [--pairs N] [--no-tests]

CHECKOUT is configured with a `wheel` preset and has no edits. COMMITS is a file with one commit on each line, as a hash
or as a JSON object with a "commit" field. Each commit is applied to the index and reverted. The tests are those of
`forge test --verify`. With --output, each result is appended as a line of JSON, and a later run resumes from that file.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from measure import FORGE
from skipped_includers import digest_assembly, read_plan, sample_skipped_includers, select_controls

from torchforge.tools import git

POLL_SECONDS = 1
MAX_OUTPUT_LENGTH = 3000


class ForgeRun(NamedTuple):
    status: int | None
    """None if the command exceeded its CPU limit."""
    cpu_seconds: float
    stdout: str
    stderr: str


def read_cpu_seconds(pid: int) -> float:
    """Return the CPU time of the process `pid` and of its descendants, running or ended."""
    with suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        own_seconds = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
        children = " ".join(file.read_text() for file in Path(f"/proc/{pid}/task").glob("*/children")).split()
        return own_seconds + sum(read_cpu_seconds(int(child)) for child in children)
    return 0


def run_forge(root: Path, *arguments: str, cpu_limit: float = float("inf")) -> ForgeRun:
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = subprocess.Popen(
            [*FORGE, *arguments], cwd=root, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
        )
        interrupted_at = None
        while not (result := os.wait4(process.pid, os.WNOHANG))[0]:
            cpu_seconds = read_cpu_seconds(process.pid)
            if cpu_seconds > cpu_limit and interrupted_at is None:
                interrupted_at = cpu_seconds
                process.send_signal(signal.SIGTERM)
            time.sleep(POLL_SECONDS)
        _, wait_status, usage = result
        process.returncode = os.waitstatus_to_exitcode(wait_status)
        stdout.seek(0)
        stderr.seek(0)
        if interrupted_at is not None:
            return ForgeRun(None, interrupted_at, stdout.read(), stderr.read())
        return ForgeRun(process.returncode, usage.ru_utime + usage.ru_stime, stdout.read(), stderr.read())


@contextmanager
def apply_commit(root: Path, commit: str):
    """Apply `commit` for the duration of the block, and yield whether it applied."""
    patch = subprocess.run(["git", "show", "--binary", commit], cwd=root, capture_output=True, check=True).stdout
    try:
        yield subprocess.run(["git", "apply", "--index"], cwd=root, input=patch, capture_output=True).returncode == 0
    finally:
        git.check_output(root, "reset", "--quiet", "--hard")


def build_commit(root: Path, cpu_limit: float) -> dict:
    """Build and import the applied commit. `forge why` caches its analysis, so its CPU time is part of the total."""
    setup = run_forge(root, "setup", "--yes")
    forecast = run_forge(root, "why", "--json")
    build = run_forge(root, "build", cpu_limit=cpu_limit)
    outcome = {0: "built", None: "over the CPU limit"}.get(build.status, "failed")
    output = build.stdout + build.stderr
    if build.status == 0:
        load = run_forge(root, "run", "python", "-c", "import torch")
        if load.status:
            outcome = "not loaded"
            output = load.stderr
    return {
        "outcome": outcome,
        "forecast_seconds": json.loads(forecast.stdout).get("seconds"),
        "cpu_seconds": round(build.cpu_seconds + forecast.cpu_seconds, 1),
        "setup_cpu_seconds": round(setup.cpu_seconds, 1),
        "output": output[-MAX_OUTPUT_LENGTH:],
    }


def verify_tests(root: Path, cpu_limit: float) -> dict:
    """Return the number of the commit's own tests with each verdict."""
    if not json.loads(run_forge(root, "test", "--edited", "--dry-run", "--json").stdout).get("tests"):
        return {"tests": "none"}
    run = run_forge(root, "test", "--verify", cpu_limit=cpu_limit)
    verdict = {0: "fail before and pass after", None: "over the CPU limit"}.get(run.status, "not verified")
    output = (run.stdout + run.stderr)[-MAX_OUTPUT_LENGTH:]
    return {"tests": verdict, "test_cpu_seconds": round(run.cpu_seconds, 1), "test_output": output}


def compare_with_base(root: Path, digests: dict[str, str | None], base_digests: dict[str, str | None]) -> dict:
    """Return, for each source of `digests`, whether its code changed. `base_digests` caches those of the base."""
    plan = read_plan(root)
    outcomes = {}
    for path, digest in digests.items():
        if path not in base_digests:
            base_digests[path] = digest_assembly(plan, path)
        outcomes[path] = "unchanged" if base_digests[path] == digest else "changed"
        if base_digests[path] is None:
            outcomes[path] = "not compilable here"
    return outcomes


def replay_commit(options: argparse.Namespace, commit: str, base_digests: dict[str, str | None]) -> dict:
    root = options.checkout
    result = {"commit": commit}
    skipped_digests = {}
    control_digests = {}
    with apply_commit(root, commit) as is_applied:
        if not is_applied:
            return result | {"outcome": "does not apply"}
        result |= build_commit(root, options.cpu_limit)
        if result["outcome"] == "built" and not options.no_tests:
            result |= verify_tests(root, options.cpu_limit)
        if options.pairs:
            plan = read_plan(root)
            sample = sample_skipped_includers(plan, options.pairs, options.seed)
            skipped_digests = {path: digest_assembly(plan, path) for path in sample}
            if sample:
                control_digests = {path: digest_assembly(plan, path) for path in select_controls(plan)}
    if skipped_digests:
        result["skipped"] = compare_with_base(root, skipped_digests, base_digests)
        result["controls"] = compare_with_base(root, control_digests, base_digests)
    return result


def read_commits(path: Path) -> list[str]:
    lines = filter(None, map(str.strip, path.read_text().splitlines()))
    return [json.loads(line)["commit"] if line.startswith("{") else line for line in lines]


def print_summary(results: list[dict]) -> None:
    print("Outcomes:", dict(Counter(result["outcome"] for result in results)))
    print("Tests:", dict(Counter(result["tests"] for result in results if "tests" in result)))
    built = [result for result in results if result["outcome"] == "built"]
    if built:
        print(f"Median CPU time of a build: {statistics.median(result['cpu_seconds'] for result in built):.1f} s")
        close_count = sum(0.5 <= result["forecast_seconds"] / result["cpu_seconds"] <= 2 for result in built)
        print(f"Forecast within a factor of two: {close_count} of {len(built)}")
    for group in ("skipped", "controls"):
        counts = Counter(outcome for result in results for outcome in result.get(group, {}).values())
        if counts:
            print(f"Code of the {group}:", dict(counts))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=lambda text: Path(text).resolve())
    parser.add_argument("commits", type=Path)
    parser.add_argument("--output", type=Path)
    parser.add_argument("--cpu-limit", type=float, default=float("inf"), help="for each build and each test run")
    parser.add_argument("--pairs", type=int, default=0, help="the skipped includers to compare for each commit")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-tests", action="store_true")
    options = parser.parse_args()
    if git.check_output(options.checkout, "status", "--porcelain", "--untracked-files=no"):
        sys.exit(f"{options.checkout} has uncommitted edits, which this benchmark would discard.")
    results = []
    if options.output and options.output.exists():
        results = list(map(json.loads, options.output.read_text().splitlines()))
    base_digests = {}
    for commit in read_commits(options.commits):
        if any(result["commit"] == commit for result in results):
            continue
        results.append(result := replay_commit(options, commit, base_digests))
        print(commit[:10], {key: result[key] for key in result if "output" not in key and key != "commit"}, flush=True)
        if options.output:
            with options.output.open("a") as file:
                print(json.dumps(result), file=file)
    print_summary(results)
    return int(any("changed" in result.get("skipped", {}).values() for result in results))


if __name__ == "__main__":
    sys.exit(main())
