"""Overlays upstream's CUDA commits and PyTorch's own kernels on the installed wheel, and runs them on the GPU.

FORGE_GPU_TREE names a clone with HEAD at the wheel's commit. It is only read. The commits apply to v2.11.0.
"""

import json
import os
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import pytest
from real_tree import get_required_path
from support import FORGE, ExampleProject, run_command

pytestmark = pytest.mark.gpu
CUDA_DIRECTORY = "aten/src/ATen/native/cuda"
TEST_PATHS = ("test", "torch/testing")


class Replay(NamedTuple):
    commit: str
    test_file: str
    keyword: str
    cuda_sources: tuple[str, ...]
    """The base names of the `.cu` files that the overlay must contain."""
    failure_before: str = ""
    """Text in the failure of the tests without the commit's code. It is empty if they pass on this wheel."""
    prerequisite: tuple[str, ...] = ()
    """An earlier commit, and the paths of it that `commit` needs in order to compile."""


REPLAYS = (
    Replay("07e16a3ca5", "test_nn.py", "test_pdist_inf_nan_propagation", ("DistanceKernel.cu",), "Expected NaN"),
    Replay(
        "045af415dd",
        "test_sparse.py",
        "test_bmm_coo_row_index_alignment_cuda",
        ("Indexing.cu", "SparseCUDATensorMath.cu"),
        "1 failed",
    ),
    Replay(
        "2701fa9a09",
        "test_foreach.py",
        "foreach_clone and cuda_float32",
        ("ForeachUnaryOp.cu",),
        "_foreach_clone",
    ),
    # These two are optimisations.
    Replay("3890fd6247", "test_nn.py", "test_upsamplingBicubic2d_many_channels_cuda", ("UpSampleBicubic2d.cu",)),
    Replay("7a7a10899a", "test_indexing.py", "test_index_add_large_index_vectorized_path_cuda", ("Indexing.cu",)),
    # The bug affects only sm_100.
    Replay("c7e314f42b", "test_unary_ufuncs.py", "conversion_subnormals_cuda", ("Copy.cu",)),
    # The bug came after v2.11.0, with the prerequisite. The rest of that commit recompiles every elementwise kernel.
    Replay(
        "25908a74df",
        "test_cuda.py",
        "test_cuda_opaque_type",
        ("Copy.cu",),
        prerequisite=("dc1ffa9311", f"{CUDA_DIRECTORY}/Loops.cuh"),
    ),
)
BICUBIC_COMMIT = "3890fd6247"
BICUBIC_SOURCE = f"{CUDA_DIRECTORY}/UpSampleBicubic2d.cu"
BICUBIC_SETUP = "import torch; x = torch.rand(64, 768, 16, 16, device='cuda')"
BICUBIC_STATEMENT = "torch.nn.functional.interpolate(x, size=(6, 6), mode='bicubic')"
# They cover an elementwise kernel, block reductions, atomics, and launches with 1024 threads per block.
COMPARED_SOURCES = ("ActivationSiluKernel.cu", "DistanceKernel.cu", "UpSampleBicubic2d.cu", "layer_norm_kernel.cu")
COMPUTE_RESULTS_SCRIPT = """
import sys, torch
from torch.nn import functional
functions = {
    "silu": functional.silu,
    "pdist": lambda x: functional.pdist(x.flatten(1).to(torch.promote_types(x.dtype, torch.float32)), p=3),
    "bicubic": lambda x: functional.interpolate(x, size=(40, 40), mode="bicubic"),
    "layer_norm": lambda x: functional.layer_norm(x, x.shape[1:]),
}
results = {}
for name, function in functions.items():
    for dtype in torch.float16, torch.bfloat16, torch.float32, torch.float64:
        torch.manual_seed(0)
        x = torch.randn(8, 3, 32, 32).to("cuda", dtype).requires_grad_()
        y = function(x)
        results[f"{name} {dtype}"] = y.detach().cpu()
        # The gradient of bicubic uses atomics, so it is not deterministic.
        if name != "bicubic":
            results[f"{name} {dtype} gradient"] = torch.autograd.grad(y, x, torch.randn(y.shape).to(y))[0].cpu()
torch.save(results, sys.argv[1])
"""
COMPARE_RESULTS_SCRIPT = """
import json, sys, torch
actual, expected = map(torch.load, sys.argv[1:])
torch.testing.assert_close(actual, expected)
print(json.dumps([name for name in expected if not torch.equal(actual[name], expected[name])]))
"""


