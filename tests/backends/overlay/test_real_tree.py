"""Edits of PyTorch's real sources, overlaid on a released wheel.

FORGE_REAL_TREE is the checkout, which is copied; FORGE_WHEEL_PYTHON has its wheel. CUDA_HOME adds the CUDA tests, and
FORGE_NEW_WHEEL_PYTHON a wheel of any other release.
"""

import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
from real_tree import RealTree, get_required_path
from support import ExampleProject, run_command, write_file

pytestmark = pytest.mark.real_tree

NATIVE = "aten/src/ATen/native"
SILU = f"{NATIVE}/cuda/ActivationSiluKernel.cu"
SCHEMAS = f"{NATIVE}/native_functions.yaml"
FORMULAS = "tools/autograd/derivatives.yaml"
CUBED = """#include <ATen/core/Tensor.h>
#include <ATen/ops/cubed_native.h>

at::Tensor at::native::cubed_cpu(const Tensor& self, double scale) { return self.mul(self).mul(self).mul(scale); }
"""
CUBED_SCHEMA = """- func: cubed(Tensor self, float scale=1.0) -> Tensor
  variants: function, method
  dispatch:
    CPU: cubed_cpu
"""
CUBED_FORMULA = """- name: cubed(Tensor self, float scale=1.0) -> Tensor
  self: grad * 3 * scale * self * self
  result: auto_element_wise
"""
NEW_METHOD = "  bool isForged() const;\n  bool userEnabledCuDNN() const;"
NEW_METHOD_DEFINITION = (
    "bool Context::isForged() const { return !enabled_cudnn; }\nbool Context::userEnabledCuDNN() const {"
)
SAMPLE_OPERATORS_SCRIPT = """
import json, torch
x = torch.tensor([3.0], requires_grad=True)
(x**2).backward()
zero, one = torch.zeros(1), torch.ones(1)
print(json.dumps({
    "kernel": torch.lerp(zero, one, 0.25).item(),
    "header": torch.lerp(zero, one, torch.tensor([0.25])).item(),
    "operator": torch.pairwise_distance(zero, one, eps=0).item(),
    "formula": x.grad.item(),
    "python": torch.nn.functional.softsign(one).item(),
}))
"""
WHEEL_RESULTS = {"kernel": 0.25, "header": 0.25, "operator": 1.0, "formula": 6.0, "python": 0.5}
KERNEL_LIBRARY_SCRIPT = """
import ctypes, torch
process = ctypes.CDLL(None)
cpu = ctypes.CDLL("libtorch_cpu.so")
kernel = ctypes.cast(cpu["_ZN2at6native9silu_stubE"], ctypes.POINTER(ctypes.c_void_p))[1]
info = (ctypes.c_char_p * 4)()
process.dladdr(ctypes.c_void_p(kernel), info)
print(info[0].decode().rpartition("/")[2])
"""
MINIMAL_CMAKE_LISTS = """cmake_minimum_required(VERSION 3.18)
project(Torch CXX C)
set(CMAKE_CXX_STANDARD 20)
include_directories(${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/aten/src)
add_library(torch_cpu SHARED aten/src/ATen/native/cpu/LerpKernel.cpp)
target_compile_definitions(torch_cpu PRIVATE AT_PER_OPERATOR_HEADERS)
target_compile_options(torch_cpu PRIVATE -fvisibility=hidden)
"""
CUSTOM_KERNEL = """
#include <ATen/TensorIterator.h>
#include <ATen/native/Lerp.h>

namespace at::native {
static void fill(TensorIteratorBase& iterator, const Scalar&) {
  *static_cast<float*>(iterator.data_ptr(0)) = 1;
}
REGISTER_DISPATCH(lerp_kernel_scalar_weight, &fill)
}
"""


class CudaEdit(NamedTuple):
    toolkit: Path
    build_dir: Path
    has_gpu: bool


def run_sample_operators(tree):
    return json.loads(tree.run_forge("run", "python", "-c", SAMPLE_OPERATORS_SCRIPT).stdout)


