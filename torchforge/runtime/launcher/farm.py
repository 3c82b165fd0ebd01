"""Compile on the farm through sccache, and fall back to a local compile when the farm fails or is too slow."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

from torchforge.runtime.files import append_bytes, read_bytes_or_empty
from torchforge.runtime.launcher import circuit_breaker
from torchforge.runtime.launcher.invocation import (
    STATE_DIRECTORY,
    get_option_value,
    is_host_specific,
    is_simple_compile,
    replace_option_values,
    try_lock,
)
from torchforge.runtime.launcher.local_jobs import get_local_job_count
from torchforge.runtime.launcher.sccache_server import MAX_ERROR_LENGTH, FarmUnavailableError, SccacheServer
from torchforge.runtime.scheduler import NETWORK_ERRORS, InvalidSchedulerResponseError, query_scheduler_status

_FINDING_KIND = "farm-unavailable"
_FARM_DIRECTORY = f"{STATE_DIRECTORY}/farm"
_SCHEDULER_TIMEOUT_SECONDS = 5
_PROCESS_POLL_SECONDS = 0.05
_SLOT_POLL_SECONDS = 0.2


class _CompileFailedError(Exception):
    """The farm is available, but the compile produced no object."""

    def __init__(self, remote_error: str | None) -> None:
        super().__init__(remote_error)
        self.remote_error = remote_error
        """The end of sccache's output, or None if the compile that failed was the local one."""


def compile_on_farm(command: list[str], compile_locally: Callable[[list[str]], int]) -> int:
    """Run the compiler `command` on the farm, or else with `compile_locally`, and return the exit status."""
    # Exiting through an exception stops the child processes and removes their directories.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
    os.makedirs(_FARM_DIRECTORY, exist_ok=True)

    should_try_farm = is_simple_compile(command) and not is_host_specific(command)
    remote_error = None
    # While the compile waits for a local slot, it keeps trying the farm, which can become available first.
    while True:
        if should_try_farm:
            try:
                if _try_remote_compile(command):
                    return 0
            except _CompileFailedError as failure:
                should_try_farm = False
                remote_error = failure.remote_error
        slot_descriptor = _try_acquire_local_slot()
        if slot_descriptor is not None:
            break
        time.sleep(_SLOT_POLL_SECONDS)

    status = compile_locally(command)
    os.close(slot_descriptor)
    # If the local compile fails too, the error is in the source and not in the farm.
    if remote_error and status == 0:
        _warn_about_farm(f"failed a compile that succeeds locally ({remote_error})")
    return status


def _try_remote_compile(command: list[str]) -> bool:
    """Return True if the object was written and False if the farm is unavailable, or raise _CompileFailedError."""
    if "FORGE_FARM_IS_DOWN" in os.environ or circuit_breaker.is_suspended(_FINDING_KIND):
        return False
    try:
        _check_scheduler()
        server = SccacheServer(os.environ["FORGE_FARM"], get_local_job_count())
        server.ensure_running()
        _compile_with_sccache(server, command)
    except FarmUnavailableError as error:
        problem = str(error)
    except OSError as error:
        problem = f"cannot be used ({error})"
    else:
        return True
    circuit_breaker.suspend_service(_FINDING_KIND)
    _warn_about_farm(problem)
    return False


def _check_scheduler() -> None:
    """Raise FarmUnavailableError unless the scheduler has workers. sccache waits 20 minutes for one that hangs."""
    try:
        worker_count = query_scheduler_status(os.environ["FORGE_FARM"], _SCHEDULER_TIMEOUT_SECONDS)[0]
    except (*NETWORK_ERRORS, InvalidSchedulerResponseError) as error:
        raise FarmUnavailableError(f"does not respond ({error})") from error
    if not worker_count:
        raise FarmUnavailableError("has no workers")


