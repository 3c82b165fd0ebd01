"""A checkout that an earlier release configured keeps working. The releases come from this repository's history."""

import json
import sys

import pytest
from shared_build import ADD_KERNEL
from support import REPOSITORY, run_command, write_file

from torchforge import __version__
from torchforge.discovery.lockfile import read_lockfile

RELEASE_COMMITS = ("d4f6d8a", "8fe795d")
# This script runs against a release, so it uses that release's module names.
WRITE_LOCK_SCRIPT = """
import pathlib
try:
    from torchforge.toolchain.lockfile import Package, Toolchain, write_lock
except ImportError:
    from torchforge.machine.lockfile import Package, Toolchain, write_lock
package = Package("ccache", "4.10", "h0_0", "linux-64", "ccache-4.10-h0_0.conda", 1, "0" * 64)
write_lock(pathlib.Path.cwd(), {"linux-64/cu121": Toolchain(("ccache",), (package,))})
"""
PRESERVED_STATUS_FIELDS = (
    "preset",
    "build_dir",
    "build_type",
    "jobs",
    "python",
    "compiler",
    "settings",
    "optimized",
    "registered",
)


@pytest.fixture(params=RELEASE_COMMITS)
def release_directory(request, tmp_path):
    archive = tmp_path / "release.tar"
    if run_command("git", "archive", "-o", archive, request.param, cwd=REPOSITORY, check=False).returncode:
        pytest.skip("needs the repository's history")
    directory = tmp_path / "release"
    directory.mkdir()
    run_command("tar", "-xf", archive, "-C", directory)
    return directory


def select_preserved_fields(status):
    return {name: status[name] for name in PRESERVED_STATUS_FIELDS}


def read_user_files(project):
    return [(project.root / name).read_bytes() for name in ("forge.toml", "forge.lock")]


def read_state(project):
    return json.loads((project.root / ".forge/state.json").read_text())


@pytest.mark.slow
def test_checkout_built_by_a_release_keeps_its_settings(example, release_directory):
    release = {"PYTHONPATH": release_directory}
    write_file(example.root / "forge.toml", 'format = 1\njobs = 3\n[variables]\nCXXFLAGS = "-DFROM_THE_FILE"\n')
    run_command(sys.executable, "-c", WRITE_LOCK_SCRIPT, cwd=example.root, env=example.get_environment(**release))
    example.run_forge("configure", "--preset", "cpu", "-D", "USE_BOUNDS_CHECKS=0", LDFLAGS="-Wl,-O1", **release)
    example.run_forge("build", "--optimize", ADD_KERNEL, **release)
    old_state = read_state(example)
    assert old_state["forge_version"] != __version__
    expected_status = select_preserved_fields(example.run_forge_json("status", **release))
    expected_user_files = read_user_files(example)

    assert select_preserved_fields(example.run_forge_json("status")) == expected_status
    example.replace_text(ADD_KERNEL, "left[i] + right[i]", "left[i] + right[i] + 40")
    example.run_forge("build")
    status = example.run_forge_json("status")
    assert select_preserved_fields(status) == expected_status
    assert status["pending_steps"] == 0
    assert example.evaluate_expression("_C.add([1.0], [1.0], False)") == [42]
    compile_commands = json.loads((example.root / "build/cpu/compile_commands.json").read_text())
    assert all("-DFROM_THE_FILE" in entry["command"] for entry in compile_commands if entry["file"].endswith(".cpp"))
    assert read_user_files(example) == expected_user_files
    assert list(read_lockfile(example.root)) == ["linux-64/cu121"]

    new_state = read_state(example)
    assert new_state.keys() == old_state.keys()
    assert new_state["request"].keys() == old_state["request"].keys()
    assert new_state["request"]["flags"] == old_state["request"]["flags"]
