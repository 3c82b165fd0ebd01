import pytest
from tinytorch import Tensor, cuda_info

needs_gpu = pytest.mark.skipif(not cuda_info()["devices"], reason="needs a CUDA build and a GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


@on_each_device
def test_add(device):
    assert (Tensor([1, 2], device) + Tensor([3, 4], device)).values == [4, 6]


@on_each_device
def test_mul(device):
    assert (Tensor([1, 2], device) * Tensor([3, 4], device)).values == [3, 8]


def test_sizes_have_to_agree():
    with pytest.raises(RuntimeError, match="differ in size"):
        Tensor([1]) + Tensor([1, 2])
