"""The local sccache server that sends this user's compiles to one farm. It is isolated from any other sccache."""

from __future__ import annotations

import json
import os
import random
import socket
import stat
import subprocess

from torchforge.runtime.digest import compute_digest
from torchforge.runtime.files import read_text_or_empty, write_atomically
from torchforge.runtime.locks import acquire_lock

# sccache sends its client's entire environment to the workers, so it receives only the variables that compilers read.
_COMPILER_VARIABLES = (
    "PATH",
    "LD_LIBRARY_PATH",
    "CPATH",
    "C_INCLUDE_PATH",
    "CPLUS_INCLUDE_PATH",
    "COMPILER_PATH",
    "LANG",
)
_COMPILER_VARIABLE_PREFIXES = ("LC_", "GCC_", "NVCC_", "SOURCE_DATE_EPOCH", "CONDA_BUILD_SYSROOT")
_START_TIMEOUT_SECONDS = 20
_DIRECTORY_NAME_LENGTH = 12
MAX_ERROR_LENGTH = 200
"""The number of characters of sccache's output that a warning quotes."""


class FarmUnavailableError(Exception):
    """The message completes a sentence that starts with "The farm URL"."""


class SccacheServer:
    def __init__(self, scheduler_url: str, local_job_count: int) -> None:
        self.executable = os.environ["FORGE_SCCACHE"]
        self._scheduler_url = scheduler_url
        self._local_job_count = local_job_count
        token_path = os.environ["FORGE_FARM_SECRET"]
        self._token = read_text_or_empty(token_path).strip()
        if not self._token:
            raise FarmUnavailableError(f"has no token in {token_path}; `forge configure` stores one")

        # sccache identifies a compiler by its driver alone, so each toolchain needs a separate archive directory.
        toolchain_name = _compute_directory_name(
            self.executable, scheduler_url, os.environ["FORGE_COMPILERS"], socket.gethostname()
        )
        cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._archive_directory = os.path.join(cache_home, "torchforge", "farm", f"client-{toolchain_name}")
        server_name = _compute_directory_name(toolchain_name, self._token, local_job_count)
        self._directory = os.path.join(_create_runtime_directory(), server_name)
        os.makedirs(self._directory, exist_ok=True)
        self.log_path = f"{self._directory}/log"

        self.environment = {
            name: value
            for name, value in os.environ.items()
            if name in _COMPILER_VARIABLES or name.startswith(_COMPILER_VARIABLE_PREFIXES)
        }
        self.environment |= {
            "SCCACHE_CONF": f"{self._directory}/client.toml",
            "SCCACHE_DIR": f"{self._directory}/unused",
            "SCCACHE_SERVER_UDS": f"{self._directory}/socket",
            # ccache is the only cache, because its keys are verified to be correct for nvcc.
            "SCCACHE_NO_CACHE": "1",
            "SCCACHE_DIRECT": "false",
        }

    def ensure_running(self) -> None:
        with acquire_lock(f"{self._directory}/lock"):
            # A cleanup of temporary files can delete the log of a running server.
            if not (self._is_listening() and os.path.exists(self.log_path)):
                self._write_configuration()
                self._start_process()

    def _is_listening(self) -> bool:
        with socket.socket(socket.AF_UNIX) as connection:
            return connection.connect_ex(self.environment["SCCACHE_SERVER_UDS"]) == 0

    def _write_configuration(self) -> None:
        configuration = (
            "[dist]\n"
            f"scheduler_url = {_quote_toml_string(self._scheduler_url)}\n"
            f"cache_dir = {_quote_toml_string(self._archive_directory)}\n"
            "[dist.auth]\n"
            'type = "token"\n'
            f"token = {_quote_toml_string(self._token)}\n"
        )
        write_atomically(self.environment["SCCACHE_CONF"], os.fsencode(configuration), mode=0o600)

    def _start_process(self) -> None:
        write_atomically(self.log_path, b"")
        environment = {
            **self.environment,
            "SCCACHE_ERROR_LOG": self.log_path,
            "SCCACHE_LOG": "error,sccache::compiler::compiler=debug",
        }
        if "TMPDIR" in os.environ:
            environment["TMPDIR"] = os.environ["TMPDIR"]
        # The server runs one preprocessor or local compiler for each core in its affinity mask.
        available_cores = sorted(os.sched_getaffinity(0))
        server_cores = random.sample(available_cores, min(len(available_cores), self._local_job_count))
        try:
            result = subprocess.run(
                [self.executable, "--start-server"],
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_START_TIMEOUT_SECONDS,
                preexec_fn=lambda: os.sched_setaffinity(0, server_cores),
            )
        except subprocess.TimeoutExpired as error:
            raise FarmUnavailableError(
                f"cannot be used, because sccache did not start within {_START_TIMEOUT_SECONDS} s"
            ) from error
        if result.returncode != 0:
            stderr = os.fsdecode(result.stderr).replace(self._token, "[hidden]").strip()
            raise FarmUnavailableError(
                f"cannot be used, because sccache failed to start ({stderr[-MAX_ERROR_LENGTH:]})"
            )


def _quote_toml_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _compute_directory_name(*key: object) -> str:
    return compute_digest(ascii(key), _DIRECTORY_NAME_LENGTH)


def _create_runtime_directory() -> str:
    """Return a private directory for sockets, whose paths must be short and not on a shared home directory."""
    parent = os.environ.get("XDG_RUNTIME_DIR", "")
    if not os.path.isdir(parent):
        parent = "/tmp"
    directory = os.path.join(parent, f"torchforge-{os.getuid()}")
    os.makedirs(directory, mode=0o700, exist_ok=True)
    status = os.lstat(directory)
    if status.st_uid != os.getuid() or status.st_mode != stat.S_IFDIR | 0o700:
        raise FarmUnavailableError(f"cannot be used, because {directory} is not this user's directory with mode 0700")
    return directory
