"""Suspend the use of a failing shared cache or farm, and warn about it once in each build.

The compiles of a build share this state through marker files. `finding_kind` identifies the service.
"""

from __future__ import annotations

import contextlib
import os
import time

from torchforge.runtime.files import append_bytes
from torchforge.runtime.launcher.invocation import STATE_DIRECTORY

_MARKER_DIRECTORY = f"{STATE_DIRECTORY}/outages"
_SUSPENSION_SECONDS = 60


def is_suspended(finding_kind: str) -> bool:
    try:
        failure_time = os.stat(_get_suspension_marker(finding_kind)).st_mtime
    except OSError:
        return False
    return time.time() - failure_time < _SUSPENSION_SECONDS


def suspend_service(finding_kind: str) -> None:
    os.makedirs(_MARKER_DIRECTORY, exist_ok=True)
    append_bytes(_get_suspension_marker(finding_kind), b"\n")


def warn_once(finding_kind: str, cause: str) -> None:
    """Print a warning, which forge parses into a finding, unless this build has already printed one of that kind."""
    os.makedirs(_MARKER_DIRECTORY, exist_ok=True)
    marker = _get_warning_marker(finding_kind)
    with contextlib.suppress(FileExistsError):
        os.close(os.open(marker, os.O_CREAT | os.O_EXCL))
        line = f"forge: warning: {' '.join(cause.split())} [{finding_kind}]\n"
        # ccache stores stderr and would repeat the warning on every hit. It provides UNCACHED_ERR_FD for this purpose.
        os.write(int(os.environ.get("UNCACHED_ERR_FD", 2)), line.encode(errors="replace"))
        # Remove the markers of earlier builds.
        for name in os.listdir(_MARKER_DIRECTORY):
            if name.startswith(finding_kind) and not name.startswith(os.path.basename(marker)):
                os.unlink(f"{_MARKER_DIRECTORY}/{name}")


def _get_warning_marker(finding_kind: str) -> str:
    return f"{_MARKER_DIRECTORY}/{finding_kind}.{_get_ninja_process_id()}.run"


def _get_suspension_marker(finding_kind: str) -> str:
    return f"{_get_warning_marker(finding_kind)}.paused"


def _get_ninja_process_id() -> str:
    """Return the parent of this process group's leader, or "" if it is unknown.

    ninja starts each command in a new process group, so the result identifies the build.
    """
    try:
        with open(f"/proc/{os.getpgrp()}/stat", "rb") as file:
            # The command name in parentheses is followed by the state and the parent's process ID.
            return file.read().rpartition(b")")[2].split()[1].decode()
    except (OSError, IndexError):
        return ""
