"""`forge test -k OP` on seeded operators, and beside plain pytest on the same files.

    python benchmarks/operator_tests.py CHECKOUT [--count 20] [--seed 1] [--beside lerp]

The checkout has to be configured. Exits 1 when an operator's tests fail, or forge takes over a third of pytest's time.
"""

import argparse
import json
import random
import re
import subprocess
import sys
from pathlib import Path

from measure import FORGE, run_timed


def list_operators(root):
    table = (root / "torch/testing/_internal/common_methods_invocations.py").read_text()
    names = re.findall(r"""\b(?:Op|UnaryUfunc|BinaryUfunc|ReductionOp)Info\(\s*['"]([a-z][\w.]+)['"]""", table)
    return sorted({name.rpartition(".")[2] for name in names})


def run_operator_tests(root, keyword):
    result = subprocess.run([*FORGE, "test", "-k", keyword, "--", "-q"], cwd=root, capture_output=True, text=True)
    summary = re.findall(r"^\d+ (?:passed|failed|skipped).*", result.stdout, re.M) or [result.stderr[-300:]]
    print(
        f"{keyword}: status {result.returncode}, {summary[-1]}",
        *re.findall("^(?:FAILED|ERROR).*", result.stdout, re.M),
        sep="\n  ",
        flush=True,
    )
    return result.returncode == 0


def compare_with_pytest(root, operator):
    files = json.loads(
        subprocess.check_output(
            [*FORGE, "test", "-k", operator, "--dry-run", "--json"], cwd=root, stderr=subprocess.DEVNULL
        )
    )
    forge_cost = run_timed([*FORGE, "test", "-k", operator, "--", "-q"], root)
    pytest_cost = run_timed([*FORGE, "run", "python", "-m", "pytest", *files["test_files"], "-k", operator, "-q"], root)
    for name, cost in (("forge test", forge_cost), ("pytest", pytest_cost)):
        print(f"{name}: {cost.cpu:.1f} s of CPU time; {cost.output.strip().splitlines()[-1]}", flush=True)
    return forge_cost.cpu / pytest_cost.cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--together", action="store_true", help="join the operators with `or`, in one process")
    parser.add_argument("--beside", metavar="OP", default="lerp", help="empty to leave the comparison out")
    arguments = parser.parse_args()
    selected = random.Random(arguments.seed).sample(list_operators(arguments.checkout), arguments.count)
    results = [
        run_operator_tests(arguments.checkout, keyword)
        for keyword in ([" or ".join(selected)] if arguments.together else selected)
    ]
    if arguments.beside:
        print(f"ratio: {(share := compare_with_pytest(arguments.checkout, arguments.beside)):.2f}")
        results.append(share <= 1 / 3)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
