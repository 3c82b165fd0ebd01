"""Compare each kernel's registers, spills, shared memory and code size with a commit's, or show one kernel's code.

It needs no GPU, and does not modify the build.
"""

import argparse
import re

from torchforge.cli.context import Context
from torchforge.cli.options import add_json_option
from torchforge.common.errors import UsageError
lazy from torchforge.workflows.inspection.report import CodeFormat, InspectRequest, inspect_kernels

SUMMARY = "show a kernel's resource usage or compiled code"


class _CodeFormatAction(argparse.Action):
    """Select a code format, and reserve standard output for the code so that it can be piped or compared."""

    def __call__(
        self, parser: object, namespace: argparse.Namespace, values: object, option_string: object = None
    ) -> None:
        namespace.code_format = CodeFormat(self.const)
        namespace.runs_child = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="*", metavar="FILE", help="a .cu or .cpp file of the build")
    parser.add_argument(
        "--op", dest="operators", metavar="NAME", action="append", default=[], help="inspect the kernels of an operator"
    )
    parser.add_argument(
        "--against",
        metavar="REV",
        help="the baseline commit (default: where your branch forked from main or a release)",
    )
    parser.add_argument(
        "--arch",
        dest="architectures",
        metavar="NAME",
        type=_parse_architecture,
        action="append",
        default=[],
        help="a GPU architecture such as sm90 (default: all architectures of the build)",
    )
    parser.add_argument("--variant", metavar="NAME", help="the CPU variant: DEFAULT, AVX2 or AVX512 (default: AVX2)")
    parser.add_argument(
        "-k", "--kernel", metavar="FILTER", help="a row number from the table, or substrings of the kernel's name"
    )
    format_group = parser.add_mutually_exclusive_group()
    for code_format, help_text in (
        ("ptx", "show the PTX of one CUDA kernel"),
        ("sass", "show the SASS of one CUDA kernel"),
        ("asm", "show the assembly of one CPU function"),
    ):
        format_group.add_argument(
            f"--{code_format}", dest="code_format", action=_CodeFormatAction, nargs=0, const=code_format, help=help_text
        )
    add_json_option(parser)


def run(arguments: argparse.Namespace, context: Context) -> int:
    context.document |= {"kernels": [], "findings": []}
    if not arguments.files and not arguments.operators:
        raise UsageError("usage", "`forge inspect` needs a file or --op.", fix="For example: forge inspect --op silu")
    request = InspectRequest(
        files=arguments.files,
        operators=arguments.operators,
        baseline_revision=arguments.against,
        architectures=list(dict.fromkeys(arguments.architectures)),
        cpu_variant=arguments.variant,
        kernel_filter=arguments.kernel,
        code_format=arguments.code_format,
    )
    context.show_output(inspect_kernels(context.project, request, context.working_directory))
    if request.code_format and not arguments.json:
        print(context.document["code"])
    return context.finish_command()


def _parse_architecture(text: str) -> str:
    """Normalize `sm90`, `sm_90`, `90` or `9.0` to `sm_90`."""
    match = re.fullmatch(r"(?:sm_?)?(?P<major>[0-9]{1,2})\.?(?P<minor>[0-9][af]?)", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not an architecture such as sm90 or 9.0")
    return f"sm_{match['major']}{match['minor']}"
