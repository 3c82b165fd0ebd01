"""Build, then run tests with pytest in the target Python. Arguments after `--` are passed to pytest unchanged."""

import argparse
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from torchforge.backends.interface import Backend, BuildOptions
from torchforge.checkout.location import get_package_name
from torchforge.cli.context import Context
from torchforge.cli.options import add_json_option, parse_jobs_option
from torchforge.cli.terminal import Terminal
from torchforge.common.errors import Finding, ForgeError, UsageError
from torchforge.reporter import CommandOutput
from torchforge.workflows.testing import budget, by_change
from torchforge.workflows.testing.change_set import ChangeSet
from torchforge.workflows.testing.edited import plan_edited_tests
from torchforge.workflows.testing.plan import TestPlan
lazy from torchforge.discovery.host import read_host
lazy from torchforge.workflows.testing import by_name, cpp_tests, pytest_checks, python_tests, verification, watch
lazy from torchforge.workflows.testing.dtype_advice import suggest_dtypes
lazy from torchforge.workflows.worktrees.secondary_checkout import require_primary_backend

SUMMARY = "build, then run tests"

_DURATION = re.compile(r"(?P<number>[0-9]{1,6}(\.[0-9]+)?) ?(?P<unit>s|m|min|h|)")
_SECONDS_BY_UNIT = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", metavar="PATH", help="test files, directories or node IDs")
    parser.add_argument(
        "-k", dest="keyword", metavar="EXPR", help="as pytest's -k; without paths it also selects the files"
    )
    parser.add_argument(
        "--all-matches", action="store_true", help="run every file that -k may match, not only the best matches"
    )
    parser.add_argument(
        "--edited", action="store_true", help="run the test functions that your branch added or changed"
    )
    parser.add_argument(
        "--verify",
        action="store_true",
        help="run the edited tests on the base too, and fail unless all pass and one is fixed",
    )
    parser.add_argument(
        "--changed", action="store_true", help="run the edited tests, then those most likely to cover your changes"
    )
    parser.add_argument(
        "--since", metavar="REV", help="count the changes since you branched from REV; alone, it implies --changed"
    )
    parser.add_argument(
        "--for",
        dest="covered_paths",
        metavar="PATH",
        nargs="+",
        action="extend",
        default=[],
        help="run the tests that cover these files or directories, whether or not they have changed",
    )
    parser.add_argument(
        "--top",
        dest="top_count",
        metavar="N",
        type=parse_jobs_option,
        default=by_change.DEFAULT_TOP_COUNT,
        help="with --changed or --for, the number of top-ranked files to run (default: %(default)s)",
    )
    parser.add_argument(
        "--budget",
        dest="budget_seconds",
        metavar="TIME",
        type=_parse_budget,
        default=budget.DEFAULT_BUDGET_SECONDS,
        help="with --changed or --for, the time limit, such as 30s or 10m, or `none` for whole files (default: 2m)",
    )
    parser.add_argument(
        "-j",
        "--jobs",
        dest="job_count",
        metavar="N",
        type=parse_jobs_option,
        help="with --changed or --for, the number of files that run at once (default: from the cores and the memory)",
    )
    parser.add_argument("--watch", action="store_true", help="build and test again on every save")
    parser.add_argument("--cpp", action="store_true", help="run the C++ tests; PATH then names a program or its source")
    parser.add_argument(
        "--dry-run", action="store_true", help="list the selected files with the reasons, and build and run nothing"
    )
    add_json_option(parser)
    parser.set_defaults(passed_on=[], runs_child=True)


def run(arguments: argparse.Namespace, context: Context) -> int:
    _validate_arguments(arguments)
    context.document |= {"test_files": [], "findings": []}
    if arguments.watch:
        _watch_and_run_tests(arguments, context)
    if arguments.json:
        with _redirect_stdout_to_stderr():
            status = _run_tests(arguments, context)
        return context.finish_command(status)
    if arguments.dry_run:
        # No child process needs standard output, so the list goes there.
        context.terminal = Terminal(sys.stdout, arguments.verbose, quiet=False)
    return context.finish_command(_run_tests(arguments, context))


