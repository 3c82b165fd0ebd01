"""Configure if needed, build, and leave a current package that the target Python imports from any directory."""

import argparse

from torchforge.backends.interface import BuildOptions, BuildPreview
from torchforge.cli.context import Context
from torchforge.cli.options import add_json_option, parse_jobs_option
from torchforge.common.errors import ForgeError, UsageError, has_error
from torchforge.project.build_command import PerFileOptions, preview_build, run_build
lazy from torchforge.backends.failed_steps import add_failed_steps

SUMMARY = "build, and leave an importable, current package"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("targets", nargs="*", metavar="TARGET | SOURCE_FILE", help="built along with the package")
    parser.add_argument(
        "--op", dest="operators", metavar="NAME", action="append", default=[], help="select an operator's sources"
    )
    parser.add_argument(
        "-j", "--jobs", metavar="N", type=parse_jobs_option, help="default: MAX_JOBS, else from cores and memory"
    )
    parser.add_argument(
        "--compile-only", action="store_true", help="build only the specified targets or objects, and install nothing"
    )
    parser.add_argument("--keep-going", action="store_true", help="continue after an error, and report every failure")
    parser.add_argument("--dry-run", action="store_true", help="list the steps and run none")
    add_json_option(parser)
    per_file_group = parser.add_argument_group(
        "single files", "These stay in effect until --reset-files or `forge configure`."
    )
    file_list_flags = {
        "--optimize": "compile as in a release",
        "--debug-info": "compile with -g",
        "--sanitize": "under -asan or -ubsan: instrument this file even if it was not edited",
    }
    for flag, help_text in file_list_flags.items():
        per_file_group.add_argument(flag, metavar="FILE", nargs="+", action="extend", default=[], help=help_text)
    per_file_group.add_argument(
        "--dtypes", metavar="LIST", help="compile the specified kernels for these types only, or `all`"
    )
    per_file_group.add_argument("--reset-files", action="store_true", help="restore the preset's flags for every file")


def run(arguments: argparse.Namespace, context: Context) -> int:
    options = BuildOptions(
        targets=arguments.targets,
        base_directory=context.working_directory,
        job_count=arguments.jobs,
        compile_only=arguments.compile_only,
        keep_going=arguments.keep_going,
    )
    per_file_options = PerFileOptions(
        operators=arguments.operators,
        optimize_files=arguments.optimize,
        debug_info_files=arguments.debug_info,
        sanitize_files=arguments.sanitize,
        dtypes=arguments.dtypes,
        should_reset=arguments.reset_files,
    )
    if arguments.dry_run:
        return _show_preview(preview_build(context.project, options, per_file_options), context)
    if arguments.json:
        raise UsageError("usage", "`forge build --json` needs --dry-run.", fix="Add --dry-run, or remove --json.")
    try:
        run_build(context.project, options, per_file_options)
    except ForgeError as error:
        if not arguments.keep_going:
            raise
        raise add_failed_steps(error, context.project.root) from None
    return 0


def _show_preview(preview: BuildPreview, context: Context) -> int:
    context.document |= {"steps": preview.steps, "findings": [finding.to_json() for finding in preview.findings]}
    if not context.is_json_output:
        print("\n".join(preview.steps) or "Nothing to do.")
    context.terminal.report_findings(preview.findings)
    return context.finish_command(int(has_error(preview.findings)))
