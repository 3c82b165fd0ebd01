import os
from dataclasses import replace

import pytest
from conda_channel import CHANNEL_PRESET, create_channel_plan
from support import create_pytorch_skeleton

from torchforge.common.errors import ForgeError
from torchforge.provision import conda
from torchforge.provision.channel import find_channel
from torchforge.provision.solving import solve_needs
from torchforge.provision.toolchain_requirements import get_package_alternatives, get_toolchain_requirements

pytestmark = pytest.mark.slow


@pytest.fixture
def checkout_root(tmp_path, channel, machine_variables, monkeypatch):
    """A checkout on a machine whose channel has MAGMA and two versions of cuDNN, but no NCCL."""
    for name, value in machine_variables.items():
        monkeypatch.setenv(name, str(value))
    channel.add_package("magma", "2.7.2")
    channel.add_package("cudnn", "9.12.0")
    return create_pytorch_skeleton(tmp_path / "pytorch", "2.9.0")


def solve_libraries(root, preset=CHANNEL_PRESET, **defines):
    """Return the names and versions of the packages for cuDNN, MAGMA and NCCL, and the findings."""
    plan = create_channel_plan(root, {}, preset, **defines)
    needs = replace(get_toolchain_requirements(plan, (12, 5)), parts=("cudnn", "magma", "nccl"))
    toolchain, findings = solve_needs(plan, needs, None, conda.create_solver(find_channel(os.environ)))
    return {f"{package.name} {package.version}" for package in toolchain.packages}, findings


def get_preferred_specs(root, part, cmake_code=""):
    plan = create_channel_plan(create_pytorch_skeleton(root, "2.4.0", cmake_code), {})
    return get_package_alternatives(plan, get_toolchain_requirements(plan, (12, 5)), part)[0]


def test_unavailable_optional_library_is_omitted_with_warning(checkout_root):
    packages, (warning,) = solve_libraries(checkout_root)
    assert packages == {"cuda-version 12.5", "cudnn 9.12.0", "magma 2.7.2"}
    assert warning.severity == "warning"
    assert "NCCL" in warning.cause
    assert "`--nccl off`" in warning.fix


def test_unavailable_required_library_is_an_error(checkout_root):
    with pytest.raises(ForgeError, match="NCCL"):
        solve_libraries(checkout_root, USE_NCCL="1")


def test_solution_prefers_current_package_names_and_supports_requested_gpu(checkout_root, channel):
    channel.add_package("libmagma-devel", "2.10.0")
    packages, _ = solve_libraries(checkout_root, "cu125-sm70")
    assert packages == {"cuda-version 12.5", "cudnn 9.1.0", "libmagma-devel 2.10.0"}


def test_nvtx_headers_are_requested_only_for_tree_without_its_own(tmp_path):
    assert "cuda-nvtx-dev" in get_preferred_specs(tmp_path, "cuda")
    assert "cuda-nvtx-dev" not in get_preferred_specs(tmp_path, "cuda", "find_path(nvtx3_dir nvtx3)")


def test_specs_have_minimum_version_of_tree(tmp_path):
    assert get_preferred_specs(tmp_path, "cudnn") == ["cudnn >=8.1.0"]
