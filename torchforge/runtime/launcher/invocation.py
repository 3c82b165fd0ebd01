"""One compiler invocation: its command line, its dependency file (depfile) and its process.

Every compile imports all three, so they share one module. `subprocess` takes longer to import than a cache hit takes.
"""

from __future__ import annotations

import os
import sys

from torchforge.runtime.files import read_bytes_or_empty, write_atomically

STATE_DIRECTORY = "forge"
"""The directory of the launcher's files, relative to the build directory."""
FAST_DEVICE_CODE_FLAG = "-DFORGE_FAST_DEVICE_CODE"
"""Allows unoptimized device code. It is a macro, so that it is in ccache's key and plain nvcc ignores it."""

_SIGPIPE = 13
_COMMAND_NOT_FOUND_STATUS = 127
_AUXILIARY_OUTPUT_FLAG_PREFIXES = (
    *("-gsplit-dwarf", "--coverage", "-ftest-coverage", "-fprofile", "-fdump-", "-fstack-usage", "-ftime-trace"),
    *("-save-temps", "--save-temps", "-keep", "--keep"),
)


def get_option_value(command: list[str], option: str) -> str:
    """Return the argument after the first `option` in `command`, or "" if there is none."""
    if option not in command[:-1]:
        return ""
    return command[command.index(option) + 1]


def replace_option_values(command: list[str], values_by_option: dict[str, str]) -> list[str]:
    return [values_by_option.get(previous, argument) for previous, argument in zip(["", *command], command)]


def remove_options(command: list[str], *options: str) -> list[str]:
    """Return `command` without `options` and the value that follows each."""
    return [
        argument
        for previous, argument in zip(["", *command], command)
        if previous not in options and argument not in options
    ]


def get_include_directories(command: list[str], *options: str) -> list[str]:
    """Return the values of `options`, such as `-I`, in the forms `-I DIR`, `-IDIR` and `-I=DIR`."""
    directories = []
    for option in options:
        for previous, argument in zip(command, command[1:]):
            if previous == option:
                directories.append(argument)
            elif argument.startswith(option) and argument != option:
                directories.append(argument[len(option) :].lstrip("="))
    return directories


def has_auxiliary_outputs(command: list[str]) -> bool:
    """Return whether `command` writes further files, such as coverage notes.

    Such a command must run unchanged, because it determines the names and the content of those files.
    """
    return any(argument.startswith(_AUXILIARY_OUTPUT_FLAG_PREFIXES) for argument in command)


def is_simple_compile(command: list[str]) -> bool:
    """Return whether `command` compiles to an explicit object file and has no auxiliary outputs."""
    return "-c" in command and bool(get_option_value(command, "-o")) and not has_auxiliary_outputs(command)


def is_host_specific(command: list[str]) -> bool:
    """Return whether `command` generates different code on another CPU, as with `-march=native`."""
    return any("=native" in argument for argument in command)


def read_dependencies(depfile: str) -> list[str]:
    """Return the paths in `depfile`: the source, then the headers in the order of their first inclusion."""
    text = os.fsdecode(read_bytes_or_empty(depfile)).partition(": ")[2].replace("\\\n", " ")
    # NUL represents an escaped space while the text is split.
    paths = text.replace("\\ ", "\0").replace("\\#", "#").replace("$$", "$").split()
    return [os.path.normpath(path.replace("\0", " ")) for path in paths]


def append_dependencies(depfile: str, paths: list[str]) -> None:
    """Add `paths` to the first rule of `depfile`."""
    first_rule, _, other_rules = read_bytes_or_empty(depfile).replace(b"\\\n", b" ").partition(b"\n")
    write_atomically(depfile, first_rule + b"".join(map(encode_dependency, paths)) + b"\n" + other_rules)


def encode_dependency(path: str) -> bytes:
    """Return `path` as it appears in a depfile: escaped, and preceded by a space."""
    return os.fsencode(" " + path.replace("$", "$$").replace(" ", "\\ ").replace("#", "\\#"))


def run_command(command: list[str], output_descriptor: int | None = None) -> int:
    """Run `command` and return its exit status as a shell would. `output_descriptor` receives stdout and stderr."""
    return _wait_for_process(_spawn_process(command, output_descriptor))


def capture_output(command: list[str]) -> bytes | None:
    """Run `command` and return its combined stdout and stderr, or None if it fails."""
    with open(open_anonymous_file(), "rb") as output:
        if run_command(command, output.fileno()) != 0:
            return None
        output.seek(0)
        return output.read()


def open_anonymous_file() -> int:
    """Return the descriptor of a new, unlinked file in the build directory."""
    path = f"{STATE_DIRECTORY}-{os.urandom(6).hex()}"
    descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    os.unlink(path)
    return descriptor


def try_lock(path: str) -> int | None:
    """Lock the file `path` and return the descriptor that holds the lock, or None if another process holds it.

    `runtime.locks` blocks instead, and takes longer to import.
    """
    import fcntl

    descriptor = os.open(path, os.O_CREAT | os.O_WRONLY, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def _spawn_process(command: list[str], output_descriptor: int | None) -> int:
    """Start `command` and return its process ID. Exit if it cannot be started."""
    redirections = []
    if output_descriptor is not None:
        redirections = [(os.POSIX_SPAWN_DUP2, output_descriptor, stream) for stream in (1, 2)]
    try:
        return os.posix_spawnp(command[0], command, os.environ, file_actions=redirections, setsigdef=[_SIGPIPE])
    except OSError as error:
        reason = "not found" if isinstance(error, FileNotFoundError) else error.strerror
        print(f"{command[0]}: {reason}", file=sys.stderr)
        sys.exit(_COMMAND_NOT_FOUND_STATUS)


def _wait_for_process(process_id: int) -> int:
    _, wait_status = os.waitpid(process_id, 0)
    if os.WIFEXITED(wait_status):
        return os.WEXITSTATUS(wait_status)
    signal_number = os.WTERMSIG(wait_status)
    # `forge explain` matches this text.
    print(f"The compiler was terminated with signal {signal_number}.", file=sys.stderr)
    return 128 + signal_number
