"""Replay real commits to measure `forge test --edited`, `--verify` and `--changed`.

    python benchmarks/replay_selection.py CASE CHECKOUT COMMITS [--only HASH...] [--python EXE]

COMMITS has a line of JSON for each commit, such as {"commit": "HASH", "files": ["test/test_nn.py"]}. Each is applied
to the HEAD of CHECKOUT in a scratch clone. The last two cases need --python, which has the wheel of that HEAD.

  edited   Does `--edited` select every changed test function, and how many others? Exits 1 below 95%, or above three
           times as many at the median.
  planned  With the fix reverted and the test edits hidden, does the plan of `--changed` include an edited test?
  caught   The same, but the tests run, for a seeded sample of the commits whose tests fail here without the fix.
           Exits 1 if `--changed` catches fewer than half.
  verify   The time from `git clone` to `--verify`, with empty caches. Exits 1 unless 80% of the commits whose tests
           run here are verified in five minutes.
"""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import FORGE

TEST_FILE = re.compile(r"test/(.*/)?test_[^/]*\.py")
TEST_CODE_PATTERNS = ("test/*", "torch/testing/_internal/*")
DEFINITION = re.compile(r"( *)(?:async )?(def|class) (\w+)")
SAMPLE_SEED = 27
VERIFY_LIMIT_SECONDS = 300


def run_git(root, *arguments, stdin=None):
    return subprocess.run(["git", *arguments], cwd=root, input=stdin, stdout=subprocess.PIPE, check=True).stdout


def run_forge(root, *arguments):
    """Return the exit status and the JSON document."""
    result = subprocess.run([*FORGE, *arguments, "--json"], cwd=root, capture_output=True, check=False)
    return result.returncode, json.loads(result.stdout)


def clone_checkout(checkout, root):
    run_git(None, "clone", "--quiet", "--shared", "--no-checkout", checkout, root)
    run_git(root, "checkout", "--quiet", "-B", "main", run_git(checkout, "rev-parse", "HEAD").decode().strip())
    run_git(root, "checkout", "--quiet", "-b", "replay")


def configure_wheel(root, python):
    for command in (("setup", "--yes"), ("configure",)):
        options = ("--preset", "wheel-dev", "--python", python)
        subprocess.run([*FORGE, *command, *options], cwd=root, stdout=subprocess.DEVNULL, check=True)


def apply_commit(root, commit, *options):
    run_git(root, "apply", "--index", *options, stdin=run_git(root, "show", "--binary", commit))


def reset_and_apply(root, commit, *options):
    run_git(root, "reset", "--quiet", "--hard", "main")
    apply_commit(root, commit, *options)


def find_line_owners(text):
    """Return the enclosing `CLASS::test_function` of each line, or "". Unlike forge, this uses only the indentation."""
    owners = []
    stack = []
    decorator_start = None
    open_quotes = ""
    for line in text.split("\n"):
        is_statement = not open_quotes and line.strip() and not line.lstrip().startswith(("#", ")", "]", "}"))
        for quotes in re.findall("\"\"\"|'''", line):
            if open_quotes in ("", quotes):
                open_quotes = "" if open_quotes else quotes
        if is_statement:
            indentation = len(line) - len(line.lstrip())
            stack = [entry for entry in stack if entry[0] < indentation]
            if line.lstrip().startswith("@") and decorator_start is None:
                decorator_start = len(owners)
            if match := DEFINITION.match(line):
                stack.append((indentation, match[2], match[3]))
        depth = next((index for index, entry in enumerate(stack) if entry[1] == "def"), None)
        is_test = depth is not None and stack[depth][2].startswith("test")
        owner = "::".join(entry[2] for entry in stack[: depth + 1]) if is_test else ""
        if is_statement and DEFINITION.match(line) and decorator_start is not None:
            owners[decorator_start:] = [owner] * (len(owners) - decorator_start)
            decorator_start = None
        owners.append(owner if line.strip() and not line.lstrip().startswith("#") else "")
    return owners


def find_changed_tests(root, paths):
    """Return the test functions that still exist and have an added or a removed line of code since `main`."""
    test_ids = set()
    for path in paths:
        if not TEST_FILE.fullmatch(path) or not (root / path).exists():
            continue
        new_owners = find_line_owners((root / path).read_text())
        has_base = run_git(root, "ls-tree", "main", "--", path)
        old_owners = find_line_owners(run_git(root, "show", f"main:{path}").decode()) if has_base else []
        diff = run_git(root, "diff", "--unified=0", "--patience", "main", "--", path).decode()
        names = set()
        for hunk in re.finditer(r"^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", diff, re.MULTILINE):
            for owners, start, count in ((old_owners, hunk[1], hunk[2]), (new_owners, hunk[3], hunk[4])):
                names.update(owners[int(start) - 1 :][: int(count or 1)])
        test_ids.update(f"{path}::{name}" for name in names.intersection(new_owners) if name)
    return test_ids


def iter_test_commits(root, entries):
    """Apply each commit that changes a test function, and yield it with those functions."""
    for entry in entries:
        if any(map(TEST_FILE.fullmatch, entry["files"])):
            reset_and_apply(root, entry["commit"])
            if changed_tests := find_changed_tests(root, entry["files"]):
                yield entry["commit"], changed_tests


def hide_tests_and_revert_fix(root, commit):
    """Commit all of `commit`, and leave the reversal of everything but its tests as the uncommitted change."""
    reset_and_apply(root, commit)
    run_git(root, "-c", "user.name=a", "-c", "user.email=a@example.invalid", "commit", "--quiet", "-m", "Replay")
    apply_commit(root, commit, "--reverse", *(f"--exclude={pattern}" for pattern in TEST_CODE_PATTERNS))


