import pytest
from fake_machine import get_finding_kinds
from support import create_fake_toolkit


@pytest.mark.parametrize(
    ("gpus", "expected_list", "expects_warning"),
    [([(8, 6), (7, 5), (8, 6)], "7.5;8.6", False), ([(12, 0)], "9.0+PTX", True), ([(9, 0), (10, 0)], "9.0+PTX", True)],
)
def test_selects_architectures_of_visible_gpus(machine, gpus, expected_list, expects_warning):
    create_fake_toolkit(machine.usr_local / "cuda")
    plan = machine.create_plan("auto", gpus)
    assert plan.configuration.cuda_arch_list == expected_list
    assert ("toolkit-too-old-for-gpu" in get_finding_kinds(plan, "warning")) == expects_warning


def test_desktop_gpu_never_falls_back_to_tegra_target(machine):
    create_fake_toolkit(machine.usr_local / "cuda", "11.7.99", targets="80 86 87")
    assert machine.create_plan("auto", [(8, 9)]).configuration.cuda_arch_list == "8.6+PTX"


@pytest.mark.parametrize(
    ("architecture", "kind"),
    [("3.5", "gpu-arch-dropped-by-toolkit"), ("12.0", "toolkit-too-old-for-gpu"), ("8.0a", "bad-architecture")],
)
def test_rejects_explicit_architecture_that_nvcc_lacks(machine, architecture, kind):
    create_fake_toolkit(machine.usr_local / "cuda")
    assert get_finding_kinds(machine.create_plan("cu121", [(9, 0)], TORCH_CUDA_ARCH_LIST=architecture)) == [kind]
