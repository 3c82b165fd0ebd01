"""Diagnose a build or crash log, forge's or not. Needs no checkout."""

import argparse
import sys
from pathlib import Path

from torchforge.checkout.location import is_checkout
from torchforge.cli.context import Context
from torchforge.cli.options import add_json_option
from torchforge.common.errors import ForgeError, UsageError
from torchforge.common.files import glob_sorted
from torchforge.diagnose.explain import explain_stream

SUMMARY = "diagnose a build or crash log"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "log", nargs="?", metavar="LOG", help="a file, or - for standard input (default: forge's latest log)"
    )
    add_json_option(parser)


def run(arguments: argparse.Namespace, context: Context) -> int:
    path = _select_log(arguments.log, context)
    with open(path or sys.stdin.fileno(), "rb", closefd=path is not None) as log:
        findings = explain_stream(log, context.project_root, _find_source_build_dir(context))
    context.document["findings"] = [finding.to_json() for finding in findings]
    context.terminal.report_findings(findings, as_result=True)
    if not findings:
        context.terminal.log_info("No failure was found in this log.")
    if path and not arguments.log:
        context.terminal.log_info(f"The full log is {path}")
    return context.finish_command()


def _find_source_build_dir(context: Context) -> Path | None:
    """Return the active build directory, or None if there is none or it holds only an overlay's files."""
    # An extension project has no CMake build, and loading it would import torch.
    if not context.project_root or not is_checkout(context.project_root):
        return None
    try:
        backend = context.project.load_backend(ignore_corrupt=True)
    except ForgeError:
        return None
    return backend.configuration.source_build_dir if backend else None


def _select_log(argument: str | None, context: Context) -> Path | None:
    """Return the path of the log to explain, or None for standard input."""
    if argument == "-":
        return None
    if argument:
        return context.working_directory / argument
    if Path("/dev/stdin").is_fifo() or Path("/dev/stdin").is_file():
        return None
    backend = context.project.load_backend(ignore_corrupt=True) if context.project_root else None
    logs = glob_sorted(backend.log_directory, "*.log") if backend else []
    logs = [log for log in logs if log.stem not in ("ccache", "farm")]
    if not logs:
        raise UsageError(
            "usage", "No LOG was specified, and this checkout has no log to explain.", fix="Name one: forge explain LOG"
        )
    return max(logs, key=lambda log: log.stat().st_mtime)
