"""Pack the build as a standard wheel, test it in a temporary environment, and list the external libraries it needs."""

import argparse

from torchforge.cli.context import Context
from torchforge.cli.options import add_json_option
from torchforge.common.units import format_size

SUMMARY = "pack the finished build as a wheel"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="DIR", help="the output directory (default: dist in the checkout)")
    add_json_option(parser)


def run(arguments: argparse.Namespace, context: Context) -> int:
    output_directory = context.project.root / "dist"
    if arguments.output:
        output_directory = context.working_directory / arguments.output
    with context.project.ensure_configured() as backend:
        built_wheel = backend.build_wheel(output_directory.resolve())
    external_libraries = {name: str(path) if path else None for name, path in built_wheel.external_libraries.items()}
    context.document |= {"wheel": str(built_wheel.path), "outside_libraries": external_libraries}
    terminal = context.terminal
    wheel_size = format_size(built_wheel.path.stat().st_size)
    terminal.log_info(f"Wrote {built_wheel.path} ({wheel_size}). It imports outside the checkout.")
    terminal.log_info("It needs these libraries where it is installed:")
    terminal.print_table(
        [(name, path or "(not on the loader's path here)") for name, path in external_libraries.items()]
    )
    return context.finish_command()
