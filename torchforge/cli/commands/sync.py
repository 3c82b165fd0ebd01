"""Install the newest nightly wheel, rebase your branch onto the commit that it was built from, and configure."""

import argparse
import os

from torchforge.backends.planning import read_plan_inputs
from torchforge.cli.context import Context
from torchforge.cli.options import add_json_option, add_plan_options, create_flags_layer
from torchforge.cli.preparation import add_preparation_option, get_preparation_mode
from torchforge.common.errors import ForgeError, UsageError
from torchforge.workflows.sync import planning
from torchforge.workflows.sync.execution import execute_sync, finish_sync
from torchforge.workflows.sync.nightly_selection import NightlyQuery, parse_nightly_query
from torchforge.workflows.sync.undo import SyncUndo

SUMMARY = "move your branch and its wheel to the newest nightly"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--to", metavar="DATE|VERSION", help="the nightly to install, such as 2025-01-31 or 2.7.0.dev20250131"
    )
    parser.add_argument(
        "--no-rebase", action="store_true", help="do not move the branch, and install the wheel nearest to it"
    )
    parser.add_argument(
        "--variant", metavar="NAME", help="such as cpu or cu126 (default: that of the installed wheel or the toolkit)"
    )
    parser.add_argument(
        "--index", metavar="URL", help="the index of nightly wheels (default: pip's or uv's index, else PyTorch's)"
    )
    parser.add_argument("--remote", metavar="NAME", help="the git remote of PyTorch's upstream repository")
    mode_group = parser.add_mutually_exclusive_group()
    mode_group.add_argument(
        "--continue", dest="resume", action="store_true", help="finish the sync after you have completed the rebase"
    )
    mode_group.add_argument("--undo", action="store_true", help="restore the previous branch and wheel")
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask for confirmation")
    parser.add_argument("--dry-run", action="store_true", help="fetch and show the plan, and change nothing else")
    add_plan_options(parser)
    add_preparation_option(parser)
    add_json_option(parser)


def run(arguments: argparse.Namespace, context: Context) -> int:
    _validate_arguments(arguments)
    query = parse_nightly_query(arguments.to, arguments.variant)
    preparation_mode = get_preparation_mode(arguments)
    context.document["findings"] = []
    if arguments.undo:
        _undo_sync(arguments, context)
    else:
        _run_sync(arguments, context, query)
    if not arguments.dry_run and (backend := context.project.load_backend()):
        backend.prepare_builds(preparation_mode)
    return context.finish_command()


def _undo_sync(arguments: argparse.Namespace, context: Context) -> None:
    undo = SyncUndo(context.project, arguments.index)
    context.show_output(undo.describe_changes())
    if arguments.dry_run:
        return
    _require_confirmation(arguments, context)
    with context.project.acquire_lock():
        context.show_output(undo.apply_changes())


def _run_sync(arguments: argparse.Namespace, context: Context, query: NightlyQuery) -> None:
    project = context.project
    request = planning.create_sync_request(project, create_flags_layer(arguments, context.working_directory))
    inputs = read_plan_inputs(project.root, request, os.environ)
    planning.require_wheel_preset(inputs)
    if arguments.resume:
        with project.acquire_lock():
            context.show_output(finish_sync(project, request))
        return
    plan = planning.plan_sync(
        project,
        inputs,
        query,
        index_url=arguments.index,
        remote=arguments.remote or "",
        may_rebase=not arguments.no_rebase,
    )
    context.show_output(planning.describe_plan(plan))
    if arguments.dry_run:
        return
    if plan.needs_install or plan.needs_rebase:
        _require_confirmation(arguments, context)
    with project.acquire_lock():
        context.show_output(execute_sync(project, plan, request))


def _validate_arguments(arguments: argparse.Namespace) -> None:
    if arguments.base:
        cause = "`forge sync` does not accept --base, because it determines the wheel's commit itself."
        raise UsageError("usage", cause, fix="Remove --base.")
    if (arguments.undo or arguments.resume) and (arguments.to or arguments.no_rebase or arguments.variant):
        cause = "--undo and --continue cannot be combined with --to, --no-rebase or --variant."
        raise UsageError("usage", cause, fix="Remove --to, --no-rebase and --variant.")
    if arguments.resume and arguments.dry_run:
        raise UsageError("usage", "--continue cannot be combined with --dry-run.", fix="Remove --dry-run.")


def _require_confirmation(arguments: argparse.Namespace, context: Context) -> None:
    if arguments.yes:
        return
    is_confirmed = context.terminal.request_confirmation("Go ahead?")
    if is_confirmed is None:
        cause = "The sync needs confirmation and there is no terminal, so nothing was changed."
        raise ForgeError("not-confirmed", cause, fix="Add --yes.")
    if not is_confirmed:
        raise ForgeError("not-confirmed", "The sync was not confirmed, so nothing was changed.", fix="")