def evaluate_with_torch(tree, expression):
    code = f"import json, torch; x = torch.tensor([2.0], requires_grad=True); print(json.dumps({expression}))"
    return json.loads(tree.run_forge("run", "python", "-c", code).stdout)


@pytest.fixture(scope="module")
def tree_copy(host_environment, tmp_path_factory):
    with RealTree.create_copy(host_environment, tmp_path_factory.mktemp("overlay") / "pytorch") as tree:
        yield tree


@pytest.fixture
def tree(tree_copy):
    tree_copy.run_git("reset", "--hard")
    tree_copy.run_git("clean", "-f", "aten/src/ATen/native")
    return tree_copy


@pytest.fixture
def edited_silu(tree, host_environment):
    toolkit = get_required_path(host_environment, "CUDA_HOME")
    gpu_check = run_command(tree.python, "-c", "import torch; assert torch.cuda.is_available()", cwd="/", check=False)
    has_gpu = gpu_check.returncode == 0
    preset = "wheel-dev" if has_gpu else "wheel-sm90-dev"
    tree.configure(preset, "--cuda", toolkit)
    tree.replace_text(SILU, "return x_acc / (", "return opmath_t(1234.5) + x_acc / (")
    return CudaEdit(toolkit, tree.root / "build" / preset, has_gpu)


def test_each_kind_of_edit_applies_and_reverts(tree):
    tree.configure("wheel-dev", "--cuda", "off")
    assert run_sample_operators(tree) == WHEEL_RESULTS
    tree.replace_text(
        f"{NATIVE}/Lerp.h", "? self + weight * (end - self)", "? self + weight * (end - self) + opmath_t(10)"
    )
    assert run_sample_operators(tree) == WHEEL_RESULTS | {"kernel": 10.25, "header": 10.25}
    status = tree.run_forge_json("status")
    assert f"{NATIVE}/cpu/LerpKernel.cpp" in status["overlay"]["sources"]
    if Path(status["wheel"]["root"], "lib/libtorch_cuda.so").exists():
        code = "import os, torch; print(repr(os.environ['CUDA_VISIBLE_DEVICES']))"
        assert tree.run_forge("run", "python", "-c", code).stdout == "''\n"

    tree.run_git("checkout", ".")
    tree.replace_text(f"{NATIVE}/cpu/LerpKernel.cpp", "weight.to<scalar_t>()", "weight.to<scalar_t>() * scalar_t(3)")
    tree.replace_text(f"{NATIVE}/Distance.cpp", "at::norm(x1 - x2 + eps", "2 * at::norm(x1 - x2 + eps")
    tree.replace_text(
        "torch/csrc/autograd/FunctionsManual.cpp", "grad * (exp * self.pow(exp - 1))", "grad * (self + exp)"
    )
    tree.replace_text("torch/nn/functional.py", "input / (input.abs() + 1)", "input / (input.abs() + 3)")
    assert run_sample_operators(tree) == WHEEL_RESULTS | {
        "kernel": 0.75,
        "operator": 2.0,
        "formula": 5.0,
        "python": 0.25,
    }
    assert json.loads(run_command(tree.python, "-c", SAMPLE_OPERATORS_SCRIPT, cwd="/").stdout) == WHEEL_RESULTS

    tree.run_git("checkout", ".")
    assert run_sample_operators(tree) == WHEEL_RESULTS


def test_omits_cuda_edit_without_toolkit(tree):
    tree.configure("wheel-dev", "--cuda", "off")
    tree.replace_text(SILU, "namespace at::native {", "namespace at::native {\nTORCH_API void launch_kernel() {}")
    with (tree.root / "c10/util/Half.cpp").open("a") as caller:
        caller.write("namespace at::native { void launch_kernel(); }\n")
        caller.write('extern "C" C10_EXPORT void call_kernel() { at::native::launch_kernel(); }\n')
    magma_user = "aten/src/ATen/native/cuda/linalg/BatchLinearAlgebra.cpp"
    with (tree.root / magma_user).open("a") as source:
        source.write("int forge_edit;\n")
    assert f"[cuda-left-out]\n  | {SILU}\n  | {magma_user}\n" in tree.run_forge("build").stderr
    code = """import ctypes, os, torch
os.environ["CUDA_VISIBLE_DEVICES"] = "0"
process = ctypes.CDLL(None)
process.getenv.restype = ctypes.c_char_p
assert process.getenv(b"CUDA_VISIBLE_DEVICES") == b""
process.call_kernel()"""
    assert "a CUDA source that forge omitted" in tree.run_forge("run", "python", "-c", code, check=False).stderr


