"""`forge setup`, end to end, against a real conda channel."""

import os
import pty
import re
import subprocess

import pytest
from conda_channel import CHANNEL_PRESET, create_channel_plan
from support import FORGE, ExampleProject, create_fake_toolkit, create_venv, run_command, write_file

from torchforge.distribution.wheel_format import WheelMember, write_wheel

pytestmark = pytest.mark.slow
SETUP_ARGUMENTS = ("setup", "--preset", CHANNEL_PRESET)


def list_installed_packages(variables):
    records = variables["XDG_DATA_HOME"].glob("torchforge/toolchains/*/conda-meta/*.json")
    return sorted(record.name for record in records)


def get_selected_libraries(project, variables):
    """Return the version and origin of CUDA and of cuDNN in the plan of `project`, omitting any that it lacks."""
    dependencies = create_channel_plan(project.root, variables).configuration.dependencies
    selected = {name: dependencies[name] for name in ("cuda", "cudnn") if dependencies[name]}
    return {name: (component.version, component.origin) for name, component in selected.items()}


def run_confirmed_setup(project, variables):
    return project.run_forge(*SETUP_ARGUMENTS, "--yes", **variables)


def run_setup_with_stdin(project, variables, stdin):
    environment = project.get_environment(**variables)
    return run_command(*FORGE, *SETUP_ARGUMENTS, cwd=project.root, env=environment, stdin=stdin, check=False)


def run_setup_on_terminal(project, variables, typed_input):
    controller, terminal = pty.openpty()
    try:
        os.write(controller, typed_input)
        return run_setup_with_stdin(project, variables, terminal)
    finally:
        os.close(controller)
        os.close(terminal)


def test_missing_toolkit_error_suggests_setup(example, machine_variables):
    findings = create_channel_plan(example.root, machine_variables).findings
    (error,) = [finding for finding in findings if finding.severity == "error"]
    assert error.fix.endswith("forge setup --preset cu125-sm90")


def test_setup_installs_nothing_without_confirmation(example, machine_variables):
    result = run_setup_with_stdin(example, machine_variables, subprocess.DEVNULL)
    assert result.returncode == 1
    assert "--yes" in result.stderr
    assert run_setup_on_terminal(example, machine_variables, b"\n").returncode == 1
    assert list_installed_packages(machine_variables) == []


def test_confirmed_setup_installs_once_and_stores_no_secret(example, machine_variables):
    result = run_setup_on_terminal(example, machine_variables, b"y\n")
    assert result.returncode == 0, result.stderr
    assert "to download" in result.stdout
    assert get_selected_libraries(example, machine_variables) == {
        "cuda": ("12.5.1", "forge setup"),
        "cudnn": ("9.1.0", "CUDA toolkit"),
    }
    assert "to download" not in example.run_forge(*SETUP_ARGUMENTS, **machine_variables).stdout
    files = [path for path in (*machine_variables["HOME"].rglob("*"), *example.root.rglob("*")) if path.is_file()]
    assert [file for file in files if re.search(b"dummy[-/%]", file.read_bytes() + bytes(file))] == []


def test_unfinished_toolchain_is_unused_until_reinstalled_and_can_be_removed(example, machine_variables):
    run_confirmed_setup(example, machine_variables)
    next(machine_variables["HOME"].rglob("forge-toolchain.json")).unlink()
    listing = example.run_forge("setup", "--list", **machine_variables).stdout
    assert "(unfinished)" in listing
    assert get_selected_libraries(example, machine_variables) == {}
    run_confirmed_setup(example, machine_variables)
    assert get_selected_libraries(example, machine_variables)["cuda"] == ("12.5.1", "forge setup")
    example.run_forge("setup", "--remove", listing.split()[0], **machine_variables)
    assert list_installed_packages(machine_variables) == []


def test_remove_rejects_unknown_toolchain(example, machine_variables):
    assert "unknown-toolchain" in example.expect_failure("setup", "--remove", "../..", **machine_variables)


