import os
from dataclasses import replace

import pytest
from doctor_fixture import get_kinds_and_severities

from torchforge.diagnose.checks.driver import check_driver
from torchforge.discovery.gpus import Gpu, GpuProbeResult


def create_plan_with_gpu(doctor, architectures, capability, driver_version):
    plan = doctor.create_plan(TORCH_CUDA_ARCH_LIST=architectures)
    probe = GpuProbeResult((Gpu("GPU-1", capability, "card"),), driver_version, "NVML")
    return replace(plan, machine=replace(plan.machine, gpus=probe))


@pytest.mark.parametrize(
    ("architectures", "capability", "driver_version", "expected"),
    [
        ("8.0", (8, 6), (525, 60, 13), []),
        ("8.6+PTX", (9, 0), (535, 54), []),
        ("8.0", (7, 0), (535, 54), [("no-kernel-image", "warning")]),
        ("9.0a+PTX", (10, 0), (570, 26), [("no-kernel-image", "warning")]),
    ],
)
def test_warns_if_no_architecture_runs_on_gpu(doctor, architectures, capability, driver_version, expected):
    plan = create_plan_with_gpu(doctor, architectures, capability, driver_version)
    assert get_kinds_and_severities(check_driver(plan, os.environ)) == expected


@pytest.mark.parametrize(
    ("architectures", "capability", "driver_version"), [("8.0", (8, 0), (470, 82)), ("8.6+PTX", (9, 0), (525, 105))]
)
def test_old_driver_is_error_unless_architectures_are_explicit(doctor, architectures, capability, driver_version):
    plan = create_plan_with_gpu(doctor, architectures, capability, driver_version)
    assert get_kinds_and_severities(check_driver(plan, os.environ)) == [("driver-too-old", "warning")]
    detected_plan = replace(plan, settings=replace(plan.settings, architectures=None))
    assert get_kinds_and_severities(check_driver(detected_plan, os.environ)) == [("driver-too-old", "error")]
