"""Runs the preparation's worker for as long as its lock file exists in the build directory.

Deleting that file, by itself or with the checkout, therefore stops the preparation. In the background, this module is
the main program, with the arguments BUILD_DIR SHARED_DIRECTORY LOCK_DESCRIPTOR.
"""

import contextlib
import fcntl
import os
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from torchforge.backends.interface import PreparationMode
from torchforge.backends.overlay.engine.cache import get_shared_directory
from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.common.errors import Finding, ForgeError
from torchforge.reporter import Reporter
from torchforge.runtime.files import remove_files
from torchforge.runtime.launcher.invocation import try_lock
from torchforge.runtime.work_locks import INTERRUPT_FILE_VARIABLE
from torchforge.runtime.workspace import get_records_directory
from torchforge.tools.process import open_coprocess, start_detached

_POLL_SECONDS = 0.05
_RESTART_DELAY_SECONDS = 0.5
"""Long enough for the build that interrupted the worker to take the lock."""


def start_preparation(
    config: OverlayConfig, mode: PreparationMode, environment: Mapping[str, str], reporter: Reporter
) -> None:
    """Replace the running preparation of `config`, if any. With WAIT, raise ForgeError if the new one fails."""
    build_dir = config.build_dir
    stop_preparation(build_dir)
    shared_directory = get_shared_directory(config)
    is_cache_writable = not shared_directory.is_relative_to(build_dir)
    if mode == PreparationMode.OFF or not is_cache_writable or not get_records_directory(build_dir).is_dir():
        return
    lock_descriptor = try_lock(str(_get_lock_path(build_dir)))
    if lock_descriptor is None:
        # Another forge has started one in the meantime.
        return
    try:
        if mode == PreparationMode.BACKGROUND:
            command = _create_module_command("supervisor", build_dir, shared_directory, lock_descriptor)
            start_detached(command, env=environment, inherited_descriptor=lock_descriptor)
            return
        reporter.log_info("Preparing generated code and precompiled headers...")
        status = _supervise_worker(build_dir, shared_directory, lock_descriptor, environment, is_background=False)
    finally:
        os.close(lock_descriptor)
    if status:
        cause = f"The preparation failed with exit status {status}. The preset is configured."
        fix = "Run `forge build`, which creates what it needs, or configure with `--prepare off`."
        finding = Finding("preparation-failed", "error", cause, fix=fix)
        raise ForgeError.from_findings([finding], log=_get_log_path(build_dir))


def stop_preparation(build_dir: Path) -> None:
    """Stop the preparation for `build_dir`, and return when its processes have been killed."""
    lock_path = _get_lock_path(build_dir)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), lock_path.open("rb") as lock_file:
        remove_files(lock_path)
        fcntl.flock(lock_file, fcntl.LOCK_EX)


def _supervise_worker(
    build_dir: Path,
    shared_directory: Path,
    lock_descriptor: int,
    environment: Mapping[str, str],
    *,
    is_background: bool,
) -> int:
    """Run the worker again after each interrupt. Return its exit status, or 0 if the preparation was stopped."""
    command = _create_module_command("worker", build_dir)
    while _is_lock_current(build_dir, lock_descriptor):
        with tempfile.TemporaryDirectory(
            prefix="scratch-", dir=shared_directory, ignore_cleanup_errors=True
        ) as scratch:
            interrupt_file = Path(scratch, "interrupt")
            variables = {INTERRUPT_FILE_VARIABLE: str(interrupt_file)} if is_background else {}
            with open_coprocess(
                [*command, scratch], cwd=Path(scratch), env={**environment, **variables}, log=_get_log_path(build_dir)
            ) as worker:
                while _is_lock_current(build_dir, lock_descriptor) and not interrupt_file.exists():
                    if worker.poll() is not None:
                        return worker.returncode
                    time.sleep(_POLL_SECONDS)
        if _is_lock_current(build_dir, lock_descriptor):
            time.sleep(_RESTART_DELAY_SECONDS)
    return 0


def _is_lock_current(build_dir: Path, lock_descriptor: int) -> bool:
    try:
        return os.path.samestat(_get_lock_path(build_dir).stat(), os.fstat(lock_descriptor))
    except OSError:
        return False


def _get_lock_path(build_dir: Path) -> Path:
    return get_records_directory(build_dir) / "preparation.lock"


def _get_log_path(build_dir: Path) -> Path:
    return get_records_directory(build_dir) / "preparation.log"


def _create_module_command(module_name: str, *arguments: object) -> list[str]:
    return [sys.executable, "-P", "-m", f"torchforge.backends.overlay.preparation.{module_name}", *map(str, arguments)]


if __name__ == "__main__":
    _supervise_worker(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), os.environ, is_background=True)
