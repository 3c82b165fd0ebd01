"""`forge inspect` on a source build of the example."""

import re

import pytest
from example_kernel import ADD_KERNEL, SUM_EXPRESSION

pytestmark = pytest.mark.slow

HEADER = "aten/src/ATen/Apply.h"
CUDA_SOURCE = "aten/src/ATen/native/cuda/BinaryKernels.cu"
# This keeps more values live than the launch bounds leave registers for.
SPILLING_BODY = """double v[32];
_Pragma("unroll") for (int i = 0; i < 32; ++i) v[i] = sqrt(left + i);
_Pragma("unroll") for (int i = 32; i--;) right = right * v[i] + v[31 - i];
return right;"""


def test_inspect_compares_cpu_kernel_after_header_change(dev_project):
    dev_project.replace_text(ADD_KERNEL, "#include", "#include <ATen/Apply.h>\n#include")
    dev_project.replace_text(ADD_KERNEL, SUM_EXPRESSION, "ADD(left[i], right[i])")
    dev_project.replace_text(HEADER, "namespace at {", "#define ADD(a, b) (a + b)\nnamespace at {")
    dev_project.commit_all()
    dev_project.replace_text(HEADER, "(a + b)", "(a / b + a * b + b / a)")
    document = dev_project.run_forge_json("inspect", ADD_KERNEL, "--asm", "-k", "add_kernel")
    (kernel,) = document["kernels"]
    assert kernel["after"]["code"] > kernel["before"]["code"]
    assert "div" in document["code"]


@pytest.mark.nvcc
def test_inspect_reports_spills_and_ptx_per_cuda_kernel(reconfigurable_project, real_toolkit):
    project = reconfigurable_project
    toolkit_root, base_preset = real_toolkit
    project.run_forge("configure", "--preset", f"{base_preset}-sm90", "--cuda", toolkit_root, "--cudnn", "off")
    project.replace_text(CUDA_SOURCE, "__global__", "__global__ __launch_bounds__(1024, 2)")
    project.replace_text(CUDA_SOURCE, "return left * right;", SPILLING_BODY)

    kernels = project.run_forge_json("inspect", CUDA_SOURCE)["kernels"]
    assert [kernel["name"] for kernel in kernels] == ["elementwise<Add>", "elementwise<Mul>"]
    assert [kernel["name"] for kernel in kernels if kernel["before"]["spill_stores"]] == []
    assert [kernel["name"] for kernel in kernels if kernel["after"]["spill_stores"]] == ["elementwise<Mul>"]

    ptx = project.run_forge("inspect", CUDA_SOURCE, "--ptx", "-k", "Add").stdout
    assert re.fullmatch(r"// elementwise<Add> \(sm_90\)\n.*\.entry kernel\(.*add\.f64.*\}\n", ptx, re.DOTALL)
    assert "sqrt" not in ptx
