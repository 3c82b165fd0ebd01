"""The `forge` command: the only package that prints or exits. Each command's module is imported only when it runs."""

import argparse
import errno
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from types import FrameType, ModuleType
from typing import Any

from torchforge import __version__
from torchforge.cli import commands
from torchforge.cli.context import Context
from torchforge.common.errors import ForgeError, suggest_closest
from torchforge.tools import process
lazy from torchforge.workflows.shell.environment import restore_outer_environment

COMMANDS = sorted(name[:-3] for name in os.listdir(commands.__path__[0]) if name.endswith(".py") and name[0] != "_")
# Git sets these for hooks and `rebase --exec`. They would redirect git commands in submodules and other worktrees.
_GIT_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX")
_INTERRUPTED_STATUS = 130
_BROKEN_PIPE_STATUS = 141


def main(argv: Sequence[str] | None = None) -> int:
    status = _run_command(argv)
    if argv is None and "rattler" in sys.modules:
        # rattler's threads can call into Python during interpreter shutdown, which crashes the process.
        sys.stdout.flush()
        os._exit(status)
    return status


def _run_command(argv: Sequence[str] | None) -> int:
    _open_closed_streams()
    for name in _GIT_REPOSITORY_VARIABLES:
        os.environ.pop(name, None)
    if "FORGE_SHELL" in os.environ:
        restore_outer_environment(os.environ)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    arguments = _parse_arguments(list(sys.argv[1:] if argv is None else argv))
    context = Context(arguments)
    process.command_observers.clear()
    if arguments.verbose:
        process.command_observers.append(context.terminal.print_command)
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, _exit_on_signal)
    try:
        return int(_import_command(arguments.command).run(arguments, context))
    except ForgeError as error:
        return context.report_failure(error)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE_STATUS
    except OSError as error:
        return context.report_failure(_convert_os_error(error))
    except KeyboardInterrupt:
        context.terminal.log_info("Interrupted.")
        return _INTERRUPTED_STATUS


def _open_closed_streams() -> None:
    """Open closed standard streams on /dev/null, or the next file opened would reuse the descriptor."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            stream = open(os.devnull, "r+")  # noqa: SIM115
            setattr(sys, name, stream)
            os.set_inheritable(stream.fileno(), True)


def create_command_parser(name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"forge {name}", description=_import_command(name).__doc__, allow_abbrev=False
    )
    _import_command(name).add_arguments(parser)
    _add_global_options(parser)
    return parser


def _import_command(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.commands.{name}")


def get_command_summaries() -> dict[str, str]:
    return {name: _import_command(name).SUMMARY for name in COMMANDS}


class _MainParser(argparse.ArgumentParser):
    def format_help(self, *arguments: Any, **options: Any) -> str:
        """Append the list of commands to argparse's help."""
        commands = "".join(f"  {name:<12}{summary}\n" for name, summary in get_command_summaries().items())
        return f"{super().format_help(*arguments, **options)}\ncommands:\n{commands}"


def _parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = _MainParser(
        prog="forge",
        usage="%(prog)s [-C DIR] [-v] [-q] [--version] COMMAND ...",
        description="Configure, build and test PyTorch from source.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"forge {__version__}")
    _add_global_options(parser)
    command_index = _find_command_index(argv)
    arguments = parser.parse_args(argv[:command_index])
    if command_index == len(argv):
        parser.print_help(sys.stderr)
        parser.exit(2)
    arguments.command = argv[command_index]
    command_arguments = argv[command_index + 1 :]
    if arguments.command not in COMMANDS:
        parser.error(
            f"there is no command '{arguments.command}'. {suggest_closest(arguments.command, COMMANDS)}".strip()
        )
    command_parser = create_command_parser(arguments.command)
    if any(action.nargs == argparse.REMAINDER for action in command_parser._actions):
        return command_parser.parse_args(command_arguments, arguments)
    if command_parser.get_default("passed_on") is not None and "--" in command_arguments:
        separator_index = command_arguments.index("--")
        arguments.passed_on = command_arguments[separator_index + 1 :]
        command_arguments = command_arguments[:separator_index]
    return command_parser.parse_intermixed_args(command_arguments, arguments)


def _find_command_index(argv: list[str]) -> int:
    """Return the index of the first argument that is neither an option nor the value of `-C`, or `len(argv)`."""
    for index, argument in enumerate(argv):
        if not argument.startswith("-") and argv[index - 1 : index] != ["-C"]:
            return index
    return len(argv)


def _add_global_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-C", dest="directory", metavar="DIR", help="act as if started in DIR")
    parser.add_argument(
        "-v",
        "--verbose",
        action="store_true",
        help="show each command that runs, CMake's output and rejected candidates",
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="show only warnings and errors")


def _exit_on_signal(signal_number: int, _frame: FrameType | None) -> None:
    """Raise SystemExit, so that child processes are stopped while the stack unwinds, as for Ctrl-C."""
    raise SystemExit(128 + signal_number)


def _convert_os_error(error: OSError) -> ForgeError:
    location = f" ({error.filename})" if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        fix = "Free some space and run the command again; it resumes where it stopped."
        return ForgeError("disk-full", f"The disk is full{location}.", fix=fix)
    return ForgeError("file-error", f"{error.strerror or error}{location}.", fix="Check that path and its permissions.")
