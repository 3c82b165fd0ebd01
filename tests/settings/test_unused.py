import pytest

from torchforge.settings.layer import FLAGS_SOURCE, SettingsLayer, SettingValue
from torchforge.settings.merging import merge_layers
from torchforge.settings.unused import check_overridden_options


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [
        ({"preset": "cu121-sm90", "variables": {"TORCH_CUDA_ARCH_LIST": "8.0"}}, "TORCH_CUDA_ARCH_LIST=8.0"),
        ({"preset": "cpu", "variables": {"TORCH_CUDA_ARCH_LIST": "8.0"}}, "preset cpu"),
        ({"variables": {"CXX": "clang++", "CMAKE_CXX_COMPILER": "g++"}}, "CXX=clang++"),
        ({"variables": {"DEBUG": "1", "CMAKE_BUILD_TYPE": "Release"}}, "DEBUG=1"),
        ({"roots": {"cuda": "/a"}, "variables": {"CUDA_HOME": "/b"}}, "CUDA_HOME=/b"),
        ({"team": {"remote_cache_read_only": "on"}}, "no shared cache"),
        ({"skipped_checks": ("plan-not-mett",)}, "Did you mean 'plan-not-met'?"),
        ({"skipped_checks": ("cuda-not-found",)}, "nothing to build"),
    ],
)
def test_warns_about_flag_without_effect(flags, expected_text):
    [finding] = merge_layers([SettingsLayer(FLAGS_SOURCE, **flags)]).findings
    assert (finding.kind, finding.severity) == ("setting-not-used", "warning")
    assert expected_text in finding.cause + finding.fix


def test_consistent_flags_have_no_findings():
    variables = {"TORCH_CUDA_ARCH_LIST": "9.0", "DEBUG": "1", "CMAKE_BUILD_TYPE": "debug"}
    assert (
        merge_layers(
            [SettingsLayer(FLAGS_SOURCE, "cu121-sm90", variables=variables, skipped_checks=("unknown-option",))]
        ).findings
        == ()
    )


@pytest.mark.parametrize(
    "kind", ["build-requirements-missing", "run-time-requirements-missing", "mkl-header-library-mismatch"]
)
def test_skip_check_accepts_kind_that_is_formatted_at_run_time(kind):
    assert merge_layers([SettingsLayer(FLAGS_SOURCE, skipped_checks=(kind,))]).findings == ()


@pytest.mark.parametrize("name", ["severity", "findings", "magma", "cuda-version-unsupported"])
def test_skip_check_warns_about_name_that_is_not_a_kind(name):
    [finding] = merge_layers([SettingsLayer(FLAGS_SOURCE, skipped_checks=(name,))]).findings
    assert finding.cause == f"--skip-check names '{name}', which is not a finding kind."


def test_reports_only_option_whose_value_preset_changes():
    values = {"A": "0", "B": "yes", "C": "mkl", "D": "x"}
    options = {name: SettingValue(value, f"-D {name}") for name, value in values.items()}
    [finding] = check_overridden_options(options, {"A": "ON", "B": "ON", "C": "MKL"})
    assert finding.cause.startswith("A=0")