def test_why_reports_routes_without_toolkit(tree):
    tree.configure("wheel-dev", "--cuda", "off")
    files = tree.run_forge_json("why", "c10/core/TensorImpl.h", SCHEMAS, SILU, "torch/csrc/Module.cpp")["files"]
    assert [file["route"] for file in files.values()] == ["overlay", "overlay", "source", "overlay"]
    assert files["c10/core/TensorImpl.h"]["steps"] > 1000


@pytest.mark.thorough
def test_schema_and_formula_edits_apply_and_revert(tree):
    tree.configure("wheel-dev", "--cuda", "off")
    expression = "[torch.trapz(x.repeat(2)).item(), *torch.autograd.grad((y := x.sinh()), x)[0].round().tolist()"
    expression += ", '_saved_result' in dir(y.grad_fn), hasattr(x, 'cubed')]"
    write_file(tree.root / NATIVE / "Cubed.cpp", CUBED)
    tree.replace_text(SCHEMAS, "- func: silu(Tensor self)", f"{CUBED_SCHEMA}\n- func: silu(Tensor self)")
    tree.replace_text(FORMULAS, "- name: silu(Tensor self)", f"{CUBED_FORMULA}\n- name: silu(Tensor self)")
    tree.replace_text(FORMULAS, "self: grad * self.cosh().conj()", "self: grad * (result + 100)")
    tree.replace_text(SCHEMAS, "trapz.dx(Tensor y, *, float dx=1", "trapz.dx(Tensor y, *, float dx=3")
    assert evaluate_with_torch(tree, expression) == [6.0, 104.0, True, True]
    check = "torch.autograd.gradcheck(torch.cubed, x.double(), check_forward_ad=True)"
    assert evaluate_with_torch(tree, f"[x.cubed(2.0).item(), torch.ops.aten.cubed(x).item(), {check}]") == [
        16.0,
        8.0,
        True,
    ]
    assert "def cubed(" in (tree.root / "build/wheel-dev/packages/torch/_C/__init__.pyi").read_text()

    tree.run_git("checkout", ".")
    (tree.root / NATIVE / "Cubed.cpp").unlink()
    assert evaluate_with_torch(tree, expression) == [2.0, 4.0, False, False]


@pytest.mark.thorough
def test_context_header_edits_and_source_rename_apply_and_revert(tree):
    tree.configure("wheel-dev", "--cuda", "off")
    expression = "[torch._C._get_cudnn_enabled(), torch._C.has_lapack, torch.pairwise_distance(x, x * 2, eps=0).item()]"
    tree.replace_text("aten/src/ATen/Context.h", "  bool userEnabledCuDNN() const;", NEW_METHOD)
    tree.replace_text("aten/src/ATen/Context.cpp", "bool Context::userEnabledCuDNN() const {", NEW_METHOD_DEFINITION)
    tree.replace_text(
        "torch/csrc/Module.cpp", "at::globalContext().userEnabledCuDNN()", "at::globalContext().isForged()"
    )
    assert evaluate_with_torch(tree, expression) == [False, True, 2.0]
    assert len(tree.run_forge_json("status")["overlay"]["sources"]) == 2

    tree.replace_text("aten/src/ATen/Context.h", "return globalContext().hasLAPACK();", "return false;")
    tree.run_git("mv", f"{NATIVE}/Distance.cpp", f"{NATIVE}/Distances.cpp")
    tree.replace_text(f"{NATIVE}/Distances.cpp", "at::norm(x1 - x2 + eps", "2 * at::norm(x1 - x2 + eps")
    assert evaluate_with_torch(tree, expression) == [False, False, 4.0]

    tree.run_git("reset", "--hard")
    assert evaluate_with_torch(tree, expression) == [True, True, 2.0]


