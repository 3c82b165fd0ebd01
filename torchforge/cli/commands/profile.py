"""Show the last build's slowest steps, critical path and cache hits, and write its timeline and Chrome trace."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from torchforge.cli.context import Context
from torchforge.common.units import format_duration
from torchforge.reports.profile import get_display_name
from torchforge.reports.timings import TimedStep
from torchforge.runtime.files import write_if_changed

SUMMARY = "show where the last build's time went"
_SLOWEST_STEP_COUNT = 10
_DURATION_WIDTH = 7


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", metavar="FILE", help="where to write the timeline (default: in the build directory)")
    parser.add_argument("--trace", metavar="FILE", help="where to write the Chrome trace (default: beside it)")


def run(arguments: argparse.Namespace, context: Context) -> int:
    backend = context.project.require_build_graph()
    profile = backend.get_profile()
    context.terminal.log_info(profile.summary)
    _show_steps(context, "Slowest:", profile.steps[:_SLOWEST_STEP_COUNT])
    _show_steps(context, "Critical path:", profile.critical_path)
    _write_report(context, "Timeline", arguments.html or backend.log_directory / "profile.html", profile.render_html())
    _write_report(
        context, "Chrome trace", arguments.trace or backend.log_directory / "trace.json", profile.render_trace()
    )
    return 0


def _show_steps(context: Context, title: str, steps: Iterable[TimedStep]) -> None:
    rows = [(format_duration(step.seconds).rjust(_DURATION_WIDTH), step.kind, get_display_name(step)) for step in steps]
    context.terminal.log_info(title)
    context.terminal.print_table(rows)


def _write_report(context: Context, title: str, path: str | Path, content: str) -> None:
    """Write `content` to `path`, which is absolute or relative to the working directory."""
    absolute_path = context.working_directory / path
    write_if_changed(absolute_path, content)
    context.terminal.log_info(f"{title}: {absolute_path}")
