"""Compare forge's staged CUDA compiles with plain nvcc, on seeded .cu files over a wheel.

    python benchmarks/cuda_stages.py edit CHECKOUT     # a repeated edit of device code, until torch has loaded it
    python benchmarks/cuda_stages.py cold CHECKOUT     # the CPU time of cold compiles, and the SASS of every kernel

CHECKOUT has no edits and is at the commit of the target Python's wheel. Both cases configure it, and leave its sources
as they were. Run `edit` under `taskset` to limit the cores.
"""

import argparse
import json
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from measure import FORGE, print_result, run_timed

import torchforge.runtime
from torchforge.runtime.elf import ElfFile

SEED = 26
KERNEL_DIRECTORY = "aten/src/ATen/native/cuda"
LAUNCHER = [sys.executable, "-E", "-S", str(Path(torchforge.runtime.__file__).with_name("run.py")), "launcher.compile"]
DEVICE_BODY_START = re.compile(r"^(?!.*constexpr).*\b(?:GPU_LAMBDA|__device__|__global__)\b[^;{}#]*\)[^;{}#]*\{", re.M)
# The first edit fills the stage cache, and the second precompiles the host code's headers.
WARM_UP_EDIT_COUNT = 2
MODULE_NAME = re.compile(r"(\d{2,3})(_(?:GLOBAL__N_|INTERNAL)_[0-9a-f]{8}_\d+_\w+?_cu_)")


class ColdResult(NamedTuple):
    plain_seconds: float
    staged_seconds: float
    dev_seconds: float
    kernel_count: int
    different_kernels: list[str]


def read_cuda_commands(checkout, preset):
    """Configure `preset` and return the nvcc command of each kernel source, without an output."""
    run_timed([*FORGE, "configure", "--preset", preset], checkout)
    run_timed([*FORGE, "build"], checkout)
    entries = json.loads((checkout / "build" / preset / "compile_commands.json").read_text())
    commands = {Path(entry["file"]): entry["arguments"] for entry in entries if entry["file"].endswith(".cu")}
    return {path: command for path, command in commands.items() if path.parent == checkout / KERNEL_DIRECTORY}


def iter_seeded_sources(commands, options):
    """Yield the sources in a seeded order, without those that need a header which the checkout lacks."""
    sources = sorted(commands)
    random.Random(SEED).shuffle(sources)
    for source in sources[options.first :: options.step]:
        if preprocess_source(commands[source]) is not None:
            yield source


def preprocess_source(command):
    result = subprocess.run([*(item for item in command if item != "-c"), "-E"], capture_output=True, text=True)
    return result.stdout if result.returncode == 0 else None


def insert_markers(text, markers_by_offset):
    """Return `text` with an assembly comment at each offset, which is valid and survives in host and device code."""
    for offset, marker in sorted(markers_by_offset.items(), reverse=True):
        text = f'{text[:offset]} asm volatile("/* {marker} */");{text[offset:]}'
    return text


def select_edit_offset(source, command):
    """Return the start of a seeded device function or lambda that the preprocessor keeps, or None."""
    original = source.read_text()
    markers = {match.end(): f"offset {match.end()}" for match in DEVICE_BODY_START.finditer(original)}
    try:
        source.write_text(insert_markers(original, markers))
        preprocessed = preprocess_source(command) or ""
    finally:
        source.write_text(original)
    offsets = [offset for offset, marker in markers.items() if f"/* {marker} */" in preprocessed]
    return random.Random(SEED).choice(offsets) if offsets else None


def compute_critical_path(stage_log, wall_seconds):
    """Return the time with a core for each stage: the longest chain of stages, and everything outside the stages."""
    rows = [line.split("\t") for line in stage_log.read_text().splitlines()]
    longest = defaultdict(float)
    for program, output_name, _, _, cpu_seconds in rows:
        stage = {".ii": "preprocessor", ".o": "host"}.get(Path(output_name).suffix, program)
        longest[stage] = max(longest[stage], float(cpu_seconds))
    device_seconds = longest["cicc"] + longest["ptxas"] + longest["fatbinary"]
    chain_seconds = longest["preprocessor"] + max(longest["cudafe++"] + longest["host"], device_seconds)
    stage_seconds = max(float(row[3]) for row in rows) - min(float(row[2]) for row in rows)
    return wall_seconds - stage_seconds + chain_seconds


def measure_edit(checkout, source, offset, scratch):
    """Return the seconds until a repeated edit is loaded, and their critical path."""
    original = source.read_text()
    stage_log = scratch / "stages.tsv"
    try:
        for _ in range(WARM_UP_EDIT_COUNT + 1):
            stage_log.write_text("")
            source.write_text(insert_markers(original, {offset: f"edit {time.time_ns()}"}))
            command = [*FORGE, "run", "python", "-c", "import torch"]
            wall_seconds = run_timed(command, checkout, FORGE_CUDA_STAGE_LOG=str(stage_log)).wall
    finally:
        source.write_text(original)
    return wall_seconds, compute_critical_path(stage_log, wall_seconds)


