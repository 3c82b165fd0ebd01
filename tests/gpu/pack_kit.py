"""Packs a Python interpreter with forge's dependencies and pytest, for a GPU machine that has no network.

usage: pack_kit.py ARCHIVE
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

from torchforge.provision import conda
from torchforge.provision.channel import find_channel

MAX_ARCHIVE_BYTES = 50 * 2**20
# The GPU machine has its own CMake, and the tests neither install a toolchain nor pack a wheel.
UNUSED_REQUIREMENTS = {"cmake", "patchelf", "py-rattler"}
UNUSED_FILES = (
    *(
        "conda-meta",
        "include/openssl",
        "include/unicode",
        "share",
        "x86_64-*",
        "aarch64-*",
        "lib/*.a",
        "lib/libpython*",
        "lib/libicu*",
        "lib/icu",
    ),
    *("lib/*tcl*", "lib/*tk*", "lib/*sqlite*", "lib/python3.*/config-*", "lib/python3.*/idlelib", "**/__pycache__"),
    *("lib/libstdc++*", "lib/python3.*/ensurepip"),
)


def install_interpreter(prefix):
    channel = find_channel(os.environ)
    packages = conda.create_solver(channel)(["python {}.{}.* *_cp{}{}".format(*sys.version_info[:2] * 2)], ())
    conda.install_packages(channel, packages, prefix, show_progress=False)


def install_requirements(prefix):
    pyproject = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    requirements = pyproject["project"]["dependencies"]
    used = [line for line in requirements if Requirement(line).name not in UNUSED_REQUIREMENTS]
    pip = [sys.executable, "-m", "pip", "--python", prefix / "bin/python3", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, "--root-user-action=ignore", *used, "pytest", "pytest-xdist"], check=True)


def remove_unused_files(prefix):
    for pattern in UNUSED_FILES:
        for path in list(prefix.glob(pattern)):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)


def main(archive):
    with tempfile.TemporaryDirectory() as directory:
        prefix = Path(directory, "python")
        install_interpreter(prefix)
        install_requirements(prefix)
        remove_unused_files(prefix)
        archive.parent.mkdir(exist_ok=True)
        with tarfile.open(archive, "w:xz", preset=1) as packed:
            packed.add(prefix, ".")
    if archive.stat().st_size > MAX_ARCHIVE_BYTES:
        sys.exit(f"{archive} has {archive.stat().st_size} bytes, and the limit is {MAX_ARCHIVE_BYTES}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