class WheelCheckout(ExampleProject):
    """A private clone of `upstream` that appends forge's output to `log_file` while forge runs."""

    def __init__(self, root, python, upstream, log_file):
        super().__init__(root, python)
        self.upstream = upstream
        self.log_file = log_file

    def run_logged(self, *arguments, check=True, **variables):
        """Run forge, and return a result whose `stdout` has both streams."""
        start_time = time.monotonic()
        command = [*FORGE, *map(str, arguments)]
        with self.log_file.open("a+", buffering=1) as log:
            log.write(f"$ forge {' '.join(map(str, arguments))}\n")
            offset = log.tell()
            environment = self.get_environment(**variables)
            result = subprocess.run(command, cwd=self.root, env=environment, stdout=log, stderr=subprocess.STDOUT)
            log.seek(offset)
            result.stdout = log.read()
            log.write(f"exit status {result.returncode} after {time.monotonic() - start_time:.0f} s\n\n")
        assert not check or result.returncode == 0, result.stdout
        return result

    def configure(self, preset):
        """Configure `preset`, and return the kinds of the findings."""
        plan = self.run_forge_json("configure", "--preset", preset, "--python", self.python, "--base", "HEAD")
        assert plan["dependencies"]["cuda"], plan["findings"]
        return {finding["kind"] for finding in plan["findings"]}

    def apply_commit(self, commit, *pathspecs):
        """Apply the part of upstream's `commit` that matches `pathspecs` to the working tree."""
        if run_command("git", "cat-file", "-e", f"{commit}^", cwd=self.upstream, check=False).returncode:
            pytest.skip(f"{self.upstream} lacks the commit {commit}")
        patch = run_command(
            "git", "diff-tree", "-p", "--binary", f"{commit}^", commit, "--", *pathspecs, cwd=self.upstream
        )
        if run_command("git", "apply", cwd=self.root, input=patch.stdout, check=False).returncode:
            pytest.skip(f"{commit} does not apply to HEAD of {self.upstream}")

    def build_cuda_sources(self):
        """Build, and return the base names of the `.cu` files in the overlay."""
        self.run_logged("build")
        sources = self.run_forge_json("status")["overlay"]["sources"]
        return {Path(source).name for source in sources if source.endswith(".cu")}


@pytest.fixture
def checkout(torch, tmp_path, request):
    upstream = get_required_path(os.environ, "FORGE_GPU_TREE")
    root = tmp_path.resolve() / "pytorch"
    run_command("git", "clone", "--quiet", "--shared", upstream, root)
    log_directory = Path(os.environ.get("FORGE_GPU_LOG_DIRECTORY", tmp_path))
    log_directory.mkdir(parents=True, exist_ok=True)
    checkout = WheelCheckout(root, torch.python, upstream, log_directory / f"{request.node.name}.log")
    checkout.configure(torch.wheel_preset)
    return checkout


@pytest.mark.parametrize("replay", REPLAYS, ids=lambda replay: replay.commit)
def test_upstream_commit_passes_its_tests(torch, checkout, replay):
    test_arguments = ("test", f"test/{replay.test_file}", "-k", replay.keyword)
    checkout.apply_commit(replay.commit, *TEST_PATHS)
    before = checkout.run_logged(*test_arguments, check=False)

    if replay.prerequisite:
        checkout.apply_commit(*replay.prerequisite)
    checkout.apply_commit(replay.commit, *(f":(exclude){path}" for path in TEST_PATHS))
    assert checkout.build_cuda_sources() >= set(replay.cuda_sources)
    torch.skip_without_gpu()
    assert " passed" in checkout.run_logged(*test_arguments).stdout
    if replay.failure_before:
        assert before.returncode != 0
        assert replay.failure_before in before.stdout
    else:
        assert before.returncode == 0, before.stdout


def test_bench_measures_upstream_speedup(torch, checkout):
    checkout.apply_commit(BICUBIC_COMMIT, BICUBIC_SOURCE)
    torch.skip_without_gpu()
    output = checkout.run_logged("bench", "--against", "HEAD", "--setup", BICUBIC_SETUP, "-c", BICUBIC_STATEMENT).stdout
    assert "| faster" in output


def test_compute_sanitizer_reports_line_of_invalid_write(torch, checkout):
    script = f"{BICUBIC_SETUP}; {BICUBIC_STATEMENT}; torch.cuda.synchronize()"
    arguments = ("run", "compute-sanitizer", "--error-exitcode=99", "--print-limit=1", "python", "-c", script)
    checkout.apply_commit(BICUBIC_COMMIT, BICUBIC_SOURCE)
    assert checkout.build_cuda_sources() == {Path(BICUBIC_SOURCE).name}
    torch.skip_without_gpu()
    # The caching allocator would hide an access beyond the end of a tensor.
    assert "ERROR SUMMARY: 0 errors" in checkout.run_logged(*arguments, PYTORCH_NO_CUDA_MEMORY_CACHING=1).stdout

    checkout.replace_text(BICUBIC_SOURCE, "odata[n][c][output_y][output_x] =", "odata[n + 1][c][output_y][output_x] =")
    result = checkout.run_logged(*arguments, check=False, PYTORCH_NO_CUDA_MEMORY_CACHING=1)
    assert result.returncode != 0
    assert "Invalid __global__ write" in result.stdout
    assert "UpSampleBicubic2d.cu:" in result.stdout


@pytest.mark.parametrize("suffix", ["", "-dev"], ids=["release", "dev"])
def test_results_match_plain_nvcc(torch, checkout, tmp_path, suffix):
    """The wheel's own kernels are the reference, because plain nvcc compiled them from the same sources."""
    finding_kinds = checkout.configure(torch.wheel_preset + suffix)
    for name in COMPARED_SOURCES:
        with (checkout.root / CUDA_DIRECTORY / name).open("a") as source:
            source.write("// edited\n")
    assert checkout.build_cuda_sources() == set(COMPARED_SOURCES)
    torch.skip_without_gpu()
    actual_file, expected_file = tmp_path / "actual.pt", tmp_path / "expected.pt"
    run_command(torch.python, "-c", COMPUTE_RESULTS_SCRIPT, expected_file, cwd="/")
    checkout.run_logged("run", "python", "-c", COMPUTE_RESULTS_SCRIPT, actual_file)
    output = checkout.run_logged("run", "python", "-c", COMPARE_RESULTS_SCRIPT, actual_file, expected_file).stdout
    inexact_results = json.loads(output.splitlines()[-1])
    if not suffix and "toolkit-differs-from-wheel" not in finding_kinds:
        assert inexact_results == []