def compare_edits(checkout, options, scratch):
    commands = read_cuda_commands(checkout, options.preset)
    offsets = {}
    for source in iter_seeded_sources(commands, options):
        offset = select_edit_offset(source, commands[source])
        if offset is not None:
            offsets[source] = offset
        if len(offsets) == (options.sample or 10):
            break
    plain_seconds = {source: run_timed([*commands[source], "-o", "plain.o"], scratch).wall for source in offsets}
    for preset, target_ratio in ((options.preset, 1.8), (f"{options.preset}-dev", 4)):
        run_timed([*FORGE, "configure", "--preset", preset], checkout)
        ratios, critical_ratios = [], []
        for source, offset in offsets.items():
            seconds, critical_seconds = measure_edit(checkout, source, offset, scratch)
            ratios.append(plain_seconds[source] / seconds)
            critical_ratios.append(plain_seconds[source] / critical_seconds)
            times = f"nvcc {plain_seconds[source]:.1f} s, forge {seconds:.1f} s, critical path {critical_seconds:.1f} s"
            print(f"{preset} {source.name}: {times}", flush=True)
        print_result(
            f"A repeated edit of device code under {preset}, median of {len(offsets)} files",
            f"{target_ratio} times sooner than plain nvcc",
            f"{statistics.median(ratios):.2f} times; on 16 cores {statistics.median(critical_ratios):.2f} times",
        )


def normalize_kernel_name(name):
    """Return `name` without the module ID in its anonymous namespaces, which differs between two runs of nvcc."""
    while match := MODULE_NAME.search(name):
        length = int(match[1][-2:])
        if length < len(match[2]):
            length = int(match[1])
        name = f"{name[: match.start(2) - len(str(length))]}@{name[match.start(2) + length :]}"
    return name


def read_kernel_code(nvcc, object_path):
    """Return the distinct machine codes of each kernel in `object_path`, which has one architecture."""
    cuobjdump = shutil.which("cuobjdump", path=Path(nvcc).parent) or "cuobjdump"
    code_by_kernel = defaultdict(set)
    with tempfile.TemporaryDirectory() as directory:
        run_timed([cuobjdump, "-xelf", "all", object_path], directory)
        for cubin in Path(directory).iterdir():
            elf_file = ElfFile(cubin)
            for name in re.findall(rb"\0\.text\.([^\0]+)", elf_file.read_section(".shstrtab")):
                code = elf_file.read_section(f".text.{name.decode()}")
                code_by_kernel[normalize_kernel_name(name.decode())].add(code)
    return code_by_kernel


def measure_cold_compiles(command, dev_command, scratch):
    """Compile one source with plain nvcc, in stages, and in stages under -dev, each with an empty cache."""
    with tempfile.TemporaryDirectory(dir=scratch) as directory:
        commands = {"plain": command, "staged": [*LAUNCHER, "--", *command], "dev": [*LAUNCHER, "--", *dev_command]}
        seconds = [run_timed([*item, "-o", f"{name}.o"], directory).cpu for name, item in commands.items()]
        expected, actual = (read_kernel_code(command[0], Path(directory, name)) for name in ("plain.o", "staged.o"))
    different_kernels = [name for name in sorted(expected.keys() | actual.keys()) if expected[name] != actual[name]]
    result = ColdResult(*seconds, len(expected), different_kernels)
    times = "nvcc {:.1f} s, staged {:.1f} s, -dev {:.1f} s".format(*seconds)
    kernels = f"{len(different_kernels)} of {result.kernel_count} kernels differ"
    print(f"{Path(command[-1]).name}: {times}; {kernels}", *different_kernels[:1], flush=True)
    return result


def compare_cold_compiles(checkout, options, scratch):
    dev_commands = read_cuda_commands(checkout, f"{options.preset}-dev")
    commands = read_cuda_commands(checkout, options.preset)
    sources = islice(iter_seeded_sources(commands, options), options.sample or 30)
    with ThreadPoolExecutor(options.jobs) as executor:
        futures = [
            executor.submit(measure_cold_compiles, commands[path], dev_commands[path], scratch) for path in sources
        ]
    results = [future.result() for future in futures]
    plain_seconds, staged_seconds, dev_seconds, kernel_count = (sum(result[i] for result in results) for i in range(4))
    print_result(
        f"CPU time of {len(results)} cold compiles under -dev",
        "0.5 of the default flags",
        f"{dev_seconds / plain_seconds:.2f} ({dev_seconds:.0f} s; nvcc {plain_seconds:.0f} s; "
        f"the default flags in stages {staged_seconds:.0f} s)",
    )
    different_count = sum(len(result.different_kernels) for result in results)
    print_result("Kernels whose SASS differs from plain nvcc's", "0", f"{different_count} of {kernel_count}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["edit", "cold"])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--preset", default="wheel-sm90", help="a wheel preset for one architecture, without -dev")
    parser.add_argument("--sample", type=int, help="the number of files (default: 10 for edit, 30 for cold)")
    parser.add_argument("--first", type=int, default=0, help="the index in the seeded order at which to start")
    parser.add_argument("--step", type=int, default=1, help="take every STEP-th file, to share them among checkouts")
    parser.add_argument("--jobs", type=int, default=1, help="the number of files that `cold` compiles at once")
    options = parser.parse_args()
    compare = {"edit": compare_edits, "cold": compare_cold_compiles}[options.case]
    with tempfile.TemporaryDirectory() as scratch:
        compare(options.checkout.resolve(), options, Path(scratch))


if __name__ == "__main__":
    main()