def test_lock_file_selects_toolchain_for_each_machine_and_checkout(example, channel, machine_factory, tmp_path):
    first_machine = machine_factory("first")
    run_confirmed_setup(example, first_machine)
    lock_text = (example.root / "forge.lock").read_text()
    assert "127.0.0.1" not in lock_text
    example.run_git("add", "-f", "forge.lock")
    example.commit_all()

    # Another machine installs the locked packages, although the channel has a later cuDNN.
    channel.add_cudnn("9.9.0")
    second_machine = machine_factory("second")
    run_confirmed_setup(example, second_machine)
    assert list_installed_packages(second_machine) == list_installed_packages(first_machine) != []
    assert example.run_git("status", "--porcelain") == ""

    # Another checkout locks the toolchain that its machine already has.
    other_project = ExampleProject.from_example(tmp_path / "other")
    other_lock_file = other_project.root / "forge.lock"
    run_confirmed_setup(other_project, first_machine)
    assert other_lock_file.read_text() == lock_text

    # With a different lock file, that checkout needs a second toolchain on the first machine.
    other_lock_file.unlink()
    run_confirmed_setup(other_project, machine_factory("third"))
    assert get_selected_libraries(other_project, first_machine) == {}
    run_confirmed_setup(other_project, first_machine)
    assert get_selected_libraries(example, first_machine)["cudnn"][0] == "9.1.0"
    assert get_selected_libraries(other_project, first_machine)["cudnn"][0] == "9.9.0"

    # A locked sysroot that is later than the machine's glibc is rejected.
    write_file(other_lock_file, lock_text.replace('"cuda-version"', '"sysroot_linux-64"'))
    assert "is for glibc 12.5" in other_project.expect_failure(*SETUP_ARGUMENTS, "--yes", **machine_factory("fourth"))


def test_mismatched_cuda_home_fails_before_installing(example, machine_variables, tmp_path):
    cuda_home = create_fake_toolkit(tmp_path / "cuda", "11.8.89")
    assert "11.8" in example.expect_failure(*SETUP_ARGUMENTS, "--yes", **machine_variables, CUDA_HOME=cuda_home)
    assert list_installed_packages(machine_variables) == []


def test_setup_reports_errors_that_installing_cannot_fix(example, machine_variables):
    result = example.run_forge("setup", "--preset", "cu125", "--yes", **machine_variables, CUDA_VISIBLE_DEVICES="")
    assert "architecture-needed" in result.stderr
    assert "Nothing more is lacking" not in result.stdout


def test_setup_without_flags_uses_configured_python(example, machine_variables, tmp_path):
    python = create_venv(tmp_path / "other")
    example.replace_text("setup.py", "install_requires = []", "install_requires = ['tiny-need']")
    example.run_forge("configure", "--preset", "cpu", "--python", python)
    assert f"Into {python}: tiny-need" in example.run_forge("setup", "--dry-run", **machine_variables).stdout


def test_download_with_wrong_hash_installs_nothing(example, channel, machine_variables):
    other_archive = channel.archive_directory / "mold-12.5-0.tar.bz2"
    other_archive.with_name("cudnn-9.1.0-0.tar.bz2").write_bytes(other_archive.read_bytes())
    assert "download-failed" in example.expect_failure(*SETUP_ARGUMENTS, "--yes", **machine_variables)
    assert get_selected_libraries(example, machine_variables) == {}
    assert not (example.root / "forge.lock").exists()


@pytest.mark.parametrize(
    "text", ["{", '{"format": 1, "toolchains": {"a": {"parts": [], "packages": [{"name": "../x"}]}}}']
)
def test_invalid_lock_file_is_not_modified(example, machine_variables, text):
    lock_file = write_file(example.root / "forge.lock", text)
    assert "lock-file-broken" in example.expect_failure(*SETUP_ARGUMENTS, "--yes", **machine_variables)
    assert lock_file.read_text() == text


def test_setup_installs_declared_requirements_and_submodules(machine_variables, tmp_path):
    project = ExampleProject.from_example(tmp_path, "tinytorch-mid-2026")
    submodule = ExampleProject(write_file(tmp_path / "library/LICENSE").parent, None)
    submodule.run_git("init", "-q")
    submodule.commit_all()
    for path in ("third_party/fmt", "third_party/cutlass"):
        project.run_git("-c", "protocol.file.allow=always", "submodule", "add", "-q", submodule.root, path)
    project.replace_text("pyproject.toml", '"ninja"', '"ninja", "astunparse"')
    project.commit_all()
    project.run_git("submodule", "deinit", "-f", "--all")
    members = [
        WheelMember("astunparse.py", b""),
        WheelMember("astunparse-1.dist-info/METADATA", b"Metadata-Version: 2.1\nName: astunparse\nVersion: 1\n"),
        WheelMember("astunparse-1.dist-info/WHEEL", b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"),
    ]
    write_wheel(tmp_path / "astunparse-1-py3-none-any.whl", members)
    offline_variables = {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": tmp_path, "GIT_ALLOW_PROTOCOL": "file"}
    project.run_forge("setup", "--preset", "cpu", "--yes", **machine_variables, **offline_variables)
    assert len(list(project.root.glob("third_party/*/LICENSE"))) == 2
    run_command(project.python, "-c", "import astunparse")
