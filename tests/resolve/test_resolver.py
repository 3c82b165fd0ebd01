"""The selection of a toolkit."""

from dataclasses import replace

from fake_machine import get_finding_kinds
from support import create_fake_library, create_fake_toolkit, write_file

from torchforge.checkout.tree import find_required_cuda_headers
from torchforge.resolve.constraints import check_toolkit


def test_selects_compatible_set_over_first_candidates(machine):
    create_fake_toolkit(machine.usr_local / "cuda", "12.1.105", without=["cublas"])
    complete_toolkit = create_fake_toolkit(machine.usr_local / "cuda-12.1")
    create_fake_library(machine.directory / "site/nvidia/cudnn", "cudnn", "8.9.7", "11.8")
    create_fake_library(machine.directory / "usr", "cudnn", "8.9.2", "12.2")
    plan = machine.create_plan()
    assert get_finding_kinds(plan) == []
    assert plan.selection.toolkit.root == complete_toolkit
    assert plan.selection.libraries["cudnn"].version == (8, 9, 2)
    reasons = " ".join(candidate.reason for candidate in plan.rejected_candidates)
    assert "lacks the headers or library of cublas" in reasons
    assert "was built for CUDA 11" in reasons


def test_driver_and_libraries_determine_toolkit(machine):
    def select_cuda_major(**options):
        return machine.create_plan("auto", gpus=[(8, 0)], **options).selection.toolkit.version[0]

    create_fake_toolkit(machine.usr_local / "cuda", "12.4.1")
    create_fake_toolkit(machine.usr_local / "cuda-11.8", "11.8.89")
    cudnn = create_fake_library(machine.directory / "cudnn", "cudnn", "8.9.7", "11.8")
    assert select_cuda_major() == 12
    assert select_cuda_major(driver=(470, 1)) == 11
    assert select_cuda_major(CUDNN_ROOT=cudnn) == 11


def test_empty_explicit_root_is_an_error(machine):
    create_fake_toolkit(machine.usr_local / "cuda")
    assert get_finding_kinds(machine.create_plan(CUDA_HOME=machine.directory / "empty")) == ["named-root-does-not-fit"]
    assert get_finding_kinds(machine.create_plan(MKLROOT=machine.directory)) == ["named-root-does-not-fit"]


def test_explicit_toolkit_must_have_version_of_preset(machine):
    create_fake_toolkit(machine.usr_local / "cuda")
    other_toolkit = create_fake_toolkit(machine.directory / "other", "12.4.1")
    assert get_finding_kinds(machine.create_plan(CUDA_HOME=other_toolkit)) == ["toolkit-not-the-presets"]


def test_auto_preset_without_gpu_builds_for_cpu(machine):
    create_fake_toolkit(machine.usr_local / "cuda")
    plan = machine.create_plan("auto")
    assert plan.selection.toolkit is None
    assert get_finding_kinds(plan) == []
    assert get_finding_kinds(plan, "note") == ["no-gpu"]


def test_cuda_build_without_gpu_requires_architecture(machine):
    create_fake_toolkit(machine.usr_local / "cuda")
    assert get_finding_kinds(machine.create_plan("cu121")) == ["architecture-needed"]
    assert get_finding_kinds(machine.create_plan("auto", USE_CUDA=1)) == ["architecture-needed"]
    assert machine.create_plan("auto", TORCH_CUDA_ARCH_LIST="80").configuration.to_json()["cuda_arch_list"] == "8.0"


def test_gpu_without_usable_toolkit_is_an_error(machine):
    create_fake_toolkit(machine.usr_local / "cuda", "13.0.88")
    plan = machine.create_plan("auto", gpus=[(9, 0)])
    assert get_finding_kinds(plan) == ["cuda-not-found"]
    assert "is too new" in plan.findings[0].evidence
    assert plan.findings[0].fix.endswith("forge setup --preset auto")


def test_incomplete_pip_toolkit_error_has_pip_command(recent_machine):
    toolkit_root = create_fake_toolkit(recent_machine.directory / "site-packages/nvidia/cu13", "13.0.88")
    write_file(recent_machine.root / "c10/cuda/driver_api.h", "#include <nvml.h>\n")
    plan = recent_machine.create_plan("cu130-sm90", CUDA_HOME=toolkit_root)
    checkout = replace(plan.checkout, cuda_headers=find_required_cuda_headers(recent_machine.root))
    (error,) = check_toolkit(plan.selection.toolkit, checkout, preset_version=())
    assert "nvml.h" in error.cause
    assert "nvml," in error.fix
    assert "==13.0.*" in error.fix
