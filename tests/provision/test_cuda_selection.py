from dataclasses import replace

import pytest
from conda_channel import create_channel_plan
from support import create_pytorch_skeleton, write_file

from torchforge.checkout.tree import read_checkout
from torchforge.common.errors import ForgeError
from torchforge.discovery.gpus import Gpu, GpuProbeResult
from torchforge.provision.cuda_selection import list_cuda_candidates

pytestmark = pytest.mark.slow


@pytest.fixture
def plan(tmp_path):
    return create_channel_plan(create_pytorch_skeleton(tmp_path), {"CUDA_VISIBLE_DEVICES": ""}, "auto")


def select_cuda_version(plan, torch_version, capability, driver_version):
    checkout = read_checkout(create_pytorch_skeleton(plan.checkout.root, torch_version))
    machine = replace(plan.machine, gpus=GpuProbeResult((Gpu("", capability, ""),), driver_version))
    return list_cuda_candidates(replace(plan, checkout=checkout, machine=machine))[0]


def test_selects_highest_version_that_driver_supports_natively(plan):
    assert select_cuda_version(plan, "2.6.0", (8, 0), (560, 40)) == (12, 6)
    assert select_cuda_version(plan, "2.6.0", (8, 0), (535, 99)) == (12, 2)


def test_selects_highest_version_that_supports_gpu(plan):
    assert select_cuda_version(plan, "2.9.0", (6, 1), (590,)) == (12, 9)


def test_gpu_that_no_packaged_version_supports_is_an_error(plan):
    with pytest.raises(ForgeError):
        select_cuda_version(plan, "2.6.0", (3, 0), (560,))


def test_minimum_of_tree_needs_driver_with_minor_version_compatibility(plan):
    version_check = 'if(CUDA_VERSION VERSION_LESS 12.6)\n  message(FATAL_ERROR "old")\nendif()\n'
    write_file(plan.checkout.root / "cmake/cuda.cmake", version_check)
    assert select_cuda_version(plan, "2.14.0", (8, 0), (535, 99)) == (12, 6)
    assert select_cuda_version(plan, "2.14.0", (8, 0), (550, 54)) == (12, 6)
    with pytest.raises(ForgeError):
        select_cuda_version(plan, "2.14.0", (8, 0), (470,))


def test_selects_version_that_only_build_matrix_of_tree_lists(plan):
    script = plan.checkout.root / ".github/scripts/generate_binary_build_matrix.py"
    write_file(script, 'CUDA_ARCHES = ["13.2", "19.1"]\n')
    assert select_cuda_version(plan, "2.99.0", (20, 0), (999,)) == (19, 1)
