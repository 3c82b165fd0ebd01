"""Build with debug information for the modified and specified files, then start a command under gdb.

forge's options come before the command. The checkout's gdb commands, such as torch-tensor-repr, are loaded.
"""

import argparse
import os

from torchforge.cli.context import Context
from torchforge.cli.options import add_command_argument, get_child_command
lazy from torchforge.project.child_process import to_shell_status
lazy from torchforge.tools import process
lazy from torchforge.workflows.debugging.launch import DebugRequest, prepare_debugger_launch

SUMMARY = "run a command under gdb, with symbols for your files"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_repeatable_option(*flags: str, dest: str, metavar: str, help: str) -> None:
        parser.add_argument(*flags, dest=dest, metavar=metavar, action="append", default=[], help=help)

    add_repeatable_option(
        "-b", "--break", dest="breakpoints", metavar="LOCATION", help="run to a breakpoint at FILE:LINE or a function"
    )
    add_repeatable_option("--file", dest="files", metavar="FILE", help="also build this source with debug information")
    add_repeatable_option("--op", dest="operators", metavar="NAME", help="as --file, for the sources of an operator")
    add_repeatable_option("--ex", dest="gdb_commands", metavar="TEXT", help="a gdb command to run after the first stop")
    parser.add_argument("--cuda", action="store_true", help="use cuda-gdb, and compile the selected .cu files with -G")
    parser.add_argument(
        "--batch", action="store_true", help="run the command, print a backtrace or run the --ex commands, and exit"
    )
    parser.add_argument(
        "--json", action="store_true", help="build, then print the debugger's command and variables without starting it"
    )
    add_command_argument(parser)


def run(arguments: argparse.Namespace, context: Context) -> int:
    request = DebugRequest(
        command=get_child_command(arguments, "debug", "-b LerpKernel.cpp:80 python script.py"),
        files=arguments.files,
        operators=arguments.operators,
        breakpoints=arguments.breakpoints,
        gdb_commands=arguments.gdb_commands,
        use_cuda_gdb=arguments.cuda,
        is_batch=arguments.batch,
    )
    launch = prepare_debugger_launch(context.project, request, context.working_directory)
    if not arguments.json:
        return to_shell_status(
            process.run_attached(launch.command, cwd=context.working_directory, env=launch.environment)
        )
    changed_variables = {name: value for name, value in launch.environment.items() if os.environ.get(name) != value}
    context.document |= {"files": launch.debug_info_files, "command": launch.command, "environment": changed_variables}
    return context.finish_command()
