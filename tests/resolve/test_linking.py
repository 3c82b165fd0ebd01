import os
from dataclasses import replace

import pytest

from torchforge.backends.planning import select_linker
from torchforge.presets.cmake_inputs import create_source_inputs


@pytest.mark.parametrize(
    ("preset", "processor", "expected_linker", "expected_script_switch"),
    [("cpu", "aarch64", "default", None), ("cpu-dev", "aarch64", "mold", "OFF"), ("cpu", "x86_64", "mold", None)],
)
def test_aarch64_linker_script_requires_default_linker_except_in_dev_build(
    recent_machine, monkeypatch, preset, processor, expected_linker, expected_script_switch
):
    monkeypatch.setattr("torchforge.backends.planning.find_linker_flags", lambda *_: ("-fuse-ld=mold",))
    plan = recent_machine.create_plan(preset)
    host = replace(plan.machine.host, processor=processor)
    plan = select_linker(replace(plan, machine=replace(plan.machine, host=host)), os.environ)
    assert plan.configuration.linker == expected_linker
    assert create_source_inputs(plan).variables.get("USE_PRIORITIZED_TEXT_FOR_LD") == expected_script_switch
