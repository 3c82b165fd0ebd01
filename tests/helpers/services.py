"""Real servers on loopback: a farm started with `forge farm`, Redis, and nginx."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
from collections import Counter
from urllib.parse import quote

import psutil
import pytest
from support import FORGE, run_command, wait_until, write_file

from torchforge.discovery.services import query_farm_status
from torchforge.discovery.tools import find_sccache
from torchforge.distributed.worker_requirements import check_worker_requirements, find_bubblewrap

TOKEN = 't0ken"$HOME\\;x'
"""The farm's token. It contains characters that need escaping in a shell, in TOML and in CMake."""


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


class ServerProcess:
    def __init__(self, command, log_file, port, **variables):
        """Start `command` and wait until it listens on `port`."""
        self.log_file = log_file
        self.port = port
        with log_file.open("w") as output:
            environment = {**os.environ, **variables}
            self.process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=environment)
        wait_until(lambda: is_listening(port) or self.process.poll() is not None)
        assert self.process.poll() is None, log_file.read_text()

    def send_signal(self, signal_number):
        """Signal the server and all of its descendants."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*psutil.Process(self.process.pid).children(recursive=True), self.process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal_number)

    def kill(self):
        if self.process.poll() is None:
            self.send_signal(signal.SIGKILL)
            self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class LocalFarm:
    """A scheduler and its workers. Each worker offers one core, so a second concurrent job goes to the next worker."""

    def __init__(self, directory, worker_count=2):
        if not find_sccache(os.environ, "sccache-dist"):
            pytest.skip("needs sccache-dist")
        if worker_count:
            errors = check_worker_requirements(find_bubblewrap(os.environ), directory)
            if errors:
                pytest.skip(errors[0].cause)
        self.directory = directory
        self.scheduler = self._start_service("scheduler")
        self.url = f"http://127.0.0.1:{self.scheduler.port}"
        self.workers = [self._start_service("worker", self.url, "-j", "1") for _ in range(worker_count)]
        wait_until(lambda: query_farm_status(self.url, "").workers == worker_count)

    def _start_service(self, *arguments):
        port = find_free_port()
        command = [*FORGE, "farm", *arguments, "--listen", port, "--dir", self.directory, "-v"]
        # A separate configuration directory keeps the client from finding the token that the scheduler stores.
        variables = {"FORGE_FARM_TOKEN": TOKEN, "XDG_CONFIG_HOME": str(self.directory / "config")}
        return ServerProcess(command, write_file(self.directory / f"{port}.log"), port, **variables)

    @property
    def flags(self):
        """The arguments of `forge configure`. The timeout is long because a toolchain upload is slow under load."""
        return ["--farm", self.url.replace("://", f"://{quote(TOKEN, safe='')}@"), "-D", "FORGE_FARM_PATIENCE=600"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server in (self.scheduler, *self.workers):
            server.kill()


def stop_sccache_servers(runtime_directory):
    """Kill the sccache servers whose sockets are in `runtime_directory`."""
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get("SCCACHE_SERVER_UDS", "").startswith(f"{runtime_directory}/"):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def count_compiles_by_worker(runtime_directory):
    """Return the number of remote compiles by worker port, from the sccache servers in `runtime_directory`."""
    command = [find_sccache(os.environ).path, "--show-stats", "--stats-format", "json"]
    counts = Counter()
    for socket_path in runtime_directory.glob("*/*/socket"):
        statistics = json.loads(run_command(*command, env={"SCCACHE_SERVER_UDS": str(socket_path)}).stdout)
        for worker_address, count in statistics["stats"]["dist_compiles"].items():
            counts[int(worker_address.rpartition(":")[2])] += count
    return counts


def start_redis(directory, password=""):
    executable = _find_program_or_skip("redis-server")
    directory.mkdir(parents=True, exist_ok=True)
    port = find_free_port()
    options = ["--port", port, "--bind", "127.0.0.1", "--save", "", "--dir", directory, "--requirepass", password]
    return ServerProcess([executable, *options], directory / "redis.log", port)


def start_nginx(directory, user, password):
    """Start a WebDAV server with basic authentication."""
    executable = _find_program_or_skip("nginx")
    port = find_free_port()
    write_file(directory / "users", f"{user}:{{PLAIN}}{password}\n")
    temporary_paths = " ".join(
        f"{module}_temp_path tmp;" for module in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    configuration = f"""
        daemon off; master_process off; pid pid; error_log stderr;
        events {{}}
        http {{
            access_log off;
            {temporary_paths}
            server {{
                listen 127.0.0.1:{port}; root store;
                dav_methods PUT DELETE; create_full_put_path on; client_max_body_size 0;
                auth_basic cache; auth_basic_user_file users;
            }}
        }}
    """
    write_file(directory / "nginx.conf", configuration)
    command = [executable, "-p", directory, "-c", "nginx.conf", "-e", "stderr"]
    return ServerProcess(command, directory / "nginx.log", port)


def find_secret_leaks(secret, project, *outputs):
    """Return the files in the checkout of `project`, and those of the texts `outputs`, that contain `secret`."""
    files = [path for path in project.root.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]
    return [*files, *(output for output in outputs if secret in output)]


def _find_program_or_skip(name):
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    if path is None:
        pytest.skip(f"needs {name}")
    return path
