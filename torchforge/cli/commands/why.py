"""Show the steps of the next build, the change that causes each, and an estimate of their duration."""

import argparse

from torchforge.cli.context import Context
from torchforge.cli.options import add_json_option

SUMMARY = "show what the next build will run, why, and for how long"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="*", metavar="FILE", help="only these files, and what editing them costs")
    add_json_option(parser)


def run(arguments: argparse.Namespace, context: Context) -> int:
    output = context.project.explain_rebuild(arguments.files, context.working_directory)
    context.document["findings"] = []
    context.show_output(output)
    return context.finish_command(int(output.has_error and not arguments.files))
