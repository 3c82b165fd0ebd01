"""Warnings for compiled kernels that a Python implementation overrides."""

import shutil

import pytest
from support import REPOSITORY

from torchforge.checkout.operator_overrides import check_operator_overrides, find_overridden_operators

OBJECT_DIRECTORY = "aten/CMakeFiles/cuda.dir/src/ATen/native"
OVERRIDDEN_OBJECT = f"{OBJECT_DIRECTORY}/cuda/BinaryKernels.cu.o"


@pytest.fixture
def root(tmp_path):
    for name in ("tinytorch", "tinytorch-mid-2026"):
        shutil.copytree(REPOSITORY / "examples" / name, tmp_path, dirs_exist_ok=True)
    return tmp_path


def test_compiling_an_overridden_kernel_warns(root):
    assert list(find_overridden_operators(root, "tinytorch")) == ["add"]
    (warning,) = check_operator_overrides(root, "tinytorch", [OVERRIDDEN_OBJECT])
    assert warning.evidence == "BinaryKernels.cu: add, by tinytorch/_native/ops/add/impl.py"


def test_compiling_other_kernels_does_not_warn(root):
    objects = [f"{OBJECT_DIRECTORY}/cuda/Hooks.cu.o", f"{OBJECT_DIRECTORY}/cpu/AddKernel.cpp.o"]
    assert check_operator_overrides(root, "tinytorch", objects) == []


def test_disabled_overrides_do_not_warn(root, monkeypatch):
    monkeypatch.setenv("TORCH_DISABLE_NATIVE_JIT", "1")
    assert check_operator_overrides(root, "tinytorch", [OVERRIDDEN_OBJECT]) == []
