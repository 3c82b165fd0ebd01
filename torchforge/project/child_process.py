"""Runs the user's programs in the environment of a build."""

import os
import shutil
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

from torchforge.backends.build_python import get_child_python
from torchforge.backends.interface import Backend
from torchforge.common.errors import Finding, ForgeError
from torchforge.tools import process

BISECT_SKIP_STATUS = 125
"""The exit status that makes `git bisect run` skip a commit."""
_SIGNAL_STATUS_OFFSET = 128
_CRASH_SIGNALS = (
    signal.SIGABRT,
    signal.SIGBUS,
    signal.SIGFPE,
    signal.SIGILL,
    signal.SIGKILL,
    signal.SIGSEGV,
    signal.SIGTRAP,
)


class CommandNotFoundError(ForgeError):
    exit_code = process.SPAWN_FAILURE_STATUS


def run_child(backend: Backend, command: Sequence[str], cwd: Path, *, module_directory: Path | None = None) -> int:
    """Run `command` attached to the terminal, and return its exit status as a shell reports it.

    `module_directory` is appended to the child's PYTHONPATH.
    """
    environment = backend.get_child_environment()
    if module_directory:
        path_entries = [environment.get("PYTHONPATH"), str(module_directory)]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, path_entries))
    program = locate_program(command[0], backend.configuration.python.path, cwd, environment)
    return_code = process.run_attached([program, *command[1:]], cwd=cwd, env=environment)
    if -return_code in _CRASH_SIGNALS:
        backend.reporter.report_findings([_create_crash_finding(Path(program).name, signal.Signals(-return_code))])
    return to_shell_status(return_code)


def to_shell_status(return_code: int) -> int:
    """Convert a `subprocess` return code, which is -N after signal N, to a shell's exit status of 128 + N."""
    if return_code < 0:
        return _SIGNAL_STATUS_OFFSET - return_code
    return return_code


def locate_program(name: str, python: Path, cwd: Path, environment: Mapping[str, str]) -> str:
    """Return the path of the program `name`.

    The names `python` and `python3` resolve to the build's Python in `environment`, or else to the target `python`.
    So does the path of the target `python`, and that of one of its console scripts resolves to the script's wrapper.
    """
    child_python = get_child_python(environment, python)
    if name in ("python", "python3"):
        name = str(child_python)
    elif os.sep in name and os.path.realpath((cwd / name).parent) == os.path.realpath(python.parent):
        name = shutil.which(Path(name).name, path=child_python.parent) or name
    path_or_name = str(cwd / name) if os.sep in name else name
    program = shutil.which(path_or_name, path=environment["PATH"])
    if not program:
        fix = f"Check its name. To run a script, use `python {name}`."
        raise CommandNotFoundError("command-not-found", f"There is no program '{name}' to run.", fix=fix)
    return program


def _create_crash_finding(program_name: str, fatal_signal: signal.Signals) -> Finding:
    if fatal_signal == signal.SIGKILL:
        fix = "Unless a user killed it, the kernel did for lack of memory; check `dmesg`."
    else:
        fix = "Run the same command under `forge debug ...` for a native backtrace."
    cause = f"{program_name} crashed with {fatal_signal.name} ({signal.strsignal(fatal_signal)})."
    return Finding("crash", "error", cause, fix=fix)