def measure_edited(root, entries, _arguments):
    is_complete = []
    ratios = []
    for commit, changed_tests in iter_test_commits(root, entries):
        selected_tests = set(run_forge(root, "test", "--edited", "--dry-run")[1]["tests"])
        is_complete.append(changed_tests <= selected_tests)
        ratios.append(len(selected_tests) / len(changed_tests))
        missed_tests = sorted(changed_tests - selected_tests)
        print(f"{commit[:10]} changed {len(changed_tests)}, selected {len(selected_tests)}", *missed_tests, flush=True)
    median_ratio = statistics.median(ratios)
    print(f"complete for {sum(is_complete)} of {len(ratios)}; median ratio {median_ratio:.1f}, most {max(ratios):.1f}")
    return statistics.mean(is_complete) >= 0.95 and median_ratio <= 3


def measure_planned(root, entries, _arguments):
    is_planned = []
    for commit, changed_tests in iter_test_commits(root, entries):
        hide_tests_and_revert_fix(root, commit)
        planned_tests = run_forge(root, "test", "--since", "HEAD", "--dry-run")[1].get("tests", [])
        is_planned.append(not changed_tests.isdisjoint(planned_tests))
        print(f"{commit[:10]} {'planned' if is_planned[-1] else 'missed'} among {len(planned_tests)}", flush=True)
    print(f"an edited test is planned for {sum(is_planned)} of {len(is_planned)}")
    return statistics.mean(is_planned) >= 0.5


def measure_caught(root, entries, arguments):
    configure_wheel(root, arguments.python)
    random.Random(SAMPLE_SEED).shuffle(entries)
    is_caught = []
    for commit, _ in iter_test_commits(root, entries):
        # The working tree then differs from the wheel only in its tests, so nothing is compiled.
        hide_tests_and_revert_fix(root, commit)
        failures = run_forge(root, "test", "--edited")[1].get("failures", [])
        expected_failures = {failure["test"] for failure in failures}
        if not expected_failures:
            print(f"{commit[:10]} has no test that fails here without the fix", flush=True)
            continue
        # The durations of the edited tests would otherwise be known.
        for index in Path(os.environ["XDG_CACHE_HOME"]).glob("torchforge/tests/*/durations-*"):
            index.unlink()
        start_time = time.monotonic()
        failures = run_forge(root, "test", "--since", "HEAD")[1].get("failures", [])
        is_caught.append(any(failure["test"] in expected_failures for failure in failures))
        seconds = time.monotonic() - start_time
        print(f"{commit[:10]} {'caught' if is_caught[-1] else 'missed'} in {seconds:.0f} s", flush=True)
        if len(is_caught) == arguments.sample:
            break
    print(f"caught {sum(is_caught)} of {len(is_caught)}")
    return bool(is_caught) and statistics.mean(is_caught) >= 0.5


def measure_verify(root, entries, arguments):
    is_verified = []
    for commit, _ in iter_test_commits(root, entries):
        with tempfile.TemporaryDirectory(dir=root.parent) as directory:
            os.environ |= {"XDG_CACHE_HOME": f"{directory}/cache", "CCACHE_DIR": f"{directory}/ccache"}
            clone = Path(directory, "pytorch")
            start_time = time.monotonic()
            clone_checkout(arguments.checkout, clone)
            apply_commit(clone, commit)
            try:
                configure_wheel(clone, arguments.python)
                status, document = run_forge(clone, "test", "--verify")
            except subprocess.CalledProcessError as error:
                status, document = error.returncode, {}
            seconds = time.monotonic() - start_time
        verdicts = sorted(set(document.get("verdicts", {}).values()))
        errors = [finding["kind"] for finding in document.get("findings", []) if finding["severity"] == "error"]
        print(f"{commit[:10]} exit {status} in {seconds:.0f} s", verdicts, errors, flush=True)
        if verdicts != ["skipped"]:
            is_verified.append(status == 0 and seconds < VERIFY_LIMIT_SECONDS)
    print(f"verified in {VERIFY_LIMIT_SECONDS} s: {sum(is_verified)} of {len(is_verified)}")
    return bool(is_verified) and statistics.mean(is_verified) >= 0.8


CASES = {"edited": measure_edited, "planned": measure_planned, "caught": measure_caught, "verify": measure_verify}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("checkout", type=lambda path: Path(path).resolve())
    parser.add_argument("commits", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], metavar="HASH", help="prefixes of the commits to replay")
    parser.add_argument("--python", type=os.path.abspath)
    parser.add_argument("--sample", type=int, default=20, help="for `caught`, the number of commits")
    arguments = parser.parse_args()
    if arguments.case in ("caught", "verify") and not arguments.python:
        parser.error(f"{arguments.case} needs --python")
    entries = [json.loads(line) for line in arguments.commits.read_text().splitlines()]
    entries = [entry for entry in entries if entry["commit"].startswith(tuple(arguments.only))]
    with tempfile.TemporaryDirectory(prefix="forge-selection-") as scratch_directory:
        os.environ["XDG_CACHE_HOME"] = f"{scratch_directory}/cache"
        root = Path(scratch_directory).resolve() / "pytorch"
        clone_checkout(arguments.checkout, root)
        return 0 if CASES[arguments.case](root, entries, arguments) else 1


if __name__ == "__main__":
    sys.exit(main())
