import pytest
from doctor_fixture import run_forge_in_process

from torchforge.diagnose.bug_report import redact_personal_data


def test_report_has_configuration_and_findings_but_no_secrets(doctor):
    doctor.copy_toolkit()
    variables = doctor.variables | {
        "HOME": doctor.directory,
        "MY_TOKEN": "s3cr3t-value",
        "UNRELATED": "private-thing",
        "CXXFLAGS": "-DA=s3cr3t-value -fno-such-thing",
        "BUILD_PASSWORD": "abc",
    }
    status, page, _ = run_forge_in_process("-C", doctor.root, "doctor", "--report", **variables)
    assert status == 1
    assert "| cuda | 12.1.105 ~/cuda (from CUDA_HOME) |" in page
    assert "**error** `compiler-flag-unknown`" in page
    for private_text in (str(doctor.directory), "s3cr3t", "private-thing", "=abc"):
        assert private_text not in page
    run_forge_in_process("-C", doctor.root, "doctor", "--report", "page.md", **variables)
    assert (doctor.root / "page.md").read_text() == page


def test_report_is_written_when_planning_fails(doctor):
    result = run_forge_in_process("-C", doctor.root, "doctor", "--report", "--python", "/home/ada/missing")
    assert result.status == 1
    assert "The target Python ~/missing" in result.stdout


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-L/data/ada/lib:/data/adam /home/grace/x", "-L~/lib:/data/adam ~/x"),
        ("-I/home/grace/include", "-I~/include"),
        ("/scratch/ada/env", "/scratch/USER/env"),
        ("https://ada:p@ss@example.invalid/x", "https://[hidden]@example.invalid/x"),
        ("-DAPI_KEY='a b' ghp_" + "a" * 30, "-DAPI_KEY=[hidden] [hidden]"),
    ],
)
def test_redacts_home_directories_user_names_and_secrets(text, expected):
    assert redact_personal_data(text, {"HOME": "/data/ada", "USER": "ada", "USE_AUTH": "1"}) == expected
