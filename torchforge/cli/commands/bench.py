"""Compare the speed of the working tree with that of a commit.

Both are built with the same settings, apart from your own build, and timed alternately.
"""

import argparse
import re
from collections.abc import Callable
from pathlib import Path

from torchforge.cli.context import Context
from torchforge.cli.options import add_json_option
from torchforge.common.errors import UsageError
lazy from torchforge.workflows.bench.comparison import Benchmark, run_benchmark
lazy from torchforge.workflows.worktrees.secondary_checkout import require_primary_backend

SUMMARY = "time the working tree against a commit"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", nargs="?", metavar="SCRIPT", help="a Python file to time; its arguments follow --")
    parser.add_argument("-c", dest="statement", metavar="STATEMENT", help="time this statement, with torch imported")
    parser.add_argument("--setup", metavar="CODE", help="run this code once before the statement, without timing it")
    parser.add_argument(
        "--op", dest="operator", metavar="NAME", help="time an operator on its OpInfo samples, and compare the results"
    )
    parser.add_argument(
        "--dtypes", metavar="LIST", help="the dtypes for --op (default: float32, bfloat16, float64 and int64)"
    )
    parser.add_argument(
        "--device", metavar="NAME", help="the device for --op (default: cuda if a CUDA file changed, else cpu)"
    )
    parser.add_argument(
        "--against",
        metavar="REV",
        help="the baseline commit (default: where your branch forked from main or a release)",
    )
    parser.add_argument(
        "--rounds",
        metavar="N",
        type=_create_integer_parser(min_value=3),
        help="the number of process pairs (default: 6, and up to 20 if the timings are noisy)",
    )
    parser.add_argument(
        "--threads",
        metavar="N",
        type=_create_integer_parser(min_value=1),
        default=1,
        help="the number of threads that torch uses (default: 1)",
    )
    add_json_option(parser)
    parser.set_defaults(passed_on=[])


def run(arguments: argparse.Namespace, context: Context) -> int:
    context.document |= {"cases": [], "findings": []}
    _validate_arguments(arguments, context.working_directory)
    script_command = []
    if arguments.script:
        script_command = [arguments.script, *arguments.passed_on]
    dtype_names = (arguments.dtypes or "").replace(",", " ").split()
    benchmark = Benchmark(
        script=script_command,
        statement=arguments.statement,
        setup=arguments.setup or "",
        operator=arguments.operator,
        dtypes=[name.removeprefix("torch.") for name in dtype_names],
        device=arguments.device,
        round_count=arguments.rounds,
        thread_count=arguments.threads,
    )
    backend = require_primary_backend(context.project, "bench")
    context.show_output(run_benchmark(backend, arguments.against, benchmark, context.working_directory))
    return context.finish_command()


def _validate_arguments(arguments: argparse.Namespace, cwd: Path) -> None:
    """Raise UsageError for every mistake that can be detected before the two builds."""
    workloads = [value for value in (arguments.script, arguments.statement, arguments.operator) if value is not None]
    if len(workloads) != 1 or not workloads[0].strip():
        cause = "`forge bench` needs exactly one of SCRIPT, -c STATEMENT and --op NAME."
        raise UsageError("usage", cause, fix="For example: forge bench --op lerp")
    for option, value, required_option, required_value in (
        ("--setup", arguments.setup, "-c", arguments.statement),
        ("--dtypes", arguments.dtypes, "--op", arguments.operator),
        ("--device", arguments.device, "--op", arguments.operator),
        ("`-- ARGUMENTS`", arguments.passed_on, "SCRIPT", arguments.script),
    ):
        if value and not required_value:
            raise UsageError("usage", f"{option} requires {required_option}.", fix=f"Remove {option}.")
    if arguments.script and not (cwd / arguments.script).is_file():
        raise UsageError("usage", f"There is no script {arguments.script}.", fix="To time a statement, use -c.")
    for option, code in (("-c", arguments.statement), ("--setup", arguments.setup)):
        try:
            compile(code or "", option, "exec")
        except SyntaxError as error:
            cause = f"The value of {option} is not valid Python: {error.msg}."
            raise UsageError("usage", cause, fix="Fix the syntax error.") from error


def _create_integer_parser(min_value: int) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,4}", text) or int(text) < min_value:
            raise argparse.ArgumentTypeError(f"{text!r} is not an integer from {min_value} to 9999")
        return int(text)

    return parse_integer
