"""Real worker processes and run-time compilers, on a released wheel.

FORGE_REAL_TREE is the checkout, which is copied. FORGE_WHEEL_PYTHON has its wheel. The `thorough` tests need a
current release, with pytest and pytest-xdist.
"""

import pytest
from real_tree import RealTree
from support import write_file

pytestmark = pytest.mark.real_tree

PREFIX_HEADER = "torch/csrc/inductor/cpp_prefix.h"
COMPILE_SCRIPT = """
import torch
result = torch.compile(torch.maximum)(torch.tensor(1.0), torch.tensor(2.0)).item()
print(result, torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
"""
EXTENSION_SCRIPT = """
import ctypes, sys
from torch.utils.cpp_extension import load
load("probe", [sys.argv[1] + "/probe.cpp"], build_directory=sys.argv[1], is_python_module=False)
print(ctypes.CDLL(sys.argv[1] + "/probe.so").get_value())
"""
WORKER_SCRIPT = """
import torch

def test_edit():
    assert torch.lerp(torch.zeros(1), torch.ones(1), 0.25).item() == 0.75

def test_edit_in_second_worker():
    test_edit()

if __name__ == "__main__":
    test_edit()
    print("ran the edit", flush=True)
"""


@pytest.fixture(scope="module")
def tree(host_environment, tmp_path_factory):
    with RealTree.create_copy(host_environment, tmp_path_factory.mktemp("children") / "pytorch") as tree:
        tree.configure("wheel-dev", "--cuda", "off")
        yield tree


@pytest.mark.thorough
def test_inductor_misses_after_a_header_edit_and_hits_otherwise(tree, tmp_path):
    def compile_maximum():
        variables = {"TMPDIR": tmp_path, "TORCHINDUCTOR_COMPILE_THREADS": 1}
        return tree.run_forge("run", "python", "-c", COMPILE_SCRIPT, **variables).stdout.split()

    assert compile_maximum() == ["2.0", "0"]
    tree.replace_text(PREFIX_HEADER, "  return a > b ? a : b;\n}", "  return a < b ? a : b;\n}")
    assert compile_maximum() == ["1.0", "0"]
    tree.run_git("checkout", PREFIX_HEADER)
    assert compile_maximum() == ["2.0", "1"]


def test_extension_in_its_own_directory_is_rebuilt_after_a_header_edit(tree, tmp_path):
    header = "c10/util/Unroll.h"
    source = f"""#include <{header}>
#ifndef PROBE_VALUE
#define PROBE_VALUE 1
#endif
extern "C" int get_value() {{ return PROBE_VALUE; }}
"""
    write_file(tmp_path / "probe.cpp", source)
    assert tree.run_forge("run", "python", "-c", EXTENSION_SCRIPT, tmp_path).stdout == "1\n"
    tree.replace_text(header, "#pragma once", "#pragma once\n#define PROBE_VALUE 2")
    assert tree.run_forge("run", "python", "-c", EXTENSION_SCRIPT, tmp_path).stdout == "2\n"
    tree.run_git("checkout", header)


@pytest.mark.thorough
def test_xdist_and_torchrun_workers_run_the_edit(tree, tmp_path):
    tree.replace_text(
        "aten/src/ATen/native/Lerp.cpp",
        "lerp_kernel_scalar_weight(device_type(), *this, weight);",
        "lerp_kernel_scalar_weight(device_type(), *this, 1 - weight.toDouble());",
    )
    script = write_file(tmp_path / "test_workers.py", WORKER_SCRIPT)
    without_pythonpath = ("run", "env", "-u", "PYTHONPATH")
    assert "2 passed" in tree.run_forge(*without_pythonpath, "pytest", "-n", "2", script).stdout
    torchrun = ("torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    result = tree.run_forge(*without_pythonpath, *torchrun, "--local-addr=127.0.0.1", script)
    assert result.stdout.count("ran the edit") == 2
