"""Check everything that could make a build fail, and audit the existing build. Changes nothing.

Without flags it checks the last configuration, with this shell's settings applied on top.
"""

import argparse
import os
from collections.abc import Sequence

from torchforge.cli.context import Context
from torchforge.cli.options import add_json_option, add_plan_options, create_flags_layer
from torchforge.common.errors import Finding, has_error
from torchforge.common.units import format_count
from torchforge.project.doctor import diagnose_directory
from torchforge.runtime.files import write_if_changed
lazy from torchforge.diagnose.bug_report import render_bug_report

SUMMARY = "check everything that could make a build fail"
_STANDARD_OUTPUT = "-"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_plan_options(parser)
    parser.add_argument("--no-audit", action="store_true", help="skip the audit, which imports the built package")
    parser.add_argument(
        "--report",
        nargs="?",
        const=_STANDARD_OUTPUT,
        metavar="FILE",
        help="write Markdown for a bug report, without home paths and secrets (default: to standard output)",
    )
    add_json_option(parser)


def run(arguments: argparse.Namespace, context: Context) -> int:
    terminal = context.terminal
    flags = create_flags_layer(arguments, context.working_directory)
    plan, findings = diagnose_directory(context.working_directory, flags, terminal, should_audit=not arguments.no_audit)
    if plan:
        context.document |= plan.configuration.to_json()
    context.document["findings"] = [finding.to_json() for finding in findings]
    exit_status = int(has_error(findings))
    if arguments.report:
        markdown = render_bug_report(plan, findings, os.environ)
        context.document["report"] = markdown
        if arguments.report != _STANDARD_OUTPUT:
            write_if_changed(context.working_directory / arguments.report, markdown)
        elif not context.is_json_output:
            print(markdown, end="")
            return exit_status
    if plan:
        terminal.print_plan(plan)
    terminal.report_findings(findings, as_result=True)
    terminal.log_info(_summarize_findings(findings))
    return context.finish_command(exit_status)


def _summarize_findings(findings: Sequence[Finding]) -> str:
    error_count = sum(finding.severity == "error" for finding in findings)
    warning_count = sum(finding.severity == "warning" for finding in findings)
    if not error_count and not warning_count:
        return "All is well."
    return f"{format_count(error_count, 'error')}, {format_count(warning_count, 'warning')}."
