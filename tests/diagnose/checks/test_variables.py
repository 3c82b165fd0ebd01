import pytest
from doctor_fixture import create_library


def test_reports_mistaken_variable_only_if_it_would_change_build(doctor):
    requested_root = create_library(doctor.directory / "requested", "nccl", "2.21.5")
    discovered_root = create_library(doctor.directory / "discovered", "nccl", "2.21.5")
    doctor.variables |= {"USE_NCCL": "1", "CMAKE_PREFIX_PATH": discovered_root}
    finding = doctor.expect_single_finding(
        "variable-ignored", "warning", NCCL_LIBRARY=requested_root / "lib/libnccl.so"
    )
    assert "NCCL_LIB_DIR" in finding["fix"]
    assert doctor.has_no_findings(NCCL_LIB_DIR=requested_root / "lib")
    assert doctor.create_plan(NCCL_LIB_DIR=requested_root / "lib").selection.libraries["nccl"].root == requested_root
    assert doctor.has_no_findings(
        NCCL_LIBRARY=discovered_root / "lib/libnccl.so", CUDA_ROOT=doctor.cuda, MAGMA_DIR="/disabled"
    )


def test_reports_obsolete_switch_only_if_enabled(doctor):
    assert "USE_CUDA=0" in doctor.expect_single_finding("variable-ignored", "warning", NO_CUDA=1)["fix"]
    assert doctor.has_no_findings(NO_CUDA=0)


@pytest.mark.parametrize(
    ("variable", "value", "valid_template"),
    [
        ("CMAKE_PREFIX_PATH", "$(dirname $(which conda))/../", "{cuda}"),
        ("CUDA_HOME", "${PREFIX}/cuda", "{cuda}"),
        ("LDFLAGS", "-L`pwd`", "-L{cuda} -Wl,-rpath,${{ORIGIN}}"),
    ],
)
def test_unexpanded_variable_is_first_finding(doctor, variable, value, valid_template):
    finding = doctor.get_findings(**{variable: value})[0]
    assert (finding["kind"], finding["severity"]) == ("unexpanded-variable", "error")
    assert finding["evidence"] == f"{variable}={value}"
    assert doctor.get_findings("-D", f"{variable}={value.removesuffix('../')}")[0]["kind"] == "unexpanded-variable"
    assert doctor.has_no_findings(**{variable: valid_template.format(cuda=doctor.cuda)})
