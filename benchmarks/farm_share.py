"""How much of a real C++ and a real CUDA compile stays on this machine when a farm takes it, in CPU time.

    python benchmarks/farm_share.py CHECKOUT --preset cu121-sm90 --python EXE    # as root, which a worker needs

It reconfigures the checkout for a scheduler and a worker of its own on loopback.
"""

import argparse
import contextlib
import os
import secrets
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
from measure import (
    FORGE,
    measure_interleaved,
    print_result,
    read_compile_commands,
    read_launcher_commands,
    run_forge_json,
    run_timed,
)

SOURCES = ("aten/src/ATen/native/TensorShape.cpp", "aten/src/ATen/native/cuda/ActivationSiluKernel.cu")
PORT, ROUNDS, WORKERS = 10699, 2, (4, 16, 64)


@contextlib.contextmanager
def run_farm(directory):
    with contextlib.ExitStack() as stack:
        services = []
        for arguments in (["scheduler", "--listen", str(PORT)], ["worker", f"127.0.0.1:{PORT}"]):
            services.append(subprocess.Popen([*FORGE, "-q", "farm", *arguments, "--dir", directory]))
            stack.callback(services[-1].wait)
            stack.callback(services[-1].terminate)
            time.sleep(3)
        yield


def find_sccache_server(directory):
    processes = psutil.process_iter(["environ"])
    return next(p for p in processes if (p.info["environ"] or {}).get("SCCACHE_SERVER_UDS", "").startswith(directory))


def get_cpu_seconds(process):
    return sum(process.cpu_times()[:4])


def measure_source(build_dir, source, server):
    """The compile alone, and what this machine spends on it when a worker takes it."""
    plain, launched = read_compile_commands(build_dir)[source], read_launcher_commands(build_dir)[source]

    def through_the_farm():
        before = get_cpu_seconds(server)
        return run_timed(launched, build_dir, CCACHE_RECACHE="1").cpu + get_cpu_seconds(server) - before

    return measure_interleaved(ROUNDS, lambda: run_timed(plain, build_dir).cpu, through_the_farm)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    arguments, flags = parser.parse_known_args()
    tree = arguments.checkout.resolve()
    with tempfile.TemporaryDirectory(prefix="forge-", dir="/tmp") as directory:
        os.environ.update(XDG_RUNTIME_DIR=directory, XDG_CONFIG_HOME=directory, FORGE_FARM_TOKEN=secrets.token_hex())
        with run_farm(directory):
            flags += ["--farm", f"127.0.0.1:{PORT}", "-D", "FORGE_FARM_PATIENCE=3600"]
            build_dir = run_forge_json(tree, "configure", *flags)["build_dir"]
            # This also sends the compilers, which happens once for each worker.
            print(
                run_timed([*FORGE, "build", "--compile-only", *SOURCES], tree, CCACHE_RECACHE="1").output.splitlines()[
                    -1
                ]
            )
            server = find_sccache_server(directory)
            for source in SOURCES:
                local_seconds, client_seconds = measure_source(build_dir, str(tree / source), server)
                gains = ", ".join(f"{min(count, local_seconds / client_seconds):.1f} with {count}" for count in WORKERS)
                result = (
                    f"{client_seconds / local_seconds:.1%} stays here ({client_seconds:.1f} s of {local_seconds:.1f} s)"
                )
                print_result(source, "none", f"{result}; estimated speed-up {gains} workers like this machine")
            server.kill()


if __name__ == "__main__":
    main()
