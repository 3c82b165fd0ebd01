"""Time and memory of log diagnosis on large logs: `python benchmarks/explain.py [--megabytes 25 100] [SHAPE]...`.

Each log is generated, ends in one known fault, and is read by a fresh process. Exits 1 when the fault is missed or
a limit (10 s of CPU for 100 MB, 200 MB of memory) is passed.
"""

import argparse
import base64
import gzip
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

FAULT = "\nFAILED: lib/libtorch_cpu.so\n/usr/bin/ld: final link failed: No space left on device\n"
FLAGS = "-DUSE_CUDA -DUSE_NCCL -Werror=format -Wno-error=pedantic -I/src/pt/third_party/cudnn_frontend/include "
SECONDS_PER_MEGABYTE = 0.1
MEMORY_LIMIT_MB = 200


def create_build_output(step: int) -> str:
    source = f"/src/pt/aten/src/ATen/native/Op{step}.cpp"
    text = f"[{step}/7000] Building CXX object caffe2/CMakeFiles/torch_cpu.dir{source}.o\n"
    if step % 10 == 0:
        text += f"/usr/bin/c++ {FLAGS * 30}-c {source}\n"
    if step % 4 == 0:
        text += f"{source}:{step}:7: warning: unused variable \u2018error\u2019 [-Wunused-variable]\n"
        text += f"  {step} |   int error = 0;\n      |       ^~~~~\n-- Could NOT find MPI (missing: MPI_C)\n"
    return text


def create_error_output(step: int) -> str:
    return (
        f"FAILED: op{step}.o\nop{step}.cpp:9:3: error: 'name{step}' was not declared in this scope\n"
        f"/usr/bin/ld: op{step}.cpp:(.text+0x1c): undefined reference to `at::native::op{step}(at::Tensor const&)'\n"
    )


def create_ci_output(step: int) -> str:
    lines = create_build_output(step).splitlines()
    return "".join(f"2025-03-01T10:00:00.1234567Z #9 81.20 \x1b[1m{line}\x1b[0m\r\n" for line in lines)


SHAPES: dict[str, Callable[[int], str]] = {
    "build": create_build_output,
    "one-line": lambda step: create_build_output(step).replace("\n", " "),
    "ci-colour": create_ci_output,
    "all-errors": create_error_output,
    "short-lines": lambda step: "a\n" * 100,
    "one-word": lambda step: "error" * 100,
    "base64": lambda step: base64.b64encode(random.Random(step).randbytes(300)).decode(),
    "utf-16": create_build_output,
    "gzip": create_build_output,
}


def write_log(path: Path, shape: str, megabytes: int) -> None:
    encoding = "utf-16-le" if shape == "utf-16" else "utf-8"
    block = "".join(map(SHAPES[shape], range(4000))).encode(encoding)
    fault = FAULT.replace("\n", " ") if shape.startswith("one-") else FAULT
    with gzip.open(path, "wb", compresslevel=1) if shape == "gzip" else path.open("wb") as file:
        file.write("\ufeff".encode(encoding))
        for start in range(0, megabytes * 10**6, len(block)):
            file.write(block[: megabytes * 10**6 - start])
        file.write(fault.encode(encoding))


def read_log(path: str) -> None:
    """Runs in the child process. The times include importing forge and loading the records."""
    started = time.perf_counter()
    from torchforge.common.errors import ForgeError
    from torchforge.diagnose.explain import explain_stream

    try:
        with open(path, "rb") as file:
            kind = explain_stream(file)[0].kind
    except ForgeError as error:
        kind = error.findings[0].kind
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps([kind, time.perf_counter() - started, time.process_time(), memory]))


def measure_log(path: Path, shape: str, megabytes: int, expected: str) -> bool:
    output = subprocess.run([sys.executable, __file__, "--read", path], check=True, stdout=subprocess.PIPE).stdout
    kind, wall, cpu, memory = json.loads(output)
    passed = kind == expected and cpu < max(1, SECONDS_PER_MEGABYTE * megabytes) and memory < MEMORY_LIMIT_MB
    print(f"| {shape} | {megabytes} | {cpu:.2f} | {wall:.2f} | {memory:.0f} | {kind} |{'' if passed else ' FAILED'}")
    return bool(passed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--megabytes", type=int, nargs="+", default=[25, 100])
    parser.add_argument("--read", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.read:
        read_log(options.read)
        return 0
    print("| Log | MB | CPU s | Wall s | Peak MB | First finding |\n|---|---|---|---|---|---|")
    results = []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "log")
        for shape in options.shapes or SHAPES:
            for megabytes in options.megabytes:
                write_log(path, shape, megabytes)
                results.append(measure_log(path, shape, megabytes, "disk-full"))
        largest = max(options.megabytes)
        with path.open("wb") as file:
            for seed in range(largest):
                file.write(random.Random(seed).randbytes(10**6))
        results.append(measure_log(path, "binary", largest, "not-a-log"))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
