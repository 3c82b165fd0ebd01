"""Tests that need a GPU and no checkout of PyTorch.

Where there is no GPU, each test runs up to its kernel launch and is then skipped.
"""

import os

import pytest
from support import ExampleProject, write_file

from torchforge.discovery.gpus import probe_gpus

pytestmark = pytest.mark.gpu
SILU = "aten/src/ATen/native/cuda/ActivationSiluKernel.cu"
CMAKE_LISTS = f"""cmake_minimum_required(VERSION 3.18)
project(Torch CXX C)
option(USE_CUDA "" ON)
include_directories(${{PROJECT_SOURCE_DIR}} ${{PROJECT_SOURCE_DIR}}/aten/src)
add_library(torch_cpu SHARED)
add_library(torch_cuda SHARED {SILU})
target_compile_definitions(torch_cuda PRIVATE AT_PER_OPERATOR_HEADERS)
"""
TEST_KERNEL = """
#define TORCH_ASSERT_NO_OPERATORS
#include <ATen/TensorIterator.h>
#include <ATen/native/Activation.h>
#include <c10/cuda/CUDAStream.h>

namespace at::native {
static __global__ void shift(float* results, const float* values) {
  results[threadIdx.x] = values[threadIdx.x] + 1.5f;
}

static void launch(TensorIteratorBase& iterator) {
  shift<<<1, iterator.numel(), 0, c10::cuda::getCurrentCUDAStream()>>>(
      static_cast<float*>(iterator.data_ptr(0)), static_cast<const float*>(iterator.data_ptr(1)));
}

REGISTER_DISPATCH(silu_stub, &launch);
}
"""
SILU_OF_ZEROS = "import torch; print(torch.nn.functional.silu(torch.zeros(2, device='cuda')).tolist())"


def test_probe_reports_same_gpus_as_torch(torch):
    probe = probe_gpus(os.environ)
    assert [[gpu.name, list(gpu.capability)] for gpu in probe.gpus] == torch.gpus
    torch.skip_without_gpu()
    assert (probe.source, probe.problem) == ("libcuda", "")
    assert probe.driver >= (400,)
    assert probe_gpus({**os.environ, "CUDA_VISIBLE_DEVICES": probe.gpus[-1].uuid}).gpus == probe.gpus[-1:]
    assert probe_gpus({**os.environ, "CUDA_VISIBLE_DEVICES": "999"}).gpus == ()


def test_example_kernels_compute_expected_values(torch, tmp_path):
    gpus = torch.gpus
    example = ExampleProject.from_example(tmp_path)
    plan = example.run_forge_json("configure", "--preset", "auto" if gpus else "auto-sm90", "--cudnn", "off")
    assert plan["cuda_arch_list"].split(";")[0].startswith("{}.{}".format(*min(c for _, c in gpus)) if gpus else "9.0")
    result = example.run_forge("test", "test/test_binary_ops.py", "-k", "cuda")
    assert ("2 passed" if gpus else "2 skipped") in result.stdout
    torch.skip_without_gpu()


def test_overlaid_cuda_kernel_runs(torch, tmp_path):
    """The checkout has the wheel's `__init__.py` and one kernel, so any release will do."""
    project = ExampleProject(tmp_path.resolve(), torch.python)
    files = {"CMakeLists.txt": CMAKE_LISTS, "version.txt": torch.version, "torch/csrc/stub.c": "", SILU: TEST_KERNEL}
    for name, text in {**files, "torch/__init__.py": (torch.directory / "__init__.py").read_text()}.items():
        write_file(project.root / name, text)
    project.run_git("init", "-q")
    project.commit_all()
    plan = project.run_forge_json(
        "configure", "--preset", torch.wheel_preset, "--python", torch.python, "--base", "HEAD"
    )
    assert plan["dependencies"]["cuda"], plan["findings"]
    project.replace_text(SILU, "1.5f", "1234.5f")
    project.run_forge("run", "python", "-c", "import torch")
    assert list(project.run_forge_json("status")["overlay"]["sources"]) == [SILU]
    torch.skip_without_gpu()
    assert project.run_forge("run", "python", "-c", SILU_OF_ZEROS).stdout == "[1234.5, 1234.5]\n"
    project.run_git("checkout", ".")
    assert project.run_forge("run", "python", "-c", SILU_OF_ZEROS).stdout == "[0.0, 0.0]\n"