@pytest.mark.thorough
def test_autograd_suite_passes_after_engine_layout_change(tree):
    tree.configure("wheel-dev", "--cuda", "off")
    member = "  std::mutex post_callbacks_lock_;"
    tree.replace_text("torch/csrc/autograd/engine.h", member, f"  long added_[5] = {{}};\n{member}")
    assert " passed" in tree.run_forge("test", "test/test_autograd.py").stdout
    assert "torch/csrc/autograd/python_engine.cpp" in tree.run_forge_json("status")["overlay"]["sources"]

    tree.run_git("checkout", ".")
    assert evaluate_with_torch(tree, "torch.autograd.grad(x * x, x)[0].item()") == 4.0
    assert not tree.run_forge_json("status")["overlay"]["sources"]


def test_cuda_edit_replaces_dispatch_pointer_and_device_code(tree, edited_silu):
    toolkit, build_dir, _ = edited_silu
    tree.run_forge("build", "--dtypes", "float", SILU)
    assert tree.run_forge("run", "python", "-c", KERNEL_LIBRARY_SCRIPT).stdout == "libforge_overlay.so\n"
    # nvcc leaves a cubin uncompressed, with the constant as an instruction's operand.
    library = (build_dir / "overlay/libforge_overlay.so").read_bytes()
    cubin = library.index(b"\x7fELF\x02\x01\x01", library.index(b"\x50\xed\x55\xba"))
    assert library[cubin + 18 : cubin + 20] == (190).to_bytes(2, "little")
    assert bytes.fromhex("00509a44") in library[cubin:]
    cuobjdump = shutil.which("cuobjdump", path=f"{toolkit}/bin{os.pathsep}/usr/local/cuda/bin")
    if cuobjdump:
        assert ".cubin" in run_command(cuobjdump, "--list-elf", build_dir / "overlay/libforge_overlay.so").stdout

    tree.run_git("checkout", ".")
    assert tree.run_forge("run", "python", "-c", KERNEL_LIBRARY_SCRIPT).stdout == "libtorch_cuda.so\n"


@pytest.mark.gpu
def test_cuda_edit_changes_result_on_gpu(tree, edited_silu):
    if not edited_silu.has_gpu:
        pytest.skip("needs a GPU")
    code = "import torch; print(torch.nn.functional.silu(torch.zeros(1, device='cuda')).item())"
    assert tree.run_forge("run", "python", "-c", code).stdout == "1234.5\n"
    tree.run_git("checkout", ".")
    assert tree.run_forge("run", "python", "-c", code).stdout == "0.0\n"


@pytest.mark.parametrize("variable", ["FORGE_WHEEL_PYTHON", "FORGE_NEW_WHEEL_PYTHON"])
def test_custom_kernel_loads_over_any_release(host_environment, tmp_path, variable):
    """The checkout has the wheel's `__init__.py` and one kernel; all else comes from the wheel."""
    python = get_required_path(host_environment, variable)
    package = next(python.parents[1].glob("lib/python*/site-packages/torch"))
    project = ExampleProject(tmp_path.resolve(), python)
    kernel = f"{NATIVE}/cpu/LerpKernel.cpp"
    files = {"CMakeLists.txt": MINIMAL_CMAKE_LISTS, "version.txt": "2.0.0"}
    files |= {
        "torch/csrc/stub.c": "",
        "torch/__init__.py": (package / "__init__.py").read_text(),
        kernel: CUSTOM_KERNEL,
    }
    files["caffe2/core/macros.h"] = "#error A placeholder, of which recent wheels ship the configured form.\n"
    for name, text in files.items():
        write_file(project.root / name, text)
    project.run_git("init", "-q")
    project.commit_all()
    project.run_forge("configure", "--preset", "wheel-dev", "--python", python, "--base", "HEAD")
    project.replace_text(kernel, "= 1;", "= 42;")
    code = "import torch; print(torch.lerp(torch.zeros(1), torch.ones(1), 0.5).item())"
    assert project.run_forge("run", "python", "-c", code).stdout == "42.0\n"
