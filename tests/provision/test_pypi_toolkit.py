"""Which CUDA parts `forge setup` installs for a `wheel` preset, and from where."""

from dataclasses import replace

import pytest
from fake_machine import FakeMachine
from support import create_fake_toolkit

from torchforge.discovery.lockfile import Toolchain
from torchforge.distribution.wheel_format import WheelMember, write_wheel
from torchforge.provision.cuda_selection import list_cuda_candidates
from torchforge.provision.pypi_toolkit import split_parts_by_source
from torchforge.provision.toolchain_requirements import get_package_alternatives, get_toolchain_requirements

pytestmark = pytest.mark.slow
CUDA_PARTS = {"cuda", "cuobjdump", "cupti", "nvcc", "nvdisasm", "compiler"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine whose package index has nvcc 13.2 alone."""
    metadata = {"METADATA": b"Metadata-Version: 2.1\nName: nvidia-cuda-nvcc\nVersion: 13.2.86\n"}
    metadata["WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    members = [WheelMember(f"nvidia_cuda_nvcc-13.2.86.dist-info/{name}", data) for name, data in metadata.items()]
    write_wheel(tmp_path / "nvidia_cuda_nvcc-13.2.86-py3-none-any.whl", members)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    machine = FakeMachine(tmp_path)
    (machine.root / "version.txt").write_text("2.14.0a0\n")
    return machine


def create_overlay_plan(machine, wheel_cuda_version):
    plan = machine.create_plan("wheel-sm90")
    settings = replace(plan.settings, preset=replace(plan.settings.preset, cuda_version=wheel_cuda_version))
    return replace(plan, settings=settings, requirements_override=())


def split_parts(plan, locked=None):
    """Return the CUDA parts from conda-forge, and the pip requirements."""
    (cuda_version,) = list_cuda_candidates(plan)
    needs, requirements = split_parts_by_source(plan, get_toolchain_requirements(plan, cuda_version), locked)
    return CUDA_PARTS.intersection(needs.parts), requirements


def test_nvcc_of_wheel_version_comes_from_pypi(machine):
    requirement = "cuda-toolkit[nvcc,crt,nvvm,cccl,cudart,cuobjdump,nvdisasm]==13.2.*"
    assert split_parts(create_overlay_plan(machine, (13, 2))) == (set(), [requirement])


@pytest.mark.parametrize(
    ("cuda_version", "locked"), [((13, 1), None), ((12, 8), None), ((13, 2), Toolchain(("cuda",), ()))]
)
def test_nvcc_comes_from_conda_if_index_lacks_it_or_it_is_locked(machine, cuda_version, locked):
    plan = create_overlay_plan(machine, cuda_version)
    assert split_parts(plan, locked) == ({"nvcc", "cuobjdump", "nvdisasm"}, [])
    needs = get_toolchain_requirements(plan, cuda_version)
    assert get_package_alternatives(plan, needs, "nvcc") == [["cuda-nvcc", "cuda-cudart-dev"]]


def test_installed_toolkit_of_wheel_version_is_kept(machine):
    create_fake_toolkit(machine.usr_local / "cuda", "13.2.86")
    assert split_parts(create_overlay_plan(machine, (13, 2)))[1] == []


def test_compiler_is_installed_only_if_nvcc_accepts_none(machine):
    plan = create_overlay_plan(machine, (12, 8))
    compilers = (replace(plan.selection.compiler, version=(15, 1)),)
    assert "compiler" in split_parts(replace(plan, machine=replace(plan.machine, compilers=compilers)))[0]
