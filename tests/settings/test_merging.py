from pathlib import Path

import pytest

from torchforge.common.errors import ForgeError
from torchforge.settings.layer import ENVIRONMENT_SOURCE, FLAGS_SOURCE, SettingsLayer
from torchforge.settings.merging import merge_layers
from torchforge.settings.variables import read_environment_settings


def merge_settings(preset="auto", roots=None, defines=None, file_variables=None, **environ):
    flags = SettingsLayer(FLAGS_SOURCE, preset=preset, roots=roots or {}, variables=defines or {})
    environment = SettingsLayer(ENVIRONMENT_SOURCE, variables=read_environment_settings(environ, Path("/cwd")))
    return merge_layers([flags, environment, SettingsLayer("forge.toml", variables=file_variables or {})])


def merge_with_variant(variant, flag_preset=None, file_preset=None, active_preset="auto"):
    layers = [
        SettingsLayer(FLAGS_SOURCE, preset=flag_preset),
        SettingsLayer(ENVIRONMENT_SOURCE, variables={"PYTORCH_VARIANT": variant}),
        SettingsLayer("forge.toml", preset=file_preset),
    ]
    return merge_layers(layers, active_preset)


def test_priority_is_flags_then_environment_then_file_then_preset():
    file_variables = {"USE_A": "1", "USE_B": "1", "USE_C": "1", "BUILD_TEST": "0"}
    settings = merge_settings("cpu-tests", defines={"USE_A": "no"}, file_variables=file_variables, USE_A="1", USE_B="0")
    assert settings.options == {
        "USE_A": ("OFF", "-D USE_A"),
        "USE_B": ("OFF", "USE_B"),
        "USE_C": ("ON", "forge.toml"),
        "BUILD_TEST": ("OFF", "forge.toml"),
    }


def test_higher_layer_wins_with_any_synonym():
    settings = merge_settings(
        defines={"CXX": "clang++", "DEBUG": "1"}, CMAKE_CXX_COMPILER="g++", CMAKE_BUILD_TYPE="release"
    )
    assert settings.compilers["cxx"].value == "clang++"
    assert settings.options["CMAKE_BUILD_TYPE"].value == "Debug"


def test_setup_py_variables_keep_their_meaning():
    settings = merge_settings(
        REL_WITH_DEB_INFO="1", MAX_JOBS="3", CFLAGS="-g1", CC="ccache gcc -m64", PYTORCH_BUILD_VERSION="9"
    )
    assert settings.options["CMAKE_BUILD_TYPE"].value == "RelWithDebInfo"
    assert settings.jobs == 3
    assert settings.compilers["cc"].value == "gcc"
    assert settings.environment == {
        "CFLAGS": "-m64 -g1",
        "CXXFLAGS": "-g1",
        "PYTORCH_BUILD_VERSION": "9",
        "PYTORCH_BUILD_NUMBER": "1",
    }


def test_ignores_variables_of_other_tools():
    assert merge_settings(BUILD_NUMBER="812", BUILD_SOURCEBRANCH="main", DEBUG="*", USE_X="").options == {}


def test_architecture_in_preset_name_overrides_variable():
    assert merge_settings("cu121-sm90", TORCH_CUDA_ARCH_LIST="nonsense").architectures.origin == "preset cu121-sm90"
    assert merge_settings("cu121", TORCH_CUDA_ARCH_LIST="8.0").architectures.origin == "TORCH_CUDA_ARCH_LIST"


def test_preset_overrides_cuda_variable_with_warning():
    settings = merge_settings("cpu", USE_CUDA="1")
    assert settings.dependencies["cuda"].switch == "off"
    assert settings.findings[0].severity == "warning"


def test_cuda_flag_that_contradicts_preset_is_an_error():
    assert merge_settings("cu121", roots={"cuda": "off"}).findings[0].severity == "error"


def test_cuda_home_does_not_conflict_with_cpu_preset():
    assert merge_settings("cpu", CUDA_HOME="/cuda").findings == ()


def test_path_overrides_off_in_lower_layer():
    assert merge_settings(roots={"cudnn": "/a"}, USE_CUDNN="0").dependencies["cudnn"].switch == ""


def test_off_overrides_path_in_lower_layer():
    assert merge_settings(roots={"cudnn": "off"}, CUDNN_ROOT="/a").dependencies["cudnn"].switch == "off"


def test_switch_combines_with_path_in_lower_layer():
    setting = merge_settings(defines={"USE_CUDNN": "1"}, CUDNN_ROOT="relative").dependencies["cudnn"]
    assert setting.switch == "on"
    assert setting.root == Path("/cwd/relative")


def test_library_file_specifies_its_directory():
    assert merge_settings(CUDNN_LIBRARY="/a/lib/libcudnn.so.9").dependencies["cudnn"].library_dir == Path("/a/lib")


def test_selecting_one_blas_disables_the_other():
    assert merge_settings(roots={"openblas": "/o"}, MKLROOT="/m").dependencies["mkl"].switch == "off"
    assert merge_settings(BLAS="OpenBLAS", MKLROOT="/m").dependencies["mkl"].switch == "off"


def test_reports_variables_that_specify_different_toolkits():
    settings = merge_settings(CUDA_HOME="/one", CUDACXX="/two/bin/nvcc")
    assert settings.dependencies["cuda"].root == Path("/one")
    assert settings.findings[0].kind == "conflicting-settings"


def test_target_directory_does_not_conflict_with_its_toolkit():
    assert merge_settings(CUDA_HOME="/one", CUDA_TOOLKIT_ROOT_DIR="/one/targets/x86_64-linux").findings == ()


@pytest.mark.parametrize(
    ("presets", "expected_preset", "expected_kinds"),
    [
        ({}, "cu132", []),
        ({"active_preset": "cpu-dev"}, "cu132", []),
        ({"file_preset": "cu134-sm90"}, "cu132", []),
        ({"active_preset": "cu132-sm90-dev"}, "cu132-sm90-dev", []),
        ({"flag_preset": "cu132-sm90"}, "cu132-sm90", []),
        ({"flag_preset": "cpu"}, "cpu", ["setting-not-used"]),
        ({"active_preset": "wheel"}, "wheel", ["setting-not-used"]),
    ],
)
def test_variant_ranks_between_flag_and_settings_files(presets, expected_preset, expected_kinds):
    settings = merge_with_variant("cu132", **presets)
    assert settings.preset.name == expected_preset
    assert [finding.kind for finding in settings.findings] == expected_kinds
    assert "PYTORCH_VARIANT" not in settings.options


@pytest.mark.parametrize("variant", ["xpu", "rocm10.1", "wheel", "cpu-dev"])
def test_rejects_unsupported_variant(variant):
    with pytest.raises(ForgeError, match=f"PYTORCH_VARIANT is '{variant}'"):
        merge_with_variant(variant)
