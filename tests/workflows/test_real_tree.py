"""bench, bisect, debug and inspect on PyTorch's own sources, overlaid on the official wheel.

FORGE_REAL_TREE is the checkout, which is copied once for all these tests. FORGE_WHEEL_PYTHON has its wheel installed.
CUDA_HOME enables the CUDA test. Run pytest with -s to see the output of the commands.
"""

import json
import os
import re
import shutil

import pytest
from real_tree import RealTree
from support import write_file

pytestmark = pytest.mark.real_tree

POLAR_KERNEL = "aten/src/ATen/native/cpu/ComplexKernel.cpp"
POLAR_CUDA_KERNEL = "aten/src/ATen/native/cuda/ComplexKernel.cu"
RENORM_KERNEL = "aten/src/ATen/native/cpu/RenormKernel.cpp"
POLAR_BENCHMARK_OPTIONS = ("-c", "torch.polar(a, b)", "--setup", "a, b = torch.rand(2, 10000)")
RENORM_CHECK_SCRIPT = "import torch\n\nassert torch.renorm(torch.full((1, 1), 4.0), 2, 0, 2.0).item() < 2.1\n"
POLAR_RETURN = "return c10::complex<scalar_t>(a * std::cos"
POLAR_LAMBDA = f"[=](scalar_t a, scalar_t b) -> c10::complex<scalar_t> {{\n      {POLAR_RETURN}"
POLAR_LOOP = f"    cpu_kernel(iter, {POLAR_LAMBDA}"
# This computes the first fifth of the elements twice.
SLOWER_POLAR_LOOP = f"""    TensorIterator repeated(iter);
    repeated.narrow(0, 0, iter.shape()[0] / 5);
    for (auto* part : {{&iter, &repeated}}) cpu_kernel(*part, {POLAR_LAMBDA}"""
SPILLING_STATEMENTS = """scalar_t v[72] = {a};
#pragma unroll
for (int i = 1; i < 72; ++i) v[i] = v[i - 1] * b + a;
#pragma unroll
for (int i = 71; i; --i) b = b * b + v[i];
"""


@pytest.fixture(scope="module")
def shared_tree(host_environment, tmp_path_factory):
    with RealTree.create_copy(host_environment, tmp_path_factory.mktemp("workflows") / "pytorch") as tree:
        yield tree


@pytest.fixture
def tree(shared_tree):
    yield shared_tree
    shared_tree.run_git("reset", "-q", "--hard", shared_tree.release)
    (shared_tree.root / "repro.py").unlink(missing_ok=True)


def find_line_number(tree, path, text):
    return (tree.root / path).read_text().partition(text)[0].count("\n") + 1


def test_asan_reports_line_of_overflow(tree):
    tree.configure("wheel-dev-asan")
    overflow = "  static_cast<volatile float*>(iter.data_ptr(0))[iter.numel()] = 0;\n"
    tree.replace_text(RENORM_KERNEL, "  AT_DISPATCH_FLOATING_TYPES(", f"{overflow}  AT_DISPATCH_FLOATING_TYPES(")
    write_file(tree.root / "repro.py", RENORM_CHECK_SCRIPT)
    result = tree.run_forge_and_print("run", "python", "repro.py", check=False)
    assert result.returncode == 1
    line_number = find_line_number(tree, RENORM_KERNEL, overflow)
    assert re.search(rf"heap-buffer-overflow \S*{RENORM_KERNEL}:{line_number}\b", result.stderr)


@pytest.mark.thorough
def test_debug_stops_in_unmodified_kernel(tree):
    tree.configure("wheel-dev")
    write_file(tree.root / "repro.py", RENORM_CHECK_SCRIPT)
    requested_location = f"RenormKernel.cpp:{find_line_number(tree, RENORM_KERNEL, 'return (norm')}"
    macro_location = f"RenormKernel.cpp:{find_line_number(tree, RENORM_KERNEL, 'AT_DISPATCH_')}"
    gdb_options = ("--ex", "print maxnorm", "--ex", "help torch-tensor-repr")
    stdout = tree.run_forge_and_print(
        "debug", "--batch", "-b", requested_location, *gdb_options, "python", "repro.py"
    ).stdout
    assert re.search(rf"Breakpoint 1(\.\d+)?, .*{macro_location}", stdout)
    assert "$1 = 2" in stdout
    assert "human readable representation" in stdout


