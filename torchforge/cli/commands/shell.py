"""Open a shell in which plain `python` and `pytest` run the checkout. Each import of torch builds your edits first."""

import argparse
import sys
from pathlib import Path

from torchforge.backends.interface import BuildOptions
from torchforge.cli.context import Context
from torchforge.cli.options import add_json_option
from torchforge.cli.terminal import Terminal
from torchforge.project.project import Project
from torchforge.workflows.shell.environment import activate_shell_python, compute_shell_changes, require_same_build
from torchforge.workflows.shell.syntax import OUTPUT_FORMATS, format_changes
lazy from torchforge.workflows.shell.launch import get_user_shell, run_shell

SUMMARY = "open a shell in which python runs the checkout"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    mode_group = parser.add_mutually_exclusive_group()
    mode_group.add_argument(
        "-c", dest="command_line", metavar="LINE", help="run this command line in the shell, and exit"
    )
    mode_group.add_argument(
        "--print",
        dest="output_format",
        nargs="?",
        const="",
        choices=("", *OUTPUT_FORMATS),
        metavar="FORMAT",
        help=f'print the variables, as in eval "$(forge shell --print)"; FORMAT is one of {", ".join(OUTPUT_FORMATS)}',
    )
    mode_group.add_argument(
        "--refresh", metavar="BUILD", help="used by the shell's import hook: build, if BUILD is still the active build"
    )
    add_json_option(parser)
    parser.set_defaults(runs_child=True)


def run(arguments: argparse.Namespace, context: Context) -> int:
    if arguments.refresh is not None:
        _build_for_import_hook(arguments, context.working_directory)
        return 0

    with context.project.ensure_configured() as backend:
        configuration = backend.configuration
        changes = compute_shell_changes(backend)
    if arguments.json:
        context.document |= {"preset": configuration.preset, "environment": changes}
        return context.finish_command()
    if arguments.output_format is not None:
        # The shell needs the exact bytes of paths that are not valid UTF-8.
        sys.stdout.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
        print(format_changes(arguments.output_format or Path(get_user_shell()).name, changes, configuration))
        return 0
    if arguments.command_line is None:
        context.terminal.log_info(
            f"In this shell, `python` runs {backend.root} as built by preset {configuration.preset}. `exit` closes it."
        )
    return run_shell(changes, configuration, context.working_directory, arguments.command_line)


def _build_for_import_hook(arguments: argparse.Namespace, directory: Path) -> None:
    terminal = _ImportHookTerminal(sys.stderr, arguments.verbose, arguments.quiet)
    with Project(directory, terminal).ensure_configured() as backend:
        require_same_build(backend, arguments.refresh)
        # The shell may be older than a console script, than this version of forge, or than the cache directory.
        activate_shell_python(backend, {})
        backend.build(BuildOptions(skip_import_check=True))


class _ImportHookTerminal(Terminal):
    """A terminal that omits the message of a no-op build, which most imports would otherwise print."""

    def log_info(self, text: str) -> None:
        if " is up to date" not in text:
            super().log_info(text)
