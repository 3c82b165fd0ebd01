"""Builds that are interrupted, killed or concurrent, or that run out of memory or disk space."""

import contextlib
import shlex
import signal
import uuid

import psutil
import pytest
from support import FORGE, ExampleProject, run_command, wait_until, write_file, write_script

pytestmark = pytest.mark.slow
OUT_OF_MEMORY_MESSAGE = "c++: fatal error: Killed signal terminated program cc1plus"


class FaultyLauncher:
    """A compiler launcher that logs its process ID, and that marker files make block or fail."""

    def __init__(self, directory):
        self.pid_log = directory / "pids"
        self.block_marker = directory / "block"
        self.fail_once_marker = directory / "fail-once"
        script = write_script(
            directory / "launcher",
            f"echo $$ >>{self.pid_log}\n"
            f"while [ -e {self.block_marker} ]; do sleep 0.05; done\n"
            f'if rm {self.fail_once_marker} 2>/dev/null; then echo "{OUT_OF_MEMORY_MESSAGE}"; exit 1; fi\n'
            'exec "$@"',
        )
        self.configure_arguments = ("configure", "--preset", "cpu", "-D", f"CMAKE_CXX_COMPILER_LAUNCHER={script}")

    def wait_for_compiler_pids(self):
        """Wait until a compile has started, and return the process IDs of all those that have."""
        wait_until(lambda: self.pid_log.exists() and self.pid_log.read_text())
        return [int(pid) for pid in self.pid_log.read_text().split()]


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    return FaultyLauncher(tmp_path_factory.mktemp("launcher"))


@pytest.fixture(scope="module")
def built_project(tmp_path_factory, launcher):
    project = ExampleProject.from_example(tmp_path_factory.mktemp("faults"))
    project.run_forge(*launcher.configure_arguments)
    project.run_forge("build")
    return project


@pytest.fixture
def edited_project(built_project):
    """The shared project with two kernels to recompile."""
    for name in ("AddKernel.cpp", "MulKernel.cpp"):
        with (built_project.root / "aten/src/ATen/native/cpu" / name).open("a") as kernel:
            kernel.write(f"// {uuid.uuid4()}\n")
    return built_project


@pytest.fixture
def blocked_project(edited_project, launcher):
    """The edited project, whose compiles block until `launcher.block_marker` is removed."""
    launcher.pid_log.unlink(missing_ok=True)
    write_file(launcher.block_marker)
    yield edited_project
    launcher.block_marker.unlink(missing_ok=True)


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize(("signal_number", "expected_exit_code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_interruption_stops_compilers(blocked_project, launcher, signal_number, expected_exit_code):
    with blocked_project.start_forge("build") as forge:
        launcher.wait_for_compiler_pids()
        forge.send_signal(signal_number)
        output = forge.communicate()[0]
    assert forge.returncode == expected_exit_code
    assert "Traceback" not in output
    assert not any(map(is_running, launcher.wait_for_compiler_pids()))


def test_build_recovers_after_sigkill(blocked_project, launcher):
    blocked_project.replace_text("aten/src/ATen/native/cpu/MulKernel.cpp", "* right[i]", "* right[i] + 40")
    with blocked_project.start_forge("build") as forge:
        compiler_pids = launcher.wait_for_compiler_pids()
        forge.kill()
    wait_until(lambda: not any(map(is_running, compiler_pids)))
    launcher.block_marker.unlink()
    blocked_project.run_forge("build")
    assert blocked_project.evaluate_expression("_C.mul([1], [2], False)") == [42]


def test_second_forge_waits_for_first(blocked_project, launcher):
    with blocked_project.start_forge("build") as first_forge:
        launcher.wait_for_compiler_pids()
        with blocked_project.start_forge("build") as second_forge:
            assert f"Waiting for another forge (process {first_forge.pid})" in second_forge.stdout.readline()
            assert blocked_project.run_forge_json("status")["building"]
            launcher.block_marker.unlink()
            assert "up to date" in second_forge.communicate()[0]
        first_forge.communicate()
    assert first_forge.returncode == second_forge.returncode == 0


def test_killed_compiler_is_retried_with_fewer_jobs(edited_project, launcher):
    edited_project.replace_text("aten/src/ATen/native/cpu/AddKernel.cpp", "+ right[i]", "+ right[i] + 39")
    write_file(launcher.fail_once_marker)
    assert "Trying again with 2 jobs" in edited_project.run_forge("build", "-j", "4").stderr
    assert edited_project.evaluate_expression("_C.add([1], [2], False)") == [42]


def test_configure_repairs_corrupt_state_without_recompiling(built_project, launcher):
    built_project.run_forge("build")
    write_file(built_project.root / ".forge/state.json", '{"format": 1, "requ')
    assert "state-broken" in built_project.expect_failure("build")
    built_project.run_forge(*launcher.configure_arguments)
    assert "Building" not in built_project.run_forge("build").stdout


def test_configure_rejects_state_of_newer_forge(example):
    write_file(example.root / ".forge/state.json", '{"format": 2}')
    assert "Upgrade forge" in example.expect_failure("configure")


def test_full_disk_is_reported_and_preserves_presets(example, tmp_path):
    if run_command("unshare", "-rm", "true", check=False).returncode:
        pytest.skip("needs a mount namespace")
    forge = shlex.join(FORGE)
    disk = tmp_path / "disk"
    disk.mkdir()
    script = f"""
        mount -t tmpfs -o size=40m none {disk} && cp -a {example.root} {disk}/tree && cd {disk}/tree || exit 9
        {forge} configure --preset cpu -q && cp CMakePresets.json {tmp_path}/before
        cat /dev/zero >../filler 2>/dev/null
        {forge} configure --preset cpu-debug -q; echo configure $?
        {forge} build -q; echo build $?
        cmp CMakePresets.json {tmp_path}/before && rm ../filler && {forge} build -q; echo again $?
    """
    result = run_command("unshare", "-rm", "sh", "-c", script, env=example.get_environment())
    assert result.stdout.splitlines() == ["configure 1", "build 1", "again 0"], result.stderr
    assert result.stderr.count("[disk-full]") >= 2
    assert "Traceback" not in result.stderr