def _compile_with_sccache(server: SccacheServer, command: list[str]) -> None:
    """Write the object of `command`, or raise _CompileFailedError.

    After FORGE_FARM_PATIENCE seconds a local compile starts too, and the first of the two to finish is used.
    """
    deadline = time.monotonic() + float(os.environ["FORGE_FARM_PATIENCE"])
    log_offset = os.path.getsize(server.log_path)
    with contextlib.ExitStack() as stack:
        remote = stack.enter_context(_IsolatedCompile(server.executable, command, server.environment))
        local = None
        while not remote.has_finished():
            if local is None and time.monotonic() > deadline:
                slot_descriptor = _try_acquire_local_slot()
                if slot_descriptor is not None:
                    stack.callback(os.close, slot_descriptor)
                    local = stack.enter_context(_IsolatedCompile("nice", command, dict(os.environ)))
            if local is not None and local.has_finished():
                if not local.has_succeeded():
                    raise _CompileFailedError(remote_error=None)
                local.publish_outputs()
                _warn_about_farm("is slower than this machine")
                return
            time.sleep(_PROCESS_POLL_SECONDS)
        if not remote.has_succeeded():
            diagnostics = remote.read_diagnostics().decode(errors="replace").strip()
            raise _CompileFailedError(diagnostics[-MAX_ERROR_LENGTH:] or "no object was written")
        remote.publish_outputs()
    _record_compile_location(server, log_offset, remote.object_name, get_option_value(command, "-o"))


class _IsolatedCompile:
    """A compiler process that writes its outputs to a temporary directory.

    The sccache server outlives its client, so an abandoned compile could otherwise overwrite a newer object.
    """

    def __init__(self, wrapper: str, command: list[str], environment: dict[str, str]) -> None:
        """Start `command` through the executable `wrapper`."""
        self._directory = os.path.relpath(tempfile.mkdtemp(dir=_FARM_DIRECTORY))
        self.object_name = f"{os.path.basename(self._directory)}.o"
        """A unique name, which identifies this compile in sccache's log."""
        self._diagnostics_path = f"{self._directory}/messages"
        temporary_outputs = {"-o": f"{self._directory}/{self.object_name}", "-MF": f"{self._directory}/depfile"}
        self._destinations: dict[str, str] = {}
        for option, temporary_path in temporary_outputs.items():
            destination = get_option_value(command, option)
            if destination:
                self._destinations[temporary_path] = destination
        with open(self._diagnostics_path, "wb") as diagnostics:
            self._process = subprocess.Popen(
                [wrapper, *replace_option_values(command, temporary_outputs)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=diagnostics,
                stderr=diagnostics,
                preexec_fn=os.setpgrp,
            )

    def __enter__(self) -> _IsolatedCompile:
        return self

    def __exit__(self, *_: object) -> None:
        if not self.has_finished():
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        shutil.rmtree(self._directory, ignore_errors=True)

    def has_finished(self) -> bool:
        return self._process.poll() is not None

    def has_succeeded(self) -> bool:
        return self._process.returncode == 0 and all(map(os.path.exists, self._destinations))

    def read_diagnostics(self) -> bytes:
        return read_bytes_or_empty(self._diagnostics_path)

    def publish_outputs(self) -> None:
        """Print the diagnostics, and move the object and the depfile to the paths in the original command."""
        sys.stderr.buffer.write(self.read_diagnostics())
        for temporary_path, destination in self._destinations.items():
            shutil.move(temporary_path, destination)


def _record_compile_location(server: SccacheServer, log_offset: int, object_name: str, output_path: str) -> None:
    """Append `output_path` to FORGE_REMOTE_LOG if a worker compiled it, or warn if sccache compiled it locally.

    sccache reports its local fallback only in its log, where `object_name` marks the lines of this compile.
    """
    with open(server.log_path, errors="replace") as log:
        log.seek(log_offset)
        log_text = "".join(line for line in log if f"[{object_name}]: " in line)
    fallback = re.search(r"falling back to local: (.*)", log_text)
    if fallback:
        if "Insufficient capacity" not in fallback[1]:
            _warn_about_farm(f"did not complete a compile ({fallback[1][:MAX_ERROR_LENGTH]})")
    elif "Running job" in log_text and "FORGE_REMOTE_LOG" in os.environ:
        append_bytes(os.environ["FORGE_REMOTE_LOG"], os.fsencode(f"{output_path}\n"))


def _warn_about_farm(problem: str) -> None:
    cause = f"The farm {os.environ['FORGE_FARM']} {problem}. The affected sources are compiled locally."
    circuit_breaker.warn_once(_FINDING_KIND, cause)


def _try_acquire_local_slot() -> int | None:
    """Return the descriptor that locks a free slot for a local compile, or None if all slots are in use.

    ninja's job count is sized for the farm, and far fewer compilers fit in this machine's memory.
    """
    for index in range(get_local_job_count()):
        descriptor = try_lock(f"{_FARM_DIRECTORY}/slot{index}")
        if descriptor is not None:
            return descriptor
    return None
