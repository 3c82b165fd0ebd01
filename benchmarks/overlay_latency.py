"""From a checkout that forge has never seen to an edited kernel running over a wheel, and forge's share of later edits.

    python benchmarks/overlay_latency.py CHECKOUT WHEEL_PYTHON --cold-build MINUTES

CHECKOUT must have no edits and no `.forge`; it is left that way. All caches start empty. MINUTES is the wall time of
a cold source build on the same machine.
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

KERNEL = "aten/src/ATen/native/cpu/LerpKernel.cpp"
SHOW = "import torch; print(torch.lerp(torch.zeros(1), torch.ones(1), 1.0).item())"
TIMES_FASTER, SECONDS_ADDED = 200, 1.5


def get_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("python")
    parser.add_argument("--cold-build", type=float, metavar="MINUTES", required=True)
    parser.add_argument("--preset", default="wheel")
    parser.add_argument("--edits", type=int, default=5)
    options = parser.parse_args()
    root, kernel = options.checkout, options.checkout / KERNEL
    if (root / ".forge").exists() or subprocess.check_output(["git", "status", "--porcelain"], cwd=root):
        sys.exit("The checkout has edits, or has been configured.")
    original = kernel.read_text()

    def run_forge(*arguments):
        """Its output, wall time and CPU time."""
        wall, cpu = time.monotonic(), get_cpu_seconds()
        command = [sys.executable, "-m", "torchforge", "-C", str(root), *arguments]
        result = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert result.returncode == 0, result.stderr
        return result.stdout, time.monotonic() - wall, get_cpu_seconds() - cpu

    def edit_kernel(factor):
        kernel.write_text(original.replace("weight.to<scalar_t>()", f"weight.to<scalar_t>() * scalar_t({factor})"))

    with tempfile.TemporaryDirectory() as caches:
        environment = {**os.environ, "CCACHE_DIR": f"{caches}/ccache", "XDG_CACHE_HOME": caches}
        try:
            _, *configuring = run_forge("configure", "--preset", options.preset, "--python", options.python)
            edit_kernel(2)
            output, *running = run_forge("run", "python", "-c", SHOW)
            assert output == "2.0\n", output
            wall, cpu = map(sum, zip(configuring, running, strict=True))
            ratio = options.cold_build * 60 / wall
            print(f"First edited kernel: {wall:.1f} s ({cpu:.1f} s of CPU), of which configure {configuring[0]:.1f} s")
            print(f"  {ratio:.0f} times faster than the cold build (target {TIMES_FASTER})")

            compiler, added = [], []
            for factor in range(3, 3 + options.edits):
                edit_kernel(factor)
                _, wall, _ = run_forge("build")
                log = (root / "build" / options.preset / "overlay/.ninja_log").read_text()
                start, end = log.splitlines()[-1].split("\t")[:2]
                compiler.append((int(end) - int(start)) / 1000)
                added.append(wall - compiler[-1])
            assert run_forge("run", "python", "-c", SHOW)[0] == f"{factor}.0\n"
            share = statistics.median(added)
            print(f"Each later edit: compiler {statistics.median(compiler):.1f} s")
            print(
                f"  everything else, linking included, {share:.2f} s (target {SECONDS_ADDED}), at most {max(added):.2f}"
            )
            print(f"No edit: {statistics.median(run_forge('build')[1] for _ in range(options.edits)):.2f} s")
        finally:
            kernel.write_text(original)
            run_forge("clean", "--all")
    return 0 if ratio >= TIMES_FASTER and share < SECONDS_ADDED else 1


if __name__ == "__main__":
    sys.exit(main())
