"""Running and timing commands, for the benchmarks of a source build."""

import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from torchforge.tools.git_submodules import read_submodule_paths

FORGE = [str(Path(sys.executable).with_name("forge"))]


class CommandCost(NamedTuple):
    wall: float
    cpu: float
    megabytes: float
    """The peak of the largest process."""
    output: str


def run_timed(command, cwd, **variables):
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        child = subprocess.Popen(command, cwd=cwd, env=os.environ | variables, stdout=output, stderr=output)
        _, status, usage = os.wait4(child.pid, 0)
        wall = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        text = output.read()
    if child.returncode:
        sys.exit(f"{shlex.join(map(str, command))[:300]} failed:\n{text[-3000:]}")
    return CommandCost(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, text)


def measure_interleaved(rounds, *measurements):
    """The median seconds of each, taking turns so that a busy moment falls on all alike."""
    results = [[contestant() for contestant in measurements] for _ in range(rounds)]
    return [statistics.median(seconds) for seconds in zip(*results, strict=True)]


def run_forge_json(tree, *arguments):
    return json.loads(subprocess.run([*FORGE, *arguments, "--json"], cwd=tree, capture_output=True, check=True).stdout)


def read_compile_commands(build_dir):
    """By source file: the compiler's arguments, with the object sent nowhere."""
    entries = json.loads(Path(build_dir, "compile_commands.json").read_text())
    return {entry["file"]: discard_object_output(entry["command"]) for entry in entries}


def discard_object_output(command):
    arguments = shlex.split(command)
    arguments[arguments.index("-o") + 1] = os.devnull
    return arguments


def read_launcher_commands(build_dir):
    """By source file: what ninja runs, with the launcher."""
    listing = subprocess.run(["ninja", "-t", "compdb"], cwd=build_dir, capture_output=True, check=True).stdout
    return {
        entry["file"]: shlex.split(entry["command"]) for entry in json.loads(listing) if entry["output"].endswith(".o")
    }


def clone_checkout(tree, destination):
    """The tracked files, submodules included, in a repository of their own."""
    if not destination.exists():
        run_timed(["git", "clone", "-q", tree, destination], None)
        for submodule in read_submodule_paths(tree):
            if (tree / submodule).is_dir():
                run_timed(["cp", "-an", f"{tree / submodule}/.", destination / submodule], None)
        run_timed(["cp", "-an", f"{tree}/third_party/.", destination / "third_party"], None)
    return destination


def print_result(case, target, result):
    print(f"{case}\n    target: {target}\n    result: {result}", flush=True)
