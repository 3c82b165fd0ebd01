import os
from dataclasses import replace

import pytest
from doctor_fixture import create_library, create_toolkit, extract_fix_command, get_kinds_and_severities
from support import create_shared_library, write_file

from torchforge.checkout.version_constraints import load_max_versions
from torchforge.diagnose.checks.versions import check_versions
from torchforge.diagnose.checks.workarounds import apply_workarounds
from torchforge.presets.cmake_inputs import create_source_inputs


def replace_python_version(plan, version):
    return replace(plan, machine=replace(plan.machine, python=replace(plan.machine.python, version=version)))


def check_with_python(plan, *version):
    return get_kinds_and_severities(check_versions(replace_python_version(plan, version), os.environ))


def check_with_gcc(plan, major_version):
    """Check `plan` as if it used that GCC and Python 3.11 on x86-64."""
    compiler = replace(plan.selection.compiler, family="gcc", version=(major_version, 1, 0))
    machine = replace(plan.machine, host=replace(plan.machine.host, processor="x86_64"))
    plan = replace(plan, selection=replace(plan.selection, compiler=compiler), machine=machine)
    return list(check_versions(replace_python_version(plan, (3, 11)), os.environ))


def test_lowest_applicable_max_cuda_version_is_used():
    assert [load_max_versions("torch", (2, minor))["cuda"] for minor in (3, 4, 8)] == [(12, 3), (12, 8), (12,)]


def test_reports_cuda_newer_than_release_supports(doctor):
    newer_toolkit = create_toolkit(doctor.directory / "newer", "12.4.1")
    write_file(doctor.root / "version.txt", "2.3.0\n")
    finding = doctor.expect_single_finding("pytorch-too-old-for-cuda", "error", CUDA_HOME=newer_toolkit)
    assert "--cuda DIR" in finding["fix"]
    assert doctor.has_no_findings()


def test_table_provides_minimums_that_checkout_does_not_state(doctor):
    min_versions = dict(doctor.create_plan().checkout.version_constraints.min_versions)
    min_versions.pop("clang", None)
    expected = {"python": (3, 9), "cuda": (11, 0), "cudnn": (8, 1, 0), "gcc": (9, 4), "cmake": (3, 18), "nccl": ()}
    assert min_versions == expected


@pytest.mark.parametrize(("version", "severity"), [("8.0.5", "error"), ("8.2.4", "warning")])
def test_reports_cudnn_below_enforced_or_documented_minimum(doctor, version, severity):
    cudnn = create_library(doctor.directory / "cudnn", "cudnn", version)
    doctor.expect_single_finding("cudnn-too-old", severity, "--cudnn", cudnn)


def test_reads_documented_cudnn_minimum_from_readme(doctor):
    cudnn = create_library(doctor.directory / "cudnn", "cudnn", "8.9.7")
    assert doctor.has_no_findings("--cudnn", cudnn)
    write_file(doctor.root / "README.md", "- [NVIDIA cuDNN](https://example.invalid) v9.0 or above\n")
    doctor.expect_single_finding("cudnn-too-old", "warning", "--cudnn", cudnn)


def test_reports_magma_version_that_checkout_rejects(doctor):
    write_file(doctor.root / "aten/src/ATen/native/cuda/BatchLinearAlgebra.cpp", "#if MAGMA_VERSION_MINOR >= 10\n")
    magma = create_library(doctor.directory / "magma", "magma", "2.10.0")
    doctor.expect_single_finding("magma-version-unsupported", "error", "--magma", magma)
    assert doctor.has_no_findings("--magma", "off")


def test_reports_numpy_2_with_old_release(doctor):
    write_file(doctor.root / "version.txt", "2.2.2\n")
    metadata_directory = write_file(doctor.site_packages / "numpy-2.1.0.dist-info/METADATA").parent
    assert extract_fix_command(doctor.expect_single_finding("numpy2-incompatible", "error")).endswith("'numpy<2'")
    metadata_directory.rename(doctor.site_packages / "numpy-1.26.4.dist-info")
    assert doctor.has_no_findings()


def test_max_python_comes_from_checkout(doctor):
    doctor.declare_python_support("3.9", "3.11", "3.10")
    plan = doctor.create_plan()
    assert check_with_python(plan, 3, 11, 9) == []
    assert check_with_python(plan, 3, 12, 0) == [("python-version-unsupported", "warning")]
    assert check_with_python(plan, 3, 13, 0) == [("python-version-unsupported", "error")]


