"""usage: run.py steps.traced TRACE_FILE CHECKOUT (-m MODULE | SCRIPT) ARGUMENT...

Run a code generator as Python would, and write the paths in CHECKOUT that it read to TRACE_FILE. A generator's CMake
rule often declares only some of them. The path of a directory that it listed ends in `/`.
"""

from __future__ import annotations

import gc
import os
import runpy
import sys
from collections import namedtuple
from types import ModuleType

from torchforge.runtime.files import write_if_changed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_IGNORED_PREFIXES = (".forge/", ".git/", "build/")

FileAccessTrace = namedtuple("FileAccessTrace", ["read", "missing", "written"])
"""The sorted paths, relative to the checkout, that a program read, tested for and did not find, and wrote."""


def main(arguments: list[str]) -> int:
    trace_file, checkout, *command = arguments
    trace = trace_program(checkout, command)
    write_if_changed(trace_file, "".join(f"{checkout}/{path}\n" for path in trace.read))
    return 0


class _RecordingStat:
    """Replaces `os.stat` to record missing paths, because `os.path.exists` raises no audit event.

    It is not a function, because Python 3.9's `pathlib` stores it in a class, which would turn that into a method.
    """

    def __init__(self, missing_paths: set[str]) -> None:
        self._missing_paths = missing_paths
        self._original_stat = os.stat

    def __call__(self, path: Any, **options: Any) -> os.stat_result:
        try:
            return self._original_stat(path, **options)
        except FileNotFoundError:
            self._missing_paths.add(os.path.abspath(os.fsdecode(path)))
            raise


def trace_program(checkout: str, command: list[str]) -> FileAccessTrace:
    """Run `command`, the arguments of a Python command line, in this process, and return its accesses to `checkout`."""
    read_paths: set[str] = set()
    written_paths: set[str] = set()
    missing_paths: set[str] = set()
    original_stat = os.stat

    def record_audit_event(event: str, event_arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.listdir", "os.scandir") or isinstance(event_arguments[0], int):
            return
        path = os.path.abspath(os.fsdecode(event_arguments[0] or "."))
        if event != "open":
            # The import system lists every directory on `sys.path`, which is not an input of the generator.
            if not sys._getframe(1).f_code.co_filename.startswith("<frozen importlib"):
                read_paths.add(f"{path}/")
        elif event_arguments[2] & (os.O_WRONLY | os.O_RDWR):
            written_paths.add(path)
        else:
            read_paths.add(path)

    sys.addaudithook(record_audit_event)
    os.stat = _RecordingStat(missing_paths)
    # A generator allocates millions of objects and frees few, so cycle collection only costs time.
    gc.disable()
    try:
        _run_python_program(command[0], command[1:])
    except SystemExit as exit_request:
        if exit_request.code:
            raise
    finally:
        os.stat = original_stat

    # The source of a module with cached bytecode is never opened.
    read_paths.update(_get_loaded_module_paths())
    output_paths = written_paths | {f"{os.path.dirname(path)}/" for path in written_paths}
    return FileAccessTrace(
        read=_get_relative_paths(read_paths - output_paths, checkout),
        missing=_get_relative_paths(missing_paths - output_paths, checkout),
        written=_get_relative_paths(written_paths, checkout),
    )


def _run_python_program(program: str, arguments: list[str]) -> None:
    """Run `program`, which is a script, "-mMODULE", or "-m" with the module as the first of `arguments`."""
    if program.startswith("-m"):
        if program == "-m":
            sys.argv = arguments
        else:
            sys.argv = [program.removeprefix("-m"), *arguments]
        sys.path[0] = os.getcwd()
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [program, *arguments]
        sys.path[0] = os.path.dirname(os.path.realpath(program))
        runpy.run_path(program, run_name="__main__")


def _get_loaded_module_paths() -> list[str]:
    # `vars` does not trigger a module's `__getattr__`.
    paths = [vars(module).get("__file__") for module in list(sys.modules.values()) if isinstance(module, ModuleType)]
    return [os.path.abspath(path) for path in paths if path]


def _get_relative_paths(paths: set[str], checkout: str) -> list[str]:
    """Return those of `paths` that are sources in `checkout`, relative to it and sorted."""
    # `os.getcwd` returns a real path, so both spellings of `checkout` occur.
    prefixes = (f"{checkout}/", f"{os.path.realpath(checkout)}/")
    relative_paths = {path.removeprefix(prefix) for path in paths for prefix in prefixes if path.startswith(prefix)}
    return sorted(
        path for path in relative_paths if "__pycache__" not in path and not path.startswith(_IGNORED_PREFIXES)
    )
