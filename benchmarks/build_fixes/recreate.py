"""Compile the failing file at a fix's parent: `python benchmarks/build_fixes/recreate.py CLONE COMMIT NAME=PATH...`.

This prints the compiler's output for the `command` of COMMIT in `commits.toml`. Each NAME=PATH fills a placeholder of
that command; README.md lists them.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from torchforge.tools import git

SOURCE_DIRECTORIES = ("aten/src", "c10", "caffe2", "torch/csrc", "torch/headeronly", "torch/nativert")
COMMON_FLAGS = ("-fsyntax-only", "-I.", "-Iaten/src", "-Itorch/csrc/api/include", "-DFMT_HEADER_ONLY")


def read_commits() -> dict[str, dict]:
    return tomllib.loads(Path(__file__).with_name("commits.toml").read_text(encoding="utf-8"))


def compile_at_revision(clone: Path, revision: str, command: list[str]) -> str:
    """Return the diagnostics of `command`, which runs in a temporary copy of the C++ sources of `revision`."""
    with tempfile.TemporaryDirectory() as directory:
        existing_paths = git.check_output(clone, "ls-tree", "--name-only", revision, *SOURCE_DIRECTORIES).split()
        archive = f"{directory}/sources.tar"
        git.check_output(clone, "archive", f"--output={archive}", revision, *existing_paths, ":(glob)torch/*.h")
        subprocess.run(["tar", "-xf", archive], cwd=directory, check=True)
        arguments = [command[0], *COMMON_FLAGS, *command[1:]]
        return subprocess.run(arguments, cwd=directory, capture_output=True, text=True, check=False).stderr


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=Path)
    parser.add_argument("commit")
    parser.add_argument("paths", nargs="*", metavar="NAME=PATH")
    options = parser.parse_args()
    paths = dict(assignment.split("=", 1) for assignment in options.paths)
    command = [word.format(**paths) for word in shlex.split(read_commits()[options.commit]["command"])]
    sys.stdout.write(compile_at_revision(options.clone, f"{options.commit}^", command))
