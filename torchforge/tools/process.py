"""Starts child processes. Commands are argument lists and are never passed to a shell."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Union

from torchforge.runtime import locks

Command = Sequence[Union[str, Path]]

TIMEOUT_STATUS = 124
SPAWN_FAILURE_STATUS = 127
_GRACE_SECONDS = 3
_PR_SET_PDEATHSIG = 1

command_observers: list[Callable[[str], None]] = []
"""Callbacks that receive every command before it starts, as a line that can be pasted into a shell."""


class ProcessResult(NamedTuple):
    status: int
    stdout: str
    stderr: str

    @property
    def ok(self) -> bool:
        return self.status == 0

    @property
    def output(self) -> str:
        return (self.stdout + self.stderr).strip()


def run_captured(
    command: Command, *, cwd: Path | None = None, env: Mapping[str, str] | None = None, timeout: float = 60
) -> ProcessResult:
    """Run `command` and capture its output. A missing program or a timeout gives a failed result, not an exception."""
    _notify_observers(command, cwd, env)
    try:
        child = subprocess.Popen(
            command,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="surrogateescape",
            start_new_session=True,
        )
    except OSError as error:
        return ProcessResult(SPAWN_FAILURE_STATUS, "", f"{command[0]}: {error.strerror}")
    try:
        stdout, stderr = child.communicate(timeout=timeout)
    except BaseException as error:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        # A probe stuck in a GPU driver cannot be killed, so the wait is bounded too.
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=1)
        if not isinstance(error, subprocess.TimeoutExpired):
            raise
        return ProcessResult(TIMEOUT_STATUS, "", f"{command[0]} timed out after {timeout:g} s")
    return ProcessResult(child.returncode, stdout, stderr)


def run_streamed(
    command: Command,
    on_line: Callable[[str], None],
    *,
    cwd: Path,
    env: Mapping[str, str],
) -> int:
    """Run `command`, pass each output line to `on_line`, and return the status. An interrupt kills all descendants."""
    _notify_observers(command, cwd, env)
    child = subprocess.Popen(
        command,
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        pass_fds=list(locks.held_descriptors.values()),
        start_new_session=True,
        preexec_fn=_create_parent_death_hook(),
    )
    assert child.stdout is not None
    with child.stdout:
        try:
            for line in child.stdout:
                on_line(line.rstrip("\n"))
            return child.wait()
        except BaseException:
            _terminate_session(child)
            raise


@contextlib.contextmanager
def open_coprocess(
    command: Command, *, cwd: Path, env: Mapping[str, str], log: Path
) -> Iterator[subprocess.Popen[str]]:
    """Start `command` with pipes for stdin and stdout, and stderr in `log`. Kill its process group on exit."""
    _notify_observers(command, cwd, env)
    with log.open("wb") as log_file:
        child = subprocess.Popen(
            command,
            cwd=cwd,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log_file,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
            preexec_fn=_create_parent_death_hook(),
        )
    try:
        yield child
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError), child:
            pass


@contextlib.contextmanager
def open_background_process(
    command: Command, *, cwd: Path, env: Mapping[str, str], log: Path
) -> Iterator[subprocess.Popen[bytes]]:
    """Start `command` with its output appended to `log`. Kill the processes of its session on exit."""
    _notify_observers(command, cwd, env)
    with log.open("ab") as log_file:
        child = subprocess.Popen(
            command,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
            preexec_fn=_create_parent_death_hook(),
        )
    try:
        yield child
    finally:
        _kill_session(child.pid)
        child.wait()


def run_attached(command: Command, *, cwd: Path, env: Mapping[str, str]) -> int:
    """Run `command` on the user's terminal and return its exit status, which is negative for a signal."""
    _notify_observers(command, cwd, env)
    child = subprocess.Popen(command, cwd=cwd, env=env, preexec_fn=_create_parent_death_hook())
    # Ctrl-C reaches the child too, and a debugger or REPL continues after it.
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        return child.wait()
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def start_detached(command: Command, *, env: Mapping[str, str], inherited_descriptor: int) -> None:
    """Start `command` without a terminal or any of forge's streams, so that it continues after forge exits."""
    _notify_observers(command, None, env)
    streams: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    child = subprocess.Popen(
        command, cwd="/", env=env, pass_fds=[inherited_descriptor], start_new_session=True, **streams
    )
    # Otherwise `Popen` warns that nothing has waited for the process.
    child.returncode = 0


def _notify_observers(command: Command, cwd: Path | None, env: Mapping[str, str] | None) -> None:
    if not command_observers:
        return
    arguments = list(map(str, command))
    if env is not None:
        env_arguments = [argument for name in os.environ if name not in env for argument in ("-u", name)]
        env_arguments += [f"{name}={value}" for name, value in env.items() if os.environ.get(name) != value]
        if env_arguments:
            arguments = ["env", *env_arguments, *arguments]
    line = shlex.join(arguments)
    if cwd:
        line = f"(cd {shlex.quote(str(cwd))} && {line})"
    for observer in command_observers:
        observer(line)


def _create_parent_death_hook() -> Callable[[], None]:
    """Return a `preexec_fn` that makes the kernel terminate the child when forge exits, even by SIGKILL."""
    import ctypes

    prctl = ctypes.CDLL(None).prctl

    def set_death_signal() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)

    return set_death_signal


def _terminate_session(leader: subprocess.Popen[str]) -> None:
    """Stop every process in the session of `leader`, because ninja puts each compiler in a separate process group."""
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(leader.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            leader.wait(_GRACE_SECONDS)
        deadline = time.monotonic() + _GRACE_SECONDS
        while _kill_session(leader.pid) and time.monotonic() < deadline:
            time.sleep(0.02)
        leader.wait()
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def _kill_session(session: int) -> bool:
    """Kill the live processes of `session`, and return whether there were any."""
    import psutil

    has_killed = False
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE:
                process.kill()
                has_killed = True
    return has_killed
