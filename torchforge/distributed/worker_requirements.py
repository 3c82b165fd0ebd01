"""Check that this machine can run a worker: as root, with bubblewrap, and with an overlay mount for each compile."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from torchforge.common.errors import Finding
from torchforge.discovery.tools import query_tool_version
from torchforge.tools.process import run_captured

_MIN_BUBBLEWRAP_VERSION = (0, 3)
_NAMESPACE_OPTIONS = [f"--unshare-{name}" for name in ("user", "cgroup", "ipc", "pid", "net", "uts")]
_CONTAINER_HINT = "In a container, this requires privileged mode."


def find_bubblewrap(environ: Mapping[str, str]) -> Path | None:
    """Return the `bwrap` on PATH, or None if it is missing or too old."""
    path = shutil.which("bwrap", path=environ.get("PATH", os.defpath))
    if path is None or query_tool_version(Path(path)) < _MIN_BUBBLEWRAP_VERSION:
        return None
    return Path(path).absolute()


def check_worker_requirements(bubblewrap: Path | None, directory: Path) -> list[Finding]:
    """Return an error for each unmet requirement of a worker that stores its files in `directory`."""
    findings = []
    if os.geteuid() != 0:
        cause = "A worker must run as root, because it mounts a file system for each compile."
        fix = 'Run: sudo "$(command -v forge)" farm worker ...'
        findings.append(Finding("worker-needs-root", "error", cause, fix=fix))
    if bubblewrap is None:
        cause = "A worker runs each compile in bubblewrap 0.3 or newer, and there is no such `bwrap` on PATH."
        fix = "Install it: `apt install bubblewrap` or `dnf install bubblewrap`."
        findings.append(Finding("worker-needs-bubblewrap", "error", cause, fix=fix))
    if findings or bubblewrap is None:
        return findings
    return _check_sandbox(bubblewrap) or _check_overlay_mount(directory)


def _check_sandbox(bubblewrap: Path) -> list[Finding]:
    mount_options = ["--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"]
    result = run_captured([bubblewrap, "--cap-drop", "ALL", *_NAMESPACE_OPTIONS, *mount_options, "true"])
    if result.ok:
        return []
    cause = f"{bubblewrap} cannot create a sandbox on this machine."
    fix = f"Allow user namespaces. {_CONTAINER_HINT}"
    return [Finding("worker-cannot-sandbox", "error", cause, result.output, fix)]


def _check_overlay_mount(directory: Path) -> list[Finding]:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        for name in ("lower", "upper", "work", "target"):
            Path(temporary_directory, name).mkdir()
        mount = ["mount", "-t", "overlay", "-o", "lowerdir=lower,upperdir=upper,workdir=work", "overlay", "target"]
        result = run_captured(["unshare", "--mount", *mount], cwd=Path(temporary_directory))
    if result.ok:
        return []
    cause = f"An overlay file system cannot be mounted in {directory}."
    fix = f"Pass a directory on a local ext4 or XFS disk to `--dir`, and allow mounting. {_CONTAINER_HINT}"
    return [Finding("worker-cannot-sandbox", "error", cause, result.output, fix)]
