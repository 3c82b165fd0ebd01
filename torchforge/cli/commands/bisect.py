"""Find the commit that made a command fail, using a separate checkout. Commits that cannot be built are skipped.

The command follows `--`. Exit status 0 means good and 125 means skip; any other status, or a crash, means bad.
After an interrupt, the same `forge bisect` resumes. It exits 1 if skipped commits make the result inconclusive.
"""

import argparse
import os

from torchforge.cli.context import Context
from torchforge.cli.options import add_json_option
from torchforge.common.errors import UsageError
lazy from torchforge.workflows.bisect.session import BisectRequest, preview_bisection, run_bisection
lazy from torchforge.workflows.nightlies.index import INDEX_VARIABLE
lazy from torchforge.workflows.worktrees.secondary_checkout import require_primary_backend

SUMMARY = "find the commit that made a command fail"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("good", metavar="GOOD", help="a commit on which the command passes")
    parser.add_argument("bad", metavar="BAD", help="a later commit on which it fails")
    nightly_group = parser.add_mutually_exclusive_group()
    nightly_group.add_argument(
        "--nightly-index",
        metavar="URL",
        help="the index of nightly wheels (default: FORGE_NIGHTLY_INDEX, else your installer's index, else PyTorch's)",
    )
    nightly_group.add_argument("--no-nightlies", action="store_true", help="build every step, and download nothing")
    parser.add_argument("--trust-ends", action="store_true", help="do not check that GOOD passes and BAD fails")
    parser.add_argument("--restart", action="store_true", help="discard the steps of an interrupted run")
    parser.add_argument("--dry-run", action="store_true", help="count the commits and steps, and build nothing")
    add_json_option(parser)
    parser.set_defaults(passed_on=[])


def run(arguments: argparse.Namespace, context: Context) -> int:
    context.document |= {"first_bad": None, "suspects": [], "steps": [], "findings": []}
    _validate_command(arguments.passed_on)
    request = BisectRequest(
        good_revision=arguments.good,
        bad_revision=arguments.bad,
        command=arguments.passed_on,
        cwd=context.working_directory,
        use_nightlies=not arguments.no_nightlies,
        nightly_index_url=arguments.nightly_index or os.environ.get(INDEX_VARIABLE, ""),
        trust_endpoints=arguments.trust_ends,
        restart=arguments.restart,
    )
    backend = require_primary_backend(context.project, "bisect")
    if arguments.dry_run:
        context.show_output(preview_bisection(backend, request))
        return context.finish_command()
    context.show_output(run_bisection(backend, request))
    if context.document["first_bad"] is None:
        return context.finish_command(1)
    return context.finish_command()


def _validate_command(command: list[str]) -> None:
    if not command:
        fix = "For example: forge bisect v2.5.0 HEAD -- python repro.py"
        raise UsageError("usage", "`forge bisect` needs a command after `--`.", fix=fix)
    if os.path.basename(command[0]) == "forge":
        # A nested forge would register the bisection's checkout in the target Python.
        cause = "`forge bisect` builds each commit itself, so the command after `--` must not start with `forge`."
        fix = "Pass the test command directly, such as: python -m pytest test/test_ops.py -k lerp"
        raise UsageError("usage", cause, fix=fix)
