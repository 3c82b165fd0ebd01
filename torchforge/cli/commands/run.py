"""Build, then run a command in the build's environment. `python` is the target Python."""

import argparse

from torchforge.cli.context import Context
from torchforge.cli.options import add_command_argument, get_child_command
from torchforge.common.errors import ForgeError
from torchforge.project.child_process import BISECT_SKIP_STATUS, run_child

SUMMARY = "build, then run a command in the build's environment"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--skip-unbuildable", action="store_true", help="exit 125 if the build fails, which `git bisect run` skips"
    )
    add_command_argument(parser)


def run(arguments: argparse.Namespace, context: Context) -> int:
    command = get_child_command(arguments, "run", "python script.py")
    # A missing project is not a build failure, so it is opened outside the `try` block.
    project = context.project
    try:
        backend = project.ensure_built()
    except ForgeError as error:
        if arguments.skip_unbuildable:
            error.exit_code = BISECT_SKIP_STATUS
        raise
    return run_child(backend, command, context.working_directory)
