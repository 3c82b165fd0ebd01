"""`forge doctor` against one CMake configure: `python benchmarks/doctor.py CHECKOUT [CONFIGURE_FLAGS]...`.

It configures CHECKOUT, so give it a copy. Exits 1 when doctor takes more than a fifth of CMake's time with nothing
cached, or more than a twentieth with its probes cached.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

RUNS = 3
TARGETS = {"doctor, nothing cached": 1 / 5, "doctor, cached": 1 / 20}


class Cost(NamedTuple):
    wall: float
    cpu: float


def measure_command(arguments: list[str], cache: Path) -> Cost:
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    environment = {**os.environ, "XDG_CACHE_HOME": str(cache)}
    result = subprocess.run([sys.executable, "-m", "torchforge", *arguments], env=environment, capture_output=True)
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    if result.returncode:
        sys.exit(f"forge {' '.join(arguments)} failed:\n{(result.stdout + result.stderr).decode(errors='replace')}")
    return Cost(wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)


def compute_median_cost(costs: list[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    doctor, configure = (["-C", arguments.checkout, command, *arguments.flags] for command in ("doctor", "configure"))
    with tempfile.TemporaryDirectory() as directory:
        caches = [Path(directory, str(run)) for run in range(RUNS)]
        costs = [compute_median_cost([measure_command(doctor, cache) for cache in caches]) for _ in TARGETS]
        # forge's own share of a configure is what a dry run takes.
        full_configure, dry_run = (measure_command([*configure, flag], caches[0]) for flag in ("--fresh", "--dry-run"))
    cmake = Cost(full_configure.wall - dry_run.wall, full_configure.cpu - dry_run.cpu)
    print(f"{'CMake configure':<24}{cmake.wall:6.2f} s wall {cmake.cpu:6.2f} s CPU")
    missed = False
    for (title, target), cost in zip(TARGETS.items(), costs, strict=True):
        shares = f"1/{cmake.wall / cost.wall:.0f} by wall, 1/{cmake.cpu / cost.cpu:.0f} by CPU"
        print(f"{title:<24}{cost.wall:6.2f} s wall {cost.cpu:6.2f} s CPU  {shares} (target 1/{1 / target:.0f})")
        missed |= cost.wall > target * cmake.wall
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
