from dataclasses import replace

import pytest
from fake_machine import get_finding_text
from support import create_fake_toolkit, create_pytorch_skeleton

from torchforge.presets.cmake_inputs import create_source_inputs
from torchforge.resolve.dev import apply_dev_settings


@pytest.fixture
def attention_machine(machine):
    """A machine with a toolkit, and with a checkout that has USE_FLASH_ATTENTION."""
    create_pytorch_skeleton(machine.root, cmake='option(USE_FLASH_ATTENTION "" ON)\nmessage("${Python_EXECUTABLE}")\n')
    create_fake_toolkit(machine.usr_local / "cuda")
    return machine


def test_reports_omitted_kernels(attention_machine):
    plan = apply_dev_settings(attention_machine.create_plan("cu121-sm90-dev"))
    notes = get_finding_text(plan, "dev-leaves-out")
    assert create_source_inputs(plan).variables["USE_FLASH_ATTENTION"] == "OFF"
    assert "-D USE_FLASH_ATTENTION=1" in notes
    assert ("AVX512" in notes) == (plan.machine.host.processor == "x86_64")


def test_builds_attention_kernels_on_request(attention_machine):
    plan = apply_dev_settings(attention_machine.create_plan("cu121-sm90-dev", USE_FLASH_ATTENTION=1))
    assert create_source_inputs(plan).variables["USE_FLASH_ATTENTION"] == "ON"
    assert "Attention" not in get_finding_text(plan, "dev-leaves-out")


def test_cpu_build_has_no_note_about_attention_kernels(attention_machine):
    plan = apply_dev_settings(attention_machine.create_plan("cpu-dev"))
    assert "Attention" not in get_finding_text(plan, "dev-leaves-out")


@pytest.mark.parametrize(("cpu_flags", "omitted_variants"), [({"avx2", "fma"}, ["AVX512"]), ((), ["AVX2", "AVX512"])])
def test_builds_avx2_kernels_only_if_cpu_supports_them(machine, cpu_flags, omitted_variants):
    plan = machine.create_plan("cpu-dev")
    host = replace(plan.machine.host, processor="x86_64", cpu_flags=frozenset(cpu_flags))
    variables = create_source_inputs(replace(plan, machine=replace(plan.machine, host=host))).variables
    assert [name for name in ("AVX2", "AVX512") if variables.get(f"CXX_{name}_FOUND") == "OFF"] == omitted_variants


@pytest.mark.parametrize(
    ("preset", "variables", "expects_precompiled_headers"),
    [
        ("cpu-dev", {}, True),
        ("cpu", {}, False),
        ("cpu-dev", {"FORGE_PRECOMPILE": 0}, False),
        ("cpu", {"FORGE_PRECOMPILE": 1}, True),
    ],
)
def test_only_dev_preset_precompiles_headers_by_default(machine, preset, variables, expects_precompiled_headers):
    launcher = create_source_inputs(machine.create_plan(preset, **variables)).variables["CMAKE_CXX_COMPILER_LAUNCHER"]
    assert ("FORGE_PRECOMPILE=" in launcher) == expects_precompiled_headers
