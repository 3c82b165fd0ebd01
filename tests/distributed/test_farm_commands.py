"""`forge farm`, and the checks of `forge configure` and `forge doctor` against a running farm."""

import json
import os
import signal
import stat

import psutil
import pytest
from json_contract import assert_documented_fields
from services import TOKEN, LocalFarm, ServerProcess, find_free_port, is_listening
from support import FORGE, create_fake_toolkit, run_command, wait_until, write_script

pytestmark = pytest.mark.slow


def run_farm_command(*arguments, **variables):
    result = run_command(*FORGE, "farm", *arguments, cwd="/", env={**os.environ, **variables}, check=False, timeout=60)
    assert "Traceback" not in result.stderr
    return result


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    with LocalFarm(tmp_path_factory.mktemp("farm"), worker_count=1) as running_farm:
        yield running_farm


@pytest.mark.usefixtures("farm")  # It skips the test if sccache-dist is missing.
def test_scheduler_defaults_to_loopback_and_private_token(tmp_path):
    port = find_free_port()
    command = [*FORGE, "farm", "scheduler", "--listen", port, "--dir", tmp_path]
    with ServerProcess(command, tmp_path / "log", port) as scheduler:
        (sccache_dist,) = psutil.Process(scheduler.process.pid).children()
        listeners = [connection for connection in sccache_dist.net_connections() if connection.status == "LISTEN"]
        assert {tuple(listener.laddr) for listener in listeners} == {("127.0.0.1", port)}

        (token_file,) = tmp_path.glob("config/torchforge/secrets/*")
        token = token_file.read_text().strip()
        output = scheduler.log_file.read_text()
        assert stat.S_IMODE(token_file.stat().st_mode) == 0o600
        assert len(token) > 40
        assert str(token_file) in output
        assert token not in output + " ".join(sccache_dist.cmdline())

        assert "it has no workers" in run_farm_command("status", f"127.0.0.1:{port}").stderr
        assert "already listens on" in run_farm_command("scheduler", "--listen", port).stderr
        scheduler.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not is_listening(port))


def test_status_reports_workers_and_cores(farm):
    status = json.loads(run_farm_command("status", farm.url, "--json", FORGE_FARM_TOKEN=TOKEN).stdout)
    assert_documented_fields(["farm"], status, is_success=True)
    assert status == {"url": farm.url, "reachable": True, "workers": 1, "cores": 1, "busy": 0, "findings": []}


def test_status_fails_for_wrong_token(farm):
    result = run_farm_command("status", farm.url, FORGE_FARM_TOKEN="mistyped")
    assert result.returncode == 1
    assert "farm-token-refused" in result.stderr


def test_status_fails_for_unreachable_scheduler():
    result = run_farm_command("status", f"127.0.0.1:{find_free_port()}", "--json")
    assert result.returncode == 1
    assert json.loads(result.stdout)["reachable"] is False


@pytest.mark.parametrize(
    ("arguments", "token", "expected_kind"),
    [
        ([], "", "farm-token-missing"),
        ([], "mistyped", "farm-token-refused"),
        ([], "two words", "bad-setting"),
        (["--listen", "127.0.0.2"], TOKEN, "worker-address-differs"),
        (["--listen", "0.0.0.0"], TOKEN, "bad-setting"),
        (["--listen", "buildbox:1"], TOKEN, "bad-setting"),
        (["--listen", "70000"], TOKEN, "bad-setting"),
        (["--json"], TOKEN, "bad-setting"),
        (["--token-file", "missing"], "", "file-error"),
    ],
)
def test_worker_with_invalid_settings_fails_before_start(farm, tmp_path, arguments, token, expected_kind):
    result = run_farm_command("worker", farm.url, "--dir", tmp_path, *arguments, FORGE_FARM_TOKEN=token)
    assert result.returncode in (1, 2), result.stderr
    assert f"[{expected_kind}]" in result.stderr
    assert not list(tmp_path.glob("forge-worker*"))


def test_configure_rejects_settings_that_cannot_use_farm(example, farm):
    command = ["configure", "--preset", "cpu", "--farm", farm.url]
    assert "farm-token-missing" in example.expect_failure(*command)
    assert "farm-token-refused" in example.expect_failure(*command, FORGE_FARM_TOKEN="mistyped")
    user_launcher = ["-D", "CMAKE_CXX_COMPILER_LAUNCHER=distcc"]
    assert "conflicting-settings" in example.expect_failure(*command, *user_launcher, FORGE_FARM_TOKEN=TOKEN)


@pytest.mark.parametrize(
    ("cuda_version", "sccache_version", "architectures", "failing_argument", "expected_cause"),
    [
        ("13.3.33", "0.17.0", "9.0", "-rdc=true", "misreads the steps of nvcc 13.3"),
        ("12.8.93", "0.18.0", "9.0+PTX", "code=compute_90", "fails on a PTX-only target"),
        ("12.8.93", "0.18.0", "9.0", "code=compute_90", None),
        ("13.3.33", "0.16.0", "9.0", "patched", None),
        ("12.8.93", "0.19.0", "9.0", "-rdc=true", "the farm would get no CUDA file"),
    ],
)
def test_doctor_reports_sccache_and_nvcc_conflict_only_if_probe_fails(
    example, farm, tmp_path, cuda_version, sccache_version, architectures, failing_argument, expected_cause
):
    toolkit = create_fake_toolkit(tmp_path / "cuda", cuda_version)
    write_script(
        tmp_path / "bin/sccache",
        f'case "$*" in --version) echo sccache {sccache_version};; *{failing_argument}*) exit 1;; esac',
    )
    flags = ["--cuda", toolkit, "-D", f"TORCH_CUDA_ARCH_LIST={architectures}", "--farm", farm.url]
    variables = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "FORGE_FARM_TOKEN": TOKEN}
    findings = example.run_forge_json("doctor", *flags, check=False, **variables)["findings"]
    causes = [finding["cause"] for finding in findings if finding["kind"] == "compiler-cache-breaks-nvcc"]
    if expected_cause is None:
        assert causes == []
    else:
        (cause,) = causes
        assert expected_cause in cause
