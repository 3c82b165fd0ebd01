"""`forge doctor` and the checks of `forge configure`, end to end."""

import pytest
from doctor_fixture import run_forge_in_process
from support import create_shared_library


def get_doctor_kinds(project, **variables):
    return [finding["kind"] for finding in project.run_forge_json("doctor", check=False, **variables)["findings"]]


def test_failed_check_stops_configure_before_it_writes(doctor):
    original_paths = sorted(doctor.root.rglob("*"))
    command = ("-C", doctor.root, "configure", "--preset", "cpu", "-D", "CXXFLAGS=-fno-such-thing")
    result = run_forge_in_process(*command, **doctor.variables)
    assert result.status == 1
    assert "[compiler-flag-unknown]" in result.stderr
    assert sorted(doctor.root.rglob("*")) == original_paths
    skip_arguments = ("--dry-run", "--skip-check", "compiler-flag-unknown")
    assert run_forge_in_process(*command, *skip_arguments, **doctor.variables).status == 0


@pytest.mark.slow
def test_built_checkout_is_checked_with_recorded_settings_and_audited(example, tmp_path):
    extra_library = create_shared_library(tmp_path / "extra/libextra.so")
    ldflags = f"-L{extra_library.parent} -Wl,-rpath,{extra_library.parent} -Wl,--no-as-needed -lextra"
    arguments = ("--preset", "cpu", "-D", "USE_CCACHE=0", "--skip-check", "unknown-option")
    example.run_forge("configure", *arguments, LDFLAGS=ldflags)
    example.run_forge("build")
    result = example.run_forge_json("doctor")
    assert (result["preset"], result["findings"]) == ("cpu", [])
    assert get_doctor_kinds(example, CXXFLAGS="-fno-such-thing") == ["compiler-flag-unknown", "shell-differs"]

    # `forge run` removes another torch from the loader's path.
    foreign_directory = create_shared_library(tmp_path / "other/libtinytorch_cpu.so").parent
    code = "import os, tinytorch; print(os.getenv('LD_LIBRARY_PATH'))"
    result = example.run_forge("run", "python", "-c", code, LD_LIBRARY_PATH=foreign_directory)
    assert result.stdout == "None\n"
    assert "[foreign-libtorch-on-path]" in result.stderr

    # The cached audit does not hide a library that was deleted.
    extra_library.unlink()
    assert "shared-library-not-found" in get_doctor_kinds(example)
    assert "shared-library-not-found" not in example.run_forge("doctor", "--no-audit", check=False).stdout
