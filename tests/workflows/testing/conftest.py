import pytest
from support import create_pytorch_skeleton, write_file
from upstream import GitRepository

from torchforge.workflows.testing import platforms

CHECKOUT_FILES = {
    "test/test_autograd.py": "from autograd.test_complex import TestComplex\ndef test_checkpoint(): ...",
    "test/autograd/test_complex.py": "class TestComplex:\n    def test_conjugate(self): ...",
    "test/test_autograd_fallback.py": "def test_warns(): ...",
    "test/test_binary.py": "class TestBinary:\n    def test_blend(self, device): ...",
    "test/test_cuda.py": "def test_streams(): ...",
    "test/test_mps.py": "def test_blend(): ...\ndef test_shaders(): ...",
    "test/test_jit.py": '# Owner(s): ["oncall: jit"]\ndef test_blend(): ...',
    "test/test_ops.py": "def test_out(op): ...",
    "test/test_unary_ufuncs.py": "@ops(unary_ufuncs)\ndef test_reference(op): ...",
    "test/test_planner.py": "from torch._inductor import lowering\nlowering.make_fallback(1)",
    "test/distributed/test_store.py": "def test_set_get(): ...",
    "test/distributed/test_mesh.py": "def test_set_get_mesh(): ...",
    "test/inductor/test_fusion.py": "def test_blend(): ...\ndef test_tiling(): ...",
    "test/run_test.py": 'CUSTOM_HANDLERS = {\n    "distributed/test_store": run_test_with_subprocess,\n}\n',
    "torch/_inductor/lowering.py": "def make_fallback(op):\n    return 1\n\ndef other():\n    return 2\n",
    "torch/hub.py": "",
    "torch/testing/_internal/common_methods_invocations.py": "OpInfo('blend'), UnaryUfuncInfo(\n'nn.functional.fade')",
    "aten/src/ATen/native/native_functions.yaml": (
        "- func: blend.out(Tensor a) -> Tensor\n  dispatch:\n    CPU, CUDA: blend_out\n\n"
        "- func: blend_(Tensor a) -> Tensor\n\n- func: fade(Tensor a) -> Tensor\n"
    ),
    "aten/src/ATen/native/Blend.cpp": "\nTORCH_IMPL_FUNC(blend_out)(Tensor a) {\n  mix_kernel(a);\n}\n",
    "aten/src/ATen/native/Fade.cpp": "\nTensor blend_out(Tensor a);\nTensor fade(Tensor a) {\n  return a;\n}\n",
    "aten/src/ATen/native/cpu/BlendKernel.cpp": "REGISTER_DISPATCH(mix_kernel, &run)",
    "aten/src/ATen/native/cpu/BothKernel.cpp": (
        "void blend_loop() {\n  one();\n}\nvoid fade_loop() {\n  two();\n}\n"
        "REGISTER_DISPATCH(blend_stub, &blend_loop)\nREGISTER_DISPATCH(fade_stub, &fade_loop)\n"
    ),
    "aten/src/ATen/native/cuda/Mix.cu": "REGISTER_DISPATCH(\n  mix_kernel, &run)",
}


@pytest.fixture
def checkout_root(tmp_path, monkeypatch):
    """A PyTorch-like tree without git, with the operators `blend` and `fade`, on a machine with an NVIDIA GPU."""
    monkeypatch.setattr(platforms, "_has_device", lambda device_file: "nvidia" in device_file)
    for path, text in CHECKOUT_FILES.items():
        write_file(tmp_path / path, text)
    return create_pytorch_skeleton(tmp_path)


@pytest.fixture
def repository(checkout_root):
    """`checkout_root` as a git repository with one commit."""
    return GitRepository.from_files(checkout_root, {})