def test_max_python_falls_back_to_table(doctor):
    doctor.declare_python_support()
    plan = doctor.create_plan()
    assert check_with_python(plan, 3, 13, 1) == []
    assert check_with_python(plan, 3, 14, 0) == [("python-version-unsupported", "warning")]
    assert check_with_python(plan, 3, 15, 0) == [("python-version-unsupported", "error")]


def test_versions_newer_than_tables_are_notes(doctor):
    doctor.declare_python_support()
    write_file(doctor.root / "version.txt", "2.15.0\n")
    expected_note = ("version-newer-than-known", "note")
    assert check_with_python(doctor.create_plan(), 3, 30, 0) == [expected_note]
    write_file(doctor.root / "version.txt", "7.0.0a0\n")
    findings = doctor.get_findings(CUDA_HOME=create_toolkit(doctor.directory / "future", "19.0.1"))
    assert [(finding["kind"], finding["severity"]) for finding in findings] == [expected_note, expected_note]


def test_newer_checkout_that_states_its_requirements_has_no_note(doctor):
    write_file(doctor.root / "version.txt", "7.3.0a0\n")
    doctor.expect_single_finding("version-newer-than-known", "note")
    write_file(doctor.root / ".github/scripts/generate_binary_build_matrix.py", 'CUDA_ARCHES = ["13.2"]\n')
    assert doctor.has_no_findings()


def test_reports_missing_nvtoolsext(doctor):
    doctor.declare_options("nvToolsExt")
    doctor.expect_single_finding("nvtoolsext-missing", "error")
    create_shared_library(doctor.copy_toolkit() / "lib/libnvToolsExt.so")
    assert doctor.has_no_findings()


def test_reports_architecture_that_checkout_cannot_parse(doctor):
    module = doctor.root / "cmake/Modules_CUDA_fix/upstream/FindCUDA/select_compute_arch.cmake"
    write_file(module, 'if(arch_name MATCHES "^([0-9]\\\\.[0-9])$")\n')
    doctor.expect_single_finding("gpu-arch-unknown-to-pytorch", "error", TORCH_CUDA_ARCH_LIST="8.6 9.0a")
    assert doctor.has_no_findings(TORCH_CUDA_ARCH_LIST="8.6+PTX")


@pytest.mark.parametrize(
    ("gcc_version", "path", "failing_text", "fixed_text", "kind", "flag"),
    [
        (15, "gloo/gloo/types.h", "uint8_t x;", "#include <cstdint>", "new-gcc-missing-include", "-include cstdint"),
        (12, "fbgemm/CMakeLists.txt", "-Werror", "", "new-gcc-warning-as-error", "-Wno-error=maybe-uninitialized"),
    ],
)
def test_reports_failing_combination_only_if_all_conditions_hold(
    doctor, gcc_version, path, failing_text, fixed_text, kind, flag
):
    doctor.declare_options("USE_DISTRIBUTED", "USE_GLOO", "USE_FBGEMM")
    doctor.variables["USE_CUDA"] = "0"
    file = write_file(doctor.root / "third_party" / path, failing_text)
    plan = doctor.create_plan()
    [finding] = check_with_gcc(plan, gcc_version)
    assert finding.kind == kind
    assert flag in finding.cause + finding.fix
    assert check_with_gcc(plan, 11) == []
    assert check_with_gcc(doctor.create_plan(CXXFLAGS=flag), gcc_version) == []
    assert check_with_gcc(doctor.create_plan(USE_GLOO=0, USE_FBGEMM=0), gcc_version) == []
    write_file(file, fixed_text)
    assert check_with_gcc(plan, gcc_version) == []


def test_fbgemm_workaround_sets_directory_flags(doctor):
    doctor.declare_options("USE_FBGEMM")
    plan = doctor.create_plan(USE_CUDA=0)
    write_file(doctor.root / "third_party/fbgemm/CMakeLists.txt", "-Werror")
    variables = create_source_inputs(apply_workarounds(plan, check_with_gcc(plan, 12))).variables
    assert variables["FORGE_FOLDER_FLAGS"].startswith("third_party/fbgemm=-Wno-error=maybe-uninitialized ")
