"""Checks forge against real commits of PyTorch, and shows what changed between them.

    python benchmarks/upstream_drift.py CLONE SCRATCH                        # HEAD, and 12 commits of its last year
    python benchmarks/upstream_drift.py CLONE SCRATCH --commits OLD origin/main   # what a new main has changed

For each commit, in a clone of its own below SCRATCH, it runs `forge setup` and `forge configure --preset cpu`, and
compares all that forge still restates about PyTorch with the tree and with the result of its CMake. CLONE is only read.
The exit status is 1 if a commit does not configure or has a mismatch.
"""

import argparse
import ast
import random
import re
import subprocess
import sys
import time
from pathlib import Path

from drift_overlay import check_overlay_assumptions
from drift_requirements import check_requirement_assumptions
from drift_source_build import check_source_build_assumptions
from measure import FORGE, run_timed

import torchforge
from torchforge.backends.state import load_state
from torchforge.checkout.environment import read_environment_names
from torchforge.checkout.tree import read_checkout
from torchforge.presets.presets_file import read_tree_presets

CHECKS = (check_source_build_assumptions, check_requirement_assumptions, check_overlay_assumptions)
SECONDS_PER_YEAR = 365 * 24 * 3600


def run_git(repository, *arguments):
    return run_timed(["git", *arguments], repository).output.strip()


def sample_commits(clone, count, seed):
    """Return `count` first-parent commits of the year before HEAD, oldest first, and then HEAD."""
    start = int(run_git(clone, "log", "-1", "--format=%ct")) - SECONDS_PER_YEAR
    *earlier, head = run_git(clone, "rev-list", "--first-parent", "--reverse", f"--max-age={start}", "HEAD").split()
    indices = random.Random(seed).sample(range(len(earlier)), count)
    return [*(earlier[index] for index in sorted(indices)), head]


def switch_to_commit(checkout, commit):
    """Leave nothing of the previous commit but the submodules that this one has too."""
    if (checkout / ".forge").exists():
        run_timed([*FORGE, "clean", "--all"], checkout)
    run_git(checkout, "checkout", "--quiet", "--force", "--detach", commit)
    run_git(checkout, "clean", "-ffdxq")
    run_git(checkout, "submodule", "--quiet", "sync", "--recursive")
    run_git(checkout, "submodule", "--quiet", "update", "--force", "--depth=1", "--recursive")
    run_git(checkout, "submodule", "--quiet", "foreach", "--recursive", "git clean -ffdq")


def check_commit(checkout, python):
    for command in (["setup", "--yes"], ["configure"]):
        arguments = [*FORGE, *command, "--preset", "cpu", "--python", python]
        result = subprocess.run(arguments, cwd=checkout, capture_output=True, text=True)
        if result.returncode:
            return [f"`forge {command[0]}` failed:", *result.stderr.splitlines()[-12:]]
    build_directory = load_state(checkout).configuration.build_dir
    return [mismatch for check in CHECKS for mismatch in check(checkout, build_directory)]


def list_paths_in_forge():
    """Return the string literals of forge's source that could be paths in a checkout."""
    literals = set()
    for module in Path(torchforge.__file__).parent.rglob("*.py"):
        nodes = ast.walk(ast.parse(module.read_text()))
        literals.update(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    return {literal for literal in literals if re.fullmatch(r"[\w.][\w.-]*(/[\w.-]+)+/?", literal)}


def collect_facts(checkout, paths_in_forge):
    """Return, by category, the names whose arrival or removal can concern forge."""
    tree = read_checkout(checkout)
    return {
        "packaging": {tree.build_system.name},
        "submodules": set(re.findall(r"path = (\S+)", (checkout / ".gitmodules").read_text())),
        "presets": set(read_tree_presets(checkout)),
        "options": {word for word in tree.cmake_identifiers if word.startswith(("USE_", "BUILD_"))},
        "environment variables": set(read_environment_names(checkout)),
        "build requirements": set(tree.packaging.build_requirements),
        "paths that forge names": {path for path in paths_in_forge if (checkout / path).exists()},
    }


def print_changes(previous_facts, facts):
    for category, names in facts.items():
        changes = [f"+{name}" for name in sorted(names - previous_facts[category])]
        changes += [f"-{name}" for name in sorted(previous_facts[category] - names)]
        if changes:
            print(f"    changed {category}: {' '.join(changes)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clone", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--commits", nargs="+", metavar="REV", help="check these instead of a sample")
    parser.add_argument("--count", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--python", default=sys.executable, help="an interpreter that all the commits support")
    arguments = parser.parse_args()
    clone, scratch = arguments.clone.resolve(), arguments.scratch.resolve()
    if arguments.commits:
        commits = [run_git(clone, "rev-parse", "--verify", f"{name}^{{commit}}") for name in arguments.commits]
    else:
        commits = sample_commits(clone, arguments.count, arguments.seed)

    checkout, python = scratch / "drift-checkout", scratch / "drift-env/bin/python"
    if not checkout.exists():
        run_git(None, "clone", "--quiet", "--shared", "--no-checkout", clone, checkout)
    if not python.exists():
        run_timed([arguments.python, "-m", "venv", python.parents[1]], None)

    paths_in_forge = list_paths_in_forge()
    previous_facts = None
    failure_count = 0
    for commit in commits:
        start = time.monotonic()
        switch_to_commit(checkout, commit)
        mismatches = check_commit(checkout, python)
        failure_count += bool(mismatches)
        title = run_git(checkout, "log", "-1", "--format=%h %cs")
        print(f"{title}: {'FAILED' if mismatches else 'passed'} ({time.monotonic() - start:.0f} s)")
        for mismatch in mismatches:
            print(f"    {mismatch}")
        facts = collect_facts(checkout, paths_in_forge)
        print_changes(previous_facts or facts, facts)
        previous_facts = facts
        sys.stdout.flush()
    print(f"{len(commits) - failure_count} of {len(commits)} commits passed.")
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
