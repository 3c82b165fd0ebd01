import base64
import hashlib

from doctor_fixture import create_toolkit, create_torch_package, extract_fix_command
from support import write_file


def test_notes_that_extensions_would_use_another_toolkit(doctor):
    old_toolkit = create_toolkit(doctor.directory / "old", "11.8.89")
    doctor.expect_single_finding("mixed-cuda-toolkits", "note", "--cuda", doctor.cuda, CUDA_HOME=old_toolkit)


def test_reports_edited_extension_builder_inside_and_outside_checkout(doctor):
    original_source = "command = ['ninja', '-v']\n"
    digest = base64.urlsafe_b64encode(hashlib.sha256(original_source.encode()).digest()).decode().rstrip("=")
    record = f"\ntorch/a.pyc,,\ntorch/utils/cpp_extension.py,sha256={digest},26\n"
    write_file(doctor.site_packages / "torch-2.6.0.dist-info/RECORD", record)
    builder = create_torch_package(doctor.site_packages) / "torch/utils/cpp_extension.py"
    write_file(builder, original_source.replace("-v", "--version"))
    finding = doctor.expect_single_finding(
        "extension-objects-missing", "error", "--skip-check", "other-torch-installed"
    )
    assert extract_fix_command(finding).endswith("--force-reinstall --no-deps torch==2.6.0")
    assert doctor.get_findings("--skip-check", "not-a-checkout", cwd=doctor.directory) == [finding]
    builder.write_text(original_source)
    assert doctor.has_no_findings("--skip-check", "not-a-checkout", cwd=doctor.directory)
    doctor.expect_single_finding("other-torch-installed", "error")


def test_checks_installed_torch_outside_any_project(doctor):
    version_file = create_torch_package(doctor.site_packages) / "torch/version.py"
    write_file(version_file, "__version__ = '2.1.0'\ncuda: Optional[str] = '11.8'\n")
    findings = doctor.get_findings(cwd=doctor.directory, CXXFLAGS="-D_GLIBCXX_USE_CXX11_ABI=1")
    assert [finding["kind"] for finding in findings] == ["mixed-cuda-toolkits", "cxx11-abi-mismatch", "not-a-checkout"]


def test_preset_or_missing_directory_outside_project_is_error(doctor):
    doctor.expect_single_finding("not-a-checkout", "error", "--preset", "cpu", cwd=doctor.directory)
    doctor.expect_single_finding("not-a-checkout", "error", cwd=doctor.directory / "missing")
