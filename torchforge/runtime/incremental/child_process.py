"""Run CMake or ninja as a child process, without the import time of `subprocess`."""

from __future__ import annotations

import os
import sys

_SIGNAL_EXIT_CODE_BASE = 128


def run_child_process(command: list[str]) -> int:
    """Run `command` and return its exit code.

    SIGINT, SIGTERM and SIGHUP are forwarded, so that the child can stop its own children. This process then exits, and
    the next build records the results of this one.
    """
    import signal

    sys.stdout.flush()
    child_pid = os.posix_spawnp(command[0], command, os.environ, setsigdef=[signal.SIGPIPE])
    received_signals: list[int] = []

    def forward_signal(signal_number: int, _frame: object) -> None:
        received_signals.append(signal_number)
        os.kill(child_pid, signal_number)

    previous_handlers = {}
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        previous_handlers[signal_number] = signal.signal(signal_number, forward_signal)
    _, wait_status = os.waitpid(child_pid, 0)
    for signal_number, handler in previous_handlers.items():
        signal.signal(signal_number, handler)

    if received_signals:
        sys.exit(_SIGNAL_EXIT_CODE_BASE + received_signals[0])
    if os.WIFEXITED(wait_status):
        return os.WEXITSTATUS(wait_status)
    return _SIGNAL_EXIT_CODE_BASE + os.WTERMSIG(wait_status)
