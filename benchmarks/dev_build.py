"""What a -dev preset saves. No cache serves a step that is timed.

    python benchmarks/dev_build.py cpu CHECKOUT     # one whole cold cpu-dev build, against a sample of cpu's compiles
    python benchmarks/dev_build.py cuda CHECKOUT    # the same seeded .cu files under cu121-sm90-dev and cu121-sm90

Give it a checkout that it may clean and reconfigure, in the shell whose settings that checkout needs.
"""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path

from measure import FORGE, discard_object_output, print_result, run_forge_json, run_timed

SEED = 2026


def read_preset_commands(tree, preset):
    """Also runs the code generators, whose headers the commands need."""
    build_dir = run_forge_json(tree, "configure", "--preset", preset)["build_dir"]
    run_timed([*FORGE, "build", "--compile-only", "torch/csrc/Dtype.cpp"], tree)
    return json.loads(Path(build_dir, "compile_commands.json").read_text())


def measure_compiles(entries):
    for entry in entries:
        seconds = run_timed(discard_object_output(entry["command"]), entry["directory"]).cpu
        print(f"  {seconds:6.1f} s  {Path(entry['file']).name}", flush=True)
        yield seconds


def sample_entries(entries, size):
    return random.Random(SEED).sample(sorted(entries, key=lambda entry: entry["file"]), size)


def estimate_compile_seconds(entries, size):
    """The CPU seconds of all the compiles and its standard error. Links and code generation are left out."""
    costs = list(measure_compiles(sample_entries(entries, size)))
    return len(entries) * statistics.mean(costs), len(entries) * statistics.stdev(costs) / size**0.5


def compare_cpu_builds(tree, size):
    default_seconds, error = estimate_compile_seconds(read_preset_commands(tree, "cpu"), size or 60)
    run_forge_json(tree, "configure", "--preset", "cpu-dev")
    run_timed([*FORGE, "clean"], tree)
    with tempfile.TemporaryDirectory() as cache:
        dev_seconds = run_timed([*FORGE, "build"], tree, CCACHE_DIR=cache, CCACHE_MAXSIZE="0").cpu
    result = (
        f"{default_seconds / dev_seconds:.1f} times ({dev_seconds:.0f} s, against an estimated "
        f"{default_seconds:.0f} s, give or take {error:.0f})"
    )
    print_result("Cold cpu-dev, CPU time", "5 times less", result)


def compare_cuda_compiles(tree, size):
    default_seconds, dev_seconds = (
        sum(
            measure_compiles(
                sample_entries([e for e in read_preset_commands(tree, preset) if e["file"].endswith(".cu")], size or 10)
            )
        )
        for preset in ("cu121-sm90", "cu121-sm90-dev")
    )
    print_result(
        "CUDA files, CPU time",
        "2 times less",
        f"{default_seconds / dev_seconds:.2f} times ({dev_seconds:.0f} s, against {default_seconds:.0f} s)",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["cpu", "cuda"])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--sample", type=int, help="how many to time (default: 60 for cpu, 10 for cuda)")
    arguments = parser.parse_args()
    {"cpu": compare_cpu_builds, "cuda": compare_cuda_compiles}[arguments.case](
        arguments.checkout.resolve(), arguments.sample
    )
