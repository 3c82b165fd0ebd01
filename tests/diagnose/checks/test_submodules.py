import shutil

import pytest
from doctor_fixture import extract_fix_command
from support import ExampleProject, run_command, write_file


def create_repository(directory):
    repository = ExampleProject(directory, None)
    write_file(directory / "LICENSE")
    repository.run_git("init", "-q")
    repository.commit_all()
    return repository


@pytest.fixture
def superproject(doctor, monkeypatch):
    """The checkout with the submodules kineto, XNNPACK and googletest, each of which has an empty nested submodule."""
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    doctor.declare_options("USE_MKLDNN", "USE_XNNPACK", "USE_SYSTEM_XNNPACK")
    nested_library = create_repository(doctor.directory / "nested")
    library = create_repository(doctor.directory / "library")
    library.run_git("submodule", "add", "-q", nested_library.root, "libkineto/third_party/dynolog")
    library.commit_all()
    checkout = create_repository(doctor.root)
    for name in ("kineto", "XNNPACK", "googletest"):
        checkout.run_git("submodule", "add", "-q", library.root, f"third_party/{name}")
    checkout.commit_all()
    return checkout


def test_reports_missing_directories_without_gitmodules(doctor):
    cmake = "".join(f"add_subdirectory(third_party/{name})\n" for name in ("fmt", "XNNPACK", "eigen", "gemmlowp"))
    write_file(doctor.root / "cmake/Dependencies.cmake", cmake)
    write_file(doctor.root / "third_party/eigen_pin.txt")
    doctor.declare_options("USE_XNNPACK")
    finding = doctor.expect_single_finding("submodules-missing", "error")
    assert finding["evidence"].split() == ["third_party/fmt", "third_party/XNNPACK"]
    write_file(doctor.root / "third_party/fmt/LICENSE")
    assert doctor.has_no_findings(USE_XNNPACK=0)


def test_bundled_nccl_requires_source_or_pin_file(doctor):
    write_file(doctor.root / "cmake/PreBuildSteps.cmake", "FetchContent_Declare(nccl)\n")
    doctor.expect_single_finding("bundled-nccl-source-missing", "error", USE_NCCL=1, USE_SYSTEM_NCCL=0)
    write_file(doctor.root / ".ci/docker/ci_commit_pins/nccl.txt", "v2.29.7-1\n")
    assert doctor.has_no_findings(USE_NCCL=1, USE_SYSTEM_NCCL=0)


def test_reports_only_required_empty_submodules(doctor, superproject):
    superproject.run_git("submodule", "deinit", "-q", "third_party/XNNPACK", "third_party/googletest")
    assert doctor.has_no_findings(USE_XNNPACK=0)
    assert doctor.has_no_findings(USE_SYSTEM_XNNPACK=1)

    # Some releases require every top-level submodule in their CMake code.
    pre_build_steps = write_file(doctor.root / "cmake/PreBuildSteps.cmake", 'file(STRINGS ".gitmodules" paths)\n')
    finding = doctor.expect_single_finding("submodules-missing", "error", USE_XNNPACK=0)
    assert finding["evidence"].split() == ["third_party/XNNPACK", "third_party/googletest"]
    pre_build_steps.unlink()

    doctor.declare_options("USE_KINETO")
    finding = doctor.expect_single_finding("submodules-missing", "error")
    assert finding["evidence"].split() == ["third_party/kineto/libkineto/third_party/dynolog", "third_party/XNNPACK"]
    run_command("sh", "-c", extract_fix_command(finding))
    assert doctor.has_no_findings()


def test_submodule_ahead_is_warning_and_behind_is_error(doctor, superproject):
    submodule = ExampleProject(doctor.root / "third_party/XNNPACK", None)
    submodule.commit_all()
    doctor.expect_single_finding("submodules-out-of-date", "warning")
    submodule.run_git("checkout", "-q", "HEAD~2")
    finding = doctor.expect_single_finding("submodules-out-of-date", "error")
    run_command("sh", "-c", extract_fix_command(finding))
    assert doctor.has_no_findings()


def test_fix_for_source_archive_is_recursive_clone(doctor, superproject):
    superproject.run_git("submodule", "deinit", "-q", "--all")
    shutil.rmtree(doctor.root / ".git")
    assert "git clone --recursive" in doctor.expect_single_finding("submodules-missing", "error")["fix"]
