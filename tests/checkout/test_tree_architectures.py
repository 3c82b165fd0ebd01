"""GPU architectures are checked against the tree's names and the toolkit's targets."""

import subprocess

import pytest
from fake_machine import get_finding_kinds
from recent_tree import CUDA_132_TARGETS, create_machine_with_recent_tree, install_fake_toolkit
from support import write_file

from torchforge.common.errors import ForgeError
from torchforge.discovery.cuda_releases import load_cuda_releases
from torchforge.provision.cuda_selection import list_cuda_candidates
from torchforge.settings.architectures import format_architectures


@pytest.fixture
def machine(tmp_path):
    return create_machine_with_recent_tree(tmp_path)


@pytest.mark.parametrize(
    ("architecture_list", "expected"),
    [("Rubin+PTX", "10.7+PTX"), ("Ampere", "8.0"), ("Hopper 8.6", "8.6;9.0"), ("Common", "8.0;9.0;10.7+PTX")],
)
def test_architecture_names_come_from_the_tree(machine, architecture_list, expected):
    install_fake_toolkit(machine, "13.4.92", targets=f"{CUDA_132_TARGETS} 107")
    plan = machine.create_plan("cu134", TORCH_CUDA_ARCH_LIST=architecture_list)
    assert get_finding_kinds(plan) == []
    assert format_architectures(plan.selection.architectures) == expected


def test_unknown_architecture_name_is_rejected_with_suggestion(machine):
    with pytest.raises(ForgeError, match="'rubi' in TORCH_CUDA_ARCH_LIST is not") as error:
        machine.create_plan("cu134", TORCH_CUDA_ARCH_LIST="Rubi")
    assert "'rubin'" in error.value.findings[0].fix


@pytest.mark.parametrize("is_installed", [False, True])
@pytest.mark.parametrize(
    ("preset", "options", "kind", "fix"),
    [
        ("cu132-sm107", {}, "toolkit-too-old-for-gpu", "CUDA 13.4 or newer"),
        ("cu132", {"TORCH_CUDA_ARCH_LIST": "Rubin"}, "toolkit-too-old-for-gpu", "CUDA 13.4 or newer"),
        ("cu132-sm101", {}, "gpu-arch-dropped-by-toolkit", "CUDA 12.9 or older"),
        ("cu132", {"gpus": [(7, 0)]}, "gpu-arch-dropped-by-toolkit", "CUDA 12.9 or older"),
    ],
)
def test_configure_and_setup_reject_unsupported_architecture(machine, is_installed, preset, options, kind, fix):
    if is_installed:
        install_fake_toolkit(machine)
    plan = machine.create_plan(preset, **options)
    assert get_finding_kinds(plan) == [kind]
    assert fix in plan.findings[0].fix
    with pytest.raises(ForgeError, match="cannot compile for"):
        list_cuda_candidates(plan)


def test_setup_selects_a_toolkit_that_has_the_architecture(machine):
    write_file(machine.root / ".github/scripts/generate_binary_build_matrix.py", 'CUDA_ARCHES = ["13.2", "13.5"]\n')
    assert list_cuda_candidates(machine.create_plan("auto-sm107")) == [(13, 5), (13, 4)]
    assert list_cuda_candidates(machine.create_plan("cu134-sm107")) == [(13, 4)]
    assert list_cuda_candidates(machine.create_plan("cu190-sm200")) == [(19, 0)]


def test_an_installed_nvcc_takes_precedence_over_the_table(machine):
    install_fake_toolkit(machine, targets="90 107")
    assert get_finding_kinds(machine.create_plan("cu132-sm107")) == []


@pytest.mark.nvcc
def test_the_table_agrees_with_the_real_nvcc(real_toolkit):
    root, preset_base = real_toolkit
    release = load_cuda_releases().get((int(preset_base[2:4]), int(preset_base[4:])))
    if release is None:
        pytest.skip(f"the table has no row for {preset_base}")
    codes = subprocess.run([root / "bin/nvcc", "--list-gpu-code"], capture_output=True, text=True, check=True).stdout
    assert set(codes.split()) == {f"sm_{major}{minor}" for major, minor in release.targets}
