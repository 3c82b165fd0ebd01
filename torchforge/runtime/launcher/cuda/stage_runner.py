"""Run stage commands from several threads, or restore their outputs from the stage cache."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Sequence

from torchforge.runtime.digest import compute_digest
from torchforge.runtime.files import append_bytes, get_file_signature, read_bytes_or_empty, write_atomically
from torchforge.runtime.launcher.cuda import stage_cache
from torchforge.runtime.launcher.cuda.job_slots import JobSlots
from torchforge.runtime.launcher.cuda.stage_plan import StageCommand, UnknownStagesError

_FORMAT = 1
_KEY_LENGTH = 40
_TOOLCHAIN_VARIABLES = ("FORGE_TOOLCHAIN", "CCACHE_NAMESPACE")


class StageFailedError(Exception):
    def __init__(self, command: StageCommand, status: int, diagnostics: bytes) -> None:
        super().__init__(command.program_name)
        self.command = command
        self.status = status
        """The exit status, or the negated number of the signal that terminated the process."""
        self.diagnostics = diagnostics


class StageRunner:
    def __init__(self, environment: dict[str, str], slots: JobSlots) -> None:
        self._environment = environment
        self._slots = slots
        self._process_lock = threading.Lock()
        self._process_ids: set[int] = set()
        self._is_cancelled = False

    def run_stage(self, command: StageCommand) -> bytes:
        """Run `command` and return its diagnostics, or raise StageFailedError."""
        with self._slots.acquire_slot():
            start_time = time.time()
            with self._process_lock:
                if self._is_cancelled:
                    raise StageFailedError(command, -signal.SIGTERM, b"")
                process = subprocess.Popen(
                    ["/bin/sh", "-c", f"exec {command.text}"],
                    env=self._environment,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                )
                self._process_ids.add(process.pid)
            assert process.stdout
            with process.stdout:
                diagnostics = process.stdout.read()
            with self._process_lock:
                self._process_ids.remove(process.pid)
            _, wait_status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(wait_status)
        _log_stage(command, start_time, usage.ru_utime + usage.ru_stime)
        if process.returncode != 0:
            raise StageFailedError(command, process.returncode, diagnostics)
        return diagnostics

    def run_cached_stage(self, command: StageCommand, inputs: Sequence[bytes], output_paths: Sequence[str]) -> bytes:
        """Like `run_stage`, but restore `output_paths` if `command` has already run with the same `inputs`."""
        key = self.compute_key(command, inputs)
        diagnostics = restore_outputs(key, output_paths)
        if diagnostics is None:
            diagnostics = self.run_stage(command)
            store_outputs(key, diagnostics, output_paths)
        return diagnostics

    def compute_key(self, command: StageCommand, inputs: Sequence[bytes]) -> str:
        program = command.arguments[0].replace("$CICC_PATH", self._environment.get("CICC_PATH", ""))
        program_path = shutil.which(program, path=self._environment.get("PATH"))
        if program_path is None:
            raise UnknownStagesError(f"its program {program} was not found")
        toolchain = [get_file_signature(program_path), *map(self._environment.get, _TOOLCHAIN_VARIABLES)]
        input_digests = [compute_digest(content, _KEY_LENGTH) for content in inputs]
        return compute_digest(repr([_FORMAT, toolchain, command.arguments, input_digests]), _KEY_LENGTH)

    def cancel_stages(self) -> None:
        """Terminate the running stages, and make later ones fail."""
        with self._process_lock:
            self._is_cancelled = True
            for process_id in self._process_ids:
                _terminate_process_tree(process_id)


def store_outputs(key: str, diagnostics: bytes, output_paths: Sequence[str]) -> None:
    contents = [read_bytes_or_empty(path) for path in output_paths]
    if not all(contents):
        raise UnknownStagesError(f"a stage did not write {output_paths[contents.index(b'')]}")
    stage_cache.save_entry_parts(key, [diagnostics, *contents])


def restore_outputs(key: str, output_paths: Sequence[str]) -> bytes | None:
    """Write the files that `store_outputs` stored under `key` and return the diagnostics, or None on a cache miss."""
    parts = stage_cache.load_entry_parts(key)
    if parts is None:
        return None
    diagnostics, *contents = parts
    for path, content in zip(output_paths, contents):
        write_atomically(path, content)
    return diagnostics


def _terminate_process_tree(process_id: int) -> None:
    """Terminate a stage with its children. It has no process group, because it must receive ninja's signals."""
    with contextlib.suppress(OSError):
        child_ids = read_bytes_or_empty(f"/proc/{process_id}/task/{process_id}/children").split()
        os.kill(process_id, signal.SIGTERM)
        for child_id in child_ids:
            _terminate_process_tree(int(child_id))


def _log_stage(command: StageCommand, start_time: float, cpu_seconds: float) -> None:
    """Append the program, its output's name, its start and end time and its CPU seconds to FORGE_CUDA_STAGE_LOG."""
    log_path = os.environ.get("FORGE_CUDA_STAGE_LOG")
    if log_path:
        fields = [command.program_name, command.output_name, f"{start_time:.2f}", f"{time.time():.2f}"]
        append_bytes(log_path, os.fsencode("\t".join([*fields, f"{cpu_seconds:.2f}"]) + "\n"))
