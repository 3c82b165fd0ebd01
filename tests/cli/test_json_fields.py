"""`ExampleProject.run_forge_json` compares every document with the documented fields. These tests complete that."""

import re
import shutil

import pytest
from json_contract import assert_documented_fields
from shared_build import create_session_build_fixture
from support import REPOSITORY, run_command, write_file

from torchforge.cli import json_fields

LATEST_RELEASE = "8fe795d"
project = create_session_build_fixture(may_reconfigure=True)


def test_commands_without_another_json_test_print_their_fields(project, tmp_path):
    log = write_file(tmp_path / "build.log", "ld: final link failed: No space left on device\n")
    assert project.run_forge_json("explain", log)["findings"][0]["kind"] == "disk-full"
    assert project.run_forge_json("compat", "2.6")["version"] == "2.6"
    assert project.run_forge_json("test", "--dry-run", "-k", "autograd")["test_files"] == ["test/test_autograd.py"]


@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_debug_prints_its_fields(project):
    assert "gdb" in project.run_forge_json("debug", "python")["command"][0]


def test_some_test_checks_the_json_of_every_command():
    test_code = "".join(
        path.read_text() for path in (REPOSITORY / "tests").rglob("test_*.py") if "real" not in path.name
    )
    assert json_fields.FIELDS.keys() <= set(
        re.findall(r'(?:run_forge_json\(|assert_documented_fields\(\[)\s*"(\w+)"', test_code)
    )


def test_missing_field_fails_the_check():
    with pytest.raises(AssertionError, match="missing from forge shell"):
        assert_documented_fields(["shell"], {"preset": "cpu"}, is_success=True)


def test_released_fields_are_still_documented():
    result = run_command("git", "show", f"{LATEST_RELEASE}:torchforge/cli/json_fields.py", cwd=REPOSITORY, check=False)
    if result.returncode:
        pytest.skip(f"this clone lacks the commit {LATEST_RELEASE}")
    released = {}
    exec(result.stdout, released)
    assert released["CONFIGURATION"].keys() <= json_fields.CONFIGURATION.keys()
    assert released["FINDING"].keys() <= json_fields.FINDING.keys()
    for command, fields in released["FIELDS"].items():
        assert fields.keys() <= json_fields.FIELDS[command].keys(), command
