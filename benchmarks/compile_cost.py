"""What narrowing one CUDA kernel to one architecture and one dtype saves. No cache is used.

    python benchmarks/compile_cost.py CHECKOUT    # configured with cu121-sm90

Give it a checkout that it may reconfigure, in the shell whose settings that checkout needs.
"""

import argparse
from pathlib import Path

from measure import FORGE, print_result, read_compile_commands, run_forge_json, run_timed

CUDA_KERNEL = "aten/src/ATen/native/cuda/ActivationSiluKernel.cu"
# What PyTorch 2.6 builds for with CUDA 12.1 when it finds no GPU.
NO_GPU_ARCHITECTURES = ("50", "80", "86", "89", "90", "90a")


def measure_cuda_kernel(tree):
    build_dir = run_forge_json(tree, "status")["build_dir"]
    build = [*FORGE, "build", "--compile-only", CUDA_KERNEL]
    run_timed([*build, "--reset-files"], tree)
    command = read_compile_commands(build_dir)[str(tree / CUDA_KERNEL)]
    index = command.index("-gencode")
    command[index : index + 2] = [f"-gencode=arch=compute_{code},code=sm_{code}" for code in NO_GPU_ARCHITECTURES]
    run_timed([*build, "--dtypes", "float"], tree)
    (tree / CUDA_KERNEL).touch()
    narrowed, baseline = run_timed(build, tree, CCACHE_DISABLE="1"), run_timed(command, build_dir)
    result = f"{baseline.wall / narrowed.wall:.1f} times ({narrowed.wall:.1f} s, {baseline.wall:.1f} s)"
    print_result(
        "One CUDA kernel, sm_90 and float",
        "4 times faster",
        f"{result}; {baseline.cpu / narrowed.cpu:.1f} times in CPU time",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    measure_cuda_kernel(parser.parse_args().checkout.resolve())