@pytest.mark.thorough
def test_bench_finds_no_difference_for_comment(tree):
    tree.configure("wheel")
    tree.replace_text(POLAR_KERNEL, "void polar_kernel", "// A comment.\nvoid polar_kernel")
    run_count = int(os.environ.get("FORGE_BENCH_RUNS", "10"))
    cases = [tree.run_forge_json("bench", *POLAR_BENCHMARK_OPTIONS)["cases"][0] for _ in range(run_count)]
    print(*cases, sep="\n")
    assert sum(case["verdict"] == "no difference" for case in cases) >= 0.9 * run_count


@pytest.mark.thorough
def test_bench_detects_20_percent_slowdown(tree):
    tree.configure("wheel")
    tree.replace_text(POLAR_KERNEL, POLAR_LOOP, SLOWER_POLAR_LOOP)
    (case,) = json.loads(tree.run_forge_and_print("bench", "--json", *POLAR_BENCHMARK_OPTIONS).stdout)["cases"]
    assert case["verdict"] == "slower"


@pytest.mark.thorough
def test_bench_compares_results_of_operator_samples(tree):
    tree.configure("wheel")
    tree.replace_text(RENORM_KERNEL, "maxnorm_s / (norm + eps) :", "maxnorm_s / (norm + eps + 1) :")
    document = json.loads(tree.run_forge_and_print("bench", "--json", "--op", "renorm", "--dtypes", "float").stdout)
    assert len(document["cases"]) == 3
    assert document["agreement"]["different"] > 0


@pytest.mark.thorough
def test_bisect_finds_regression_despite_unbuildable_commit(tree):
    tree.configure("wheel-dev")
    edits_by_commit_number = {
        15: ("using vec_t", "usin vec_t"),
        16: ("usin vec_t", "using vec_t"),
        22: ("maxnorm_s / (norm + eps) :", "maxnorm_s / (eps + 1) :"),
    }
    for number in range(1, 31):
        if number in edits_by_commit_number:
            tree.replace_text(RENORM_KERNEL, *edits_by_commit_number[number])
        with (tree.root / "torch/nn/init.py").open("a") as file:
            file.write(f"# {number}\n")
        tree.run_git("commit", "-qam", f"Change {number}")
    write_file(tree.root / "repro.py", RENORM_CHECK_SCRIPT)
    result = tree.run_forge_and_print(
        "bisect", "--json", "--no-nightlies", tree.release, "HEAD", "--", "python", "repro.py"
    )
    document = json.loads(result.stdout)
    assert document["first_bad"] == tree.run_git("rev-parse", "HEAD~8").strip()
    assert [step["verdict"] for step in document["steps"]].count("skip") == 1


@pytest.mark.thorough
def test_inspect_reports_register_spill(tree, host_environment):
    if not host_environment.get("CUDA_HOME"):
        pytest.skip("CUDA_HOME is not set")
    tree.configure("wheel-sm90", "--cuda", host_environment["CUDA_HOME"])
    tree.replace_text(POLAR_CUDA_KERNEL, POLAR_RETURN, SPILLING_STATEMENTS + POLAR_RETURN)
    tree.run_forge_and_print("inspect", POLAR_CUDA_KERNEL)
    kernels = tree.run_forge_json("inspect", POLAR_CUDA_KERNEL)["kernels"]
    spilling_names = [
        kernel["name"] for kernel in kernels if kernel["after"]["spill_stores"] > kernel["before"]["spill_stores"]
    ]
    assert spilling_names
    assert all("polar_kernel_cuda" in name for name in spilling_names)
    if shutil.which("nvdisasm"):
        worst_kernel = max(kernels, key=lambda kernel: kernel["after"]["spill_stores"])
        sass = tree.run_forge("inspect", POLAR_CUDA_KERNEL, "--sass", "-k", str(worst_kernel["number"])).stdout
        print(sass[:1500])
        assert " STL" in sass
