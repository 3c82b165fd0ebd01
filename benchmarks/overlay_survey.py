"""How many real sources can be overlaid on a wheel, and whether any old code stays reachable when they are.

    python benchmarks/overlay_survey.py CHECKOUT WHEEL_PYTHON [--groups GROUP...] [--autograd] [-- CONFIGURE_ARGS]

CHECKOUT must have no edits; it is configured, edited and restored. Each sampled file is overlaid alone, and the running
process is then examined with binutils, not with forge's own ELF code.
"""

import argparse
import json
import random
import re
import resource
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

GROUPS = {
    "cpu": ("aten/src/ATen/native/cpu", "*.cpp", 0.90),
    "native": ("aten/src/ATen/native", "*.cpp", 0.85),
    "cuda": ("aten/src/ATen/native/cuda", "*.cu", 0.75),
}
CANARY = '\n#include <cstdio>\n[[maybe_unused]] static const int survey_canary = std::puts("survey canary");\n'
REFUSAL = re.compile(r"error: (\S+) cannot be overlaid on the wheel: (.*) \[")
PROBE = Path(__file__).with_name("overlay_probe.py")


def run_forge(root, *arguments):
    command = [sys.executable, "-m", "torchforge", "-C", str(root), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def sample_files(root, group, size, seed):
    directory, pattern, _ = GROUPS[group]
    return random.Random(seed).sample(sorted((root / directory).glob(pattern)), size)


@contextmanager
def append_canaries(files):
    before = {file: file.read_bytes() for file in files}
    try:
        for file, content in before.items():
            file.write_bytes(content + CANARY.encode())
        yield
    finally:
        for file, content in before.items():
            file.write_bytes(content)


def check_overlay(root, file):
    """`overlaid`, `refused` (by name, with a reason), `STALE` or `FAILED`; and the details."""
    with append_canaries([file]):
        built = run_forge(root, "build", "-j", "1")
        if built.returncode:
            refusal = REFUSAL.search(built.stderr)
            return ("refused", refusal[2]) if refusal else ("FAILED", built.stderr.strip()[:400])
        status = json.loads(run_forge(root, "status", "--json").stdout)
        probed = run_forge(root, "run", "python", PROBE, Path(status["build_dir"], "overlay"), file.relative_to(root))
    if probed.returncode:
        return "FAILED", probed.stderr.strip()[-400:]
    report = json.loads(next(line for line in probed.stdout.splitlines() if line.startswith("{")))
    if report["stale"] or "survey canary" not in probed.stdout:
        return "STALE", ", ".join(report["stale"]) or "its initialiser did not run"
    pulled_in = len(status["overlay"]["sources"]) - 1
    return "overlaid", f"{report['checked']} bindings checked, {pulled_in} other files compiled"


def read_test_outcomes(report):
    cases = ElementTree.parse(report).iter("testcase")
    kinds = ("failure", "error", "skipped")
    return {(c.get("classname"), c.get("name")): next((p.tag for p in c if p.tag in kinds), "passed") for c in cases}


def compare_autograd(root, python, files):
    reports = [root / "build" / f"autograd-{side}.xml" for side in ("overlay", "stock")]
    arguments = ["-q", "-p", "no:cacheprovider"]
    for report in reports:
        report.unlink(missing_ok=True)
    while True:
        with append_canaries(files):
            built = run_forge(root, "build", "-j", "1")
        if not (refused := {root / path for path, _ in REFUSAL.findall(built.stderr)} & set(files)):
            break
        files = [file for file in files if file not in refused]
    assert built.returncode == 0, built.stderr
    with append_canaries(files):
        print(built.stdout.splitlines()[-1])
        tested = run_forge(root, "test", "test/test_autograd.py", "--", *arguments, f"--junitxml={reports[0]}")
    assert reports[0].exists(), tested.stderr
    # From test/, so that the checkout's own torch directory is not on the path.
    command = [python, "-m", "pytest", "test_autograd.py", *arguments, f"--junitxml={reports[1]}"]
    subprocess.run(command, cwd=root / "test", capture_output=True)
    overlaid, stock = map(read_test_outcomes, reports)
    different = sorted(case for case in {*overlaid, *stock} if overlaid.get(case) != stock.get(case))
    print(f"test_autograd.py overlaid: {dict(Counter(overlaid.values()))}; stock: {dict(Counter(stock.values()))}")
    print(f"{len(different)} results differ {different or ''}")
    return bool(stock) and not different


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=lambda text: Path(text).resolve())
    parser.add_argument("python")
    parser.add_argument("--groups", nargs="*", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--size", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--preset", default="wheel-sm90-dev")
    parser.add_argument(
        "--autograd", action="store_true", help="overlay the CPU samples together; compare test_autograd.py"
    )
    arguments = sys.argv[1:]
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse_args(arguments[:split])
    root = options.checkout
    sys.stdout.reconfigure(line_buffering=True)
    configured = run_forge(
        root, "configure", "--preset", options.preset, "--python", options.python, *arguments[split + 1 :]
    )
    if configured.returncode or json.loads(run_forge(root, "status", "--json").stdout)["overlay"]["sources"]:
        sys.exit(configured.stderr if configured.returncode else "The checkout has edits.")

    started, met = time.monotonic(), True
    for group in options.groups:
        counts = Counter()
        for file in sample_files(root, group, options.size, options.seed):
            result, details = check_overlay(root, file)
            counts[result] += 1
            print(f"{result:9}{file.relative_to(root)}: {details}")
        share, target = counts["overlaid"] / options.size, GROUPS[group][2]
        met &= share >= target and not counts["STALE"] and not counts["FAILED"]
        print(f"{group}: {share:.0%} overlaid (target {target:.0%}); {dict(counts)}\n")
    if options.autograd:
        cpu_files = [
            file for group in ("cpu", "native") for file in sample_files(root, group, options.size, options.seed)
        ]
        met &= compare_autograd(root, options.python, cpu_files)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{(time.monotonic() - started) / 60:.1f} min; {(usage.ru_utime + usage.ru_stime) / 60:.1f} CPU minutes")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