def _parse_budget(text: str) -> float | None:
    if text == "none":
        return None
    match = _DURATION.fullmatch(text)
    if not match or not float(match["number"]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive duration such as 30s or 10m, or `none`")
    return float(match["number"]) * _SECONDS_BY_UNIT[match["unit"]]


def _validate_arguments(arguments: argparse.Namespace) -> None:
    is_edited = arguments.edited or arguments.verify
    is_changed = arguments.changed or (arguments.since and not is_edited)
    selections = [is_edited, is_changed, arguments.covered_paths, arguments.paths or arguments.cpp]
    if sum(map(bool, selections)) > 1:
        cause = (
            "--edited or --verify, --changed and --for cannot be combined with each other, with paths or with --cpp."
        )
        raise UsageError("usage", cause, fix="Select the tests in only one of these ways.")
    if arguments.watch and (arguments.dry_run or arguments.json):
        cause = "--watch cannot be combined with --dry-run or --json."
        raise UsageError("usage", cause, fix="Remove --dry-run and --json.")


def _watch_and_run_tests(arguments: argparse.Namespace, context: Context) -> NoReturn:
    """Run the tests after every save, until an interrupt or a usage error."""
    root = context.project.root
    package = get_package_name(root)
    while True:
        snapshot = watch.take_snapshot(root, package)
        try:
            _run_tests(arguments, context)
        except UsageError:
            raise
        except ForgeError as error:
            context.report_failure(error)
        context.terminal.log_info("Waiting for a save. Press Ctrl-C to exit.")
        watch.wait_for_save(root, package, snapshot)
        context.terminal.reset_reported_findings()


def _run_tests(arguments: argparse.Namespace, context: Context) -> int:
    if arguments.cpp:
        return _run_cpp_tests(arguments, context)
    if arguments.edited or arguments.verify:
        return _run_edited_tests(arguments, context)
    plan = _create_plan(arguments, context)
    context.show_output(plan.describe_selection(show_all=arguments.dry_run))
    if arguments.dry_run:
        return 0
    if not plan.runs:
        cause = "All selected test files are for platforms that this machine lacks, or over the time budget."
        raise ForgeError("no-test-matches", cause, fix="Pass the path of a test file to run it anyway.")
    results = python_tests.execute_plan(_build_for_tests(context), plan, arguments.passed_on)
    return _show_report(context, *python_tests.describe_results(plan, results, context.working_directory))


def _create_plan(arguments: argparse.Namespace, context: Context) -> TestPlan:
    root = context.project.root
    keyword = arguments.keyword
    if arguments.covered_paths:
        change_set = ChangeSet.from_arguments(root, context.working_directory, arguments.covered_paths)
    elif arguments.changed or arguments.since:
        change_set = ChangeSet.from_working_tree(root, arguments.since)
    else:
        return by_name.plan_tests_by_name(
            root, keyword, arguments.paths, context.working_directory, all_matches=arguments.all_matches
        )
    job_count = arguments.job_count or min(read_host().default_jobs, budget.MAX_DEFAULT_JOB_COUNT)
    limits = by_change.SelectionLimits(arguments.top_count, arguments.budget_seconds, job_count)
    return by_change.plan_tests_for_changes(root, change_set, keyword, limits)


def _run_edited_tests(arguments: argparse.Namespace, context: Context) -> int:
    change_set = ChangeSet.from_branch(context.project.root, arguments.since)
    plan = plan_edited_tests(context.project.root, change_set, arguments.keyword)
    context.show_output(plan.describe_selection(show_all=arguments.dry_run))
    if arguments.dry_run:
        return 0
    # Under `git rebase --exec`, a commit without a test for this machine must build, but does not stop the rebase.
    allows_no_tests = change_set.is_rebase_step and not arguments.verify
    if not plan.runs and not allows_no_tests:
        cause = f"No test function has changed since {(change_set.base_revision or 'HEAD')[:40]}."
        fix = "Add a test, include older commits with `--since REV`, or run the likeliest tests with --changed."
        raise ForgeError("no-test-matches", cause, fix=fix)
    backend = _build_for_tests(context)
    if not plan.runs:
        return 0
    cwd = context.working_directory
    if arguments.verify:
        primary_backend = require_primary_backend(context.project, "test --verify")
        status, output = verification.verify_tests(primary_backend, plan, change_set, arguments.passed_on, cwd)
    else:
        results = python_tests.execute_plan(backend, plan, arguments.passed_on)
        status, output = python_tests.describe_results(plan, results, cwd, allows_no_tests=allows_no_tests)
        output.text += suggest_dtypes(plan.root, change_set.paths, results, backend.configuration.variables)
    return _show_report(context, status, output)


def _build_for_tests(context: Context) -> Backend:
    with context.project.ensure_configured() as backend:
        pytest_checks.check_test_requirements(backend)
        backend.build(BuildOptions(skip_import_check=True))
    return backend


def _show_report(context: Context, status: int, output: CommandOutput) -> int:
    context.show_output(output)
    context.document["findings"] += [item.to_json() for item in output.text if isinstance(item, Finding)]
    return status


def _run_cpp_tests(arguments: argparse.Namespace, context: Context) -> int:
    names = []
    for name in arguments.paths:
        source = context.working_directory / name
        names.append(str(source) if source.is_file() else name)
    if arguments.dry_run:
        programs = cpp_tests.select_programs(context.project.require_configured_backend(), names)
        context.show_output(CommandOutput({"programs": programs}, [*programs]))
        return 0
    with context.project.ensure_configured() as backend:
        programs = cpp_tests.select_programs(backend, names)
        context.document["programs"] = programs
        if names:
            cpp_tests.build_programs(backend, programs)
        else:
            backend.build(BuildOptions(skip_import_check=True))
    return cpp_tests.run_cpp_tests(backend, arguments.keyword, programs, arguments.passed_on)


@contextmanager
def _redirect_stdout_to_stderr() -> Iterator[None]:
    """Redirect file descriptor 1, which child processes inherit, so that it carries only the JSON document."""
    original_stdout = os.dup(1)
    try:
        os.dup2(2, 1)
        yield
    finally:
        os.dup2(original_stdout, 1)
        os.close(original_stdout)
