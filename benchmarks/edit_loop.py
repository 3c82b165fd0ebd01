"""forge beside upstream's own editable install, on a checkout that `forge build` has built with the cpu-dev preset.

    python benchmarks/edit_loop.py CHECKOUT SCRATCH

Run it on an idle machine, in the shell that configured the checkout. The baseline is `pip install -e .` without build
isolation, in a clone in SCRATCH, with the same options, GCC at -O0 and GNU ld. To spare it a cold build, it borrows
every object but the edited kernel's from forge's build. Those have no headers for its ninja to check, which favours it.
"""

import argparse
import json
import os
import re
import shlex
import time
import tomllib
from pathlib import Path

from measure import FORGE, clone_checkout, measure_interleaved, print_result, run_forge_json, run_timed

KERNEL = "aten/src/ATen/native/cpu/LerpKernel.cpp"
COPY_OBJECT_LAUNCHER = """#!/bin/sh
for word; do case $last in -o) object=$word ;; -MF) depfile=$word ;; -c) source=$word ;; esac; last=$word; done
case $object in *{kernel}*) ;; *) cp {lender}/"$object" "$object" && echo "$object: $source" >"$depfile" && exit ;; esac
exec "$@" -O0
"""


class PipBaseline:
    def __init__(self, tree, status, scratch):
        self.root, self.python = clone_checkout(tree, scratch / "rival"), scratch / "rival-env/bin/python"
        preset_variables = json.loads((tree / ".forge/state.json").read_text())["variables"]
        # A submodule replaces the launcher with the first ccache that it finds, so the launcher takes that name.
        launcher = scratch / "rival-env/bin/ccache"
        cache = scratch / "same-options.cmake"
        if not self.python.exists():
            pyproject = tomllib.loads((self.root / "pyproject.toml").read_text())
            # The backend requires these even of nested submodules that the build does not use and forge did not fetch.
            for name in pyproject["project"].get("license-files", ()):
                (self.root / name).parent.mkdir(parents=True, exist_ok=True)
                (self.root / name).touch()
            run_timed([status["python"]["path"], "-m", "venv", scratch / "rival-env"], None)
            run_timed(
                [self.python, "-m", "pip", "install", "cmake", "ninja", *pyproject["build-system"]["requires"]], None
            )
            launcher.write_text(COPY_OBJECT_LAUNCHER.format(kernel=KERNEL, lender=shlex.quote(status["build_dir"])))
            launcher.chmod(0o755)
            unread_by_setup = (name for name in preset_variables if name.startswith(("CXX_", "MKL_", "INTEL_")))
            cache.write_text(
                "".join(f'set({name} "{preset_variables[name]}" CACHE STRING "")\n' for name in unread_by_setup)
            )
        linker_flags = os.environ.get("LDFLAGS", "")
        if openmp := preset_variables.get("FORGE_OPENMP"):
            # The borrowed objects were compiled by Clang, so they need its OpenMP runtime.
            linker_flags += f" -Wl,--no-as-needed {openmp} -Wl,-rpath,{os.path.dirname(openmp)}"
        roots = [library["root"] for library in status["dependencies"].values() if library]
        self.variables = {
            name: value for name, value in preset_variables.items() if name.startswith(("USE_", "BUILD_", "BLAS"))
        }
        self.variables |= dict.fromkeys(("CMAKE_C_COMPILER_LAUNCHER", "CMAKE_CXX_COMPILER_LAUNCHER"), str(launcher))
        self.variables |= {
            "CMAKE_PREFIX_PATH": os.pathsep.join([*roots, os.environ.get("CMAKE_PREFIX_PATH", "")]),
            "CMAKE_TOOLCHAIN_FILE": str(cache),
            "LDFLAGS": linker_flags,
            "PATH": f"{self.python.parent}:{os.defpath}",
        }

    def run_install(self):
        command = [self.python, "-m", "pip", "install", "--no-build-isolation", "--no-deps", "-v", "-e", "."]
        return run_timed(command, self.root, **self.variables).wall


def measure_with_edit(root, build):
    """The cost of a build after an edit that no cache has seen."""
    path = root / KERNEL
    original = path.read_text()
    try:
        path.write_text(f"{original}[[gnu::used]] static long edit = {time.time_ns()};\n")
        return build()
    finally:
        path.write_text(original)


def compare_no_op(tree, baseline, rounds):
    forge_seconds, pip_seconds = measure_interleaved(
        rounds, lambda: run_timed([*FORGE, "build"], tree).wall, baseline.run_install
    )
    print_result(
        "No-op",
        "50 times faster",
        f"{pip_seconds / forge_seconds:.1f} times ({forge_seconds:.2f} s, {pip_seconds:.2f} s)",
    )


def compare_kernel_edit(tree, baseline, rounds):
    forge_seconds, pip_seconds = measure_interleaved(
        rounds,
        lambda: measure_with_edit(tree, lambda: run_timed([*FORGE, "build"], tree).wall),
        lambda: measure_with_edit(baseline.root, baseline.run_install),
    )
    print_result(
        "One CPU kernel edited",
        "8 times faster",
        f"{pip_seconds / forge_seconds:.1f} times ({forge_seconds:.1f} s, {pip_seconds:.1f} s)",
    )
    run_timed([*FORGE, "build"], tree)


def measure_second_checkout(tree, status, scratch):
    second = clone_checkout(tree, scratch / "second")
    configure = [*FORGE, "configure", "--preset", status["preset"], "--python", status["python"]["path"]]
    run_timed([*FORGE, "clean", "--all"], second)
    run_timed(configure, second)
    cost = run_timed([*FORGE, "build", "--compile-only"], second)
    objects, hits = map(int, re.findall(r"(\d+) objects, (\d+) from the cache", cost.output)[-1])
    print_result(
        "Second checkout, warm cache", "98% hits", f"{hits / objects:.1%} ({hits} of {objects}), {cost.wall:.0f} s"
    )

    def measure_fresh_configure():
        run_timed([*configure, "--fresh"], second)
        log = (second / "build" / status["preset"] / "forge/configure.log").read_text()
        return sum(map(float, re.findall(r"(?:Configuring|Generating) done \(([0-9.]+)s\)", log)))

    cmake, forge_seconds = measure_interleaved(3, measure_fresh_configure, lambda: run_timed(configure, second).wall)
    print_result(
        "Configure, nothing changed",
        "under 1/20 of CMake's",
        f"1/{cmake / forge_seconds:.0f} ({forge_seconds:.2f} s, {cmake:.1f} s)",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--only", choices=["prepare", "rival", "second"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    tree, scratch = arguments.checkout.resolve(), arguments.scratch.resolve()
    scratch.mkdir(parents=True, exist_ok=True)
    run_timed([*FORGE, "build"], tree)
    status = run_forge_json(tree, "status")
    if arguments.only != "second":
        baseline = PipBaseline(tree, status, scratch)
        baseline.run_install()
        if arguments.only != "prepare":
            compare_no_op(tree, baseline, arguments.rounds)
            compare_kernel_edit(tree, baseline, arguments.rounds)
    if arguments.only in (None, "second"):
        measure_second_checkout(tree, status, scratch)


if __name__ == "__main__":
    main()
