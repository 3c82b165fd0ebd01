"""The behavior that differs between the source build and the overlay, and that workflows must not decide."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from support import REPOSITORY

from torchforge.backends.factory import get_cmake_backend_class
from torchforge.backends.state import ConfigureRequest, ProjectState
from torchforge.common.errors import ForgeError
from torchforge.settings.layer import FLAGS_SOURCE, SettingsLayer
from torchforge.settings.preset_names import parse_preset

ROOT = REPOSITORY / "examples/tinytorch"
RECORDED_FLAGS = SettingsLayer(
    FLAGS_SOURCE, roots={"cuda": "/cuda", "cudnn": "/cudnn"}, variables={"CXXFLAGS": "-DUSER"}
)


def create_backend(preset_name):
    request = ConfigureRequest(RECORDED_FLAGS, {}, {}, ("python3", "PATH"))
    state = ProjectState(request, SimpleNamespace(preset=preset_name), {})
    return get_cmake_backend_class(ROOT, preset_name)(ROOT, state, None)


@pytest.mark.parametrize(
    ("preset_name", "expected_preset", "expected_defines"),
    [
        ("cu121-sm90-tests-dev", "wheel-sm90-dev", {"FORGE_BASE": "abc"}),
        ("wheel-dev", "wheel-dev", {"CXXFLAGS": "-DUSER", "FORGE_BASE": "abc"}),
    ],
)
def test_overlay_request_keeps_the_settings_that_apply_to_a_wheel(preset_name, expected_preset, expected_defines):
    flags = create_backend(preset_name).create_overlay_request(Path("/env/bin/python"), "abc").flags
    assert flags.preset == expected_preset
    assert flags.python == "/env/bin/python"
    assert flags.roots == {"cuda": "/cuda"}
    assert flags.variables == expected_defines


@pytest.mark.parametrize(
    ("preset_name", "expected_kinds"),
    [("cpu", []), ("cpu-dev", ["unoptimized-timing"]), ("cpu-debug", ["unoptimized-timing"]), ("wheel-dev", [])],
)
def test_only_unoptimized_source_builds_get_a_timing_note(preset_name, expected_kinds):
    assert [finding.kind for finding in create_backend(preset_name).check_timing_accuracy()] == expected_kinds


def test_only_an_overlay_allows_installing_a_wheel():
    inputs = SimpleNamespace(settings=SimpleNamespace(preset=parse_preset("cpu")))
    create_backend("wheel").check_wheel_installable(inputs)
    with pytest.raises(ForgeError, match="cpu builds without one"):
        create_backend("cpu").check_wheel_installable(inputs)
