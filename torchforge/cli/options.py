"""The flags that describe a build, shared by the commands that plan one."""

import argparse
from pathlib import Path

from torchforge.common.errors import ForgeError, UsageError
from torchforge.common.libraries import DEPENDENCY_NAMES
from torchforge.settings.layer import (
    FLAGS_SOURCE,
    VARIABLE_NAME_PATTERN,
    SettingsLayer,
    make_program_absolute,
    make_root_absolute,
)
from torchforge.settings.variables import make_variables_absolute, parse_job_count
lazy from torchforge.settings.remote_build import add_remote_build_settings


def add_plan_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--preset", metavar="NAME", help="such as cpu-dev or cu121-sm90 (default: the active one, else auto)"
    )
    parser.add_argument(
        "--python",
        metavar="EXE",
        type=_parse_non_empty,
        help="the Python to build for (default: the active environment's)",
    )
    parser.add_argument(
        "-D", dest="defines", metavar="VAR=VALUE", type=_parse_definition, action="append", default=[],
        help="set a CMake option, or any variable that setup.py reads",
    )  # fmt: skip
    parser.add_argument(
        "--base",
        metavar="REV",
        type=_parse_non_empty,
        help="for --preset wheel: the commit that the wheel was built from",
    )
    for name in DEPENDENCY_NAMES:
        description = f"the {name} to use, or `off`"
        if name == "nccl":
            description += ", or `bundled`"
        parser.add_argument(f"--{name}", metavar="DIR", type=_parse_non_empty, help=description)
    parser.add_argument(
        "--remote-cache",
        metavar="WHERE",
        type=_parse_non_empty,
        help="share the cache: a directory, redis://, http:// or `off`",
    )
    parser.add_argument(
        "--remote-cache-read-only",
        action=argparse.BooleanOptionalAction,
        help="read from the shared cache, but never write to it",
    )
    parser.add_argument(
        "--farm", metavar="URL", type=_parse_non_empty, help="compile on this scheduler's workers, or `off`"
    )
    parser.add_argument(
        "--skip-check", metavar="KIND", action="append", default=[], help="continue despite findings of this kind"
    )


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document; all else goes to standard error")


def add_command_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "child_command", nargs=argparse.REMAINDER, metavar="CMD...", help="the program and its arguments"
    )
    parser.set_defaults(runs_child=True)


def get_child_command(arguments: argparse.Namespace, name: str, example: str) -> list[str]:
    """Return the program and arguments that `forge NAME` runs. If there are none, raise a UsageError with `example`."""
    command: list[str] = arguments.child_command
    if command[:1] == ["--"]:
        command = command[1:]
    if not command:
        raise UsageError("usage", f"`forge {name}` needs a command.", fix=f"For example: forge {name} {example}")
    return command


def create_flags_layer(arguments: argparse.Namespace, base: Path) -> SettingsLayer:
    """Return the settings that the command line specifies, with relative paths resolved against `base`."""
    variables = make_variables_absolute(dict(arguments.defines), base)
    if arguments.base:
        variables["FORGE_BASE"] = arguments.base
    layer = SettingsLayer(
        FLAGS_SOURCE,
        preset=arguments.preset,
        python=make_program_absolute(arguments.python, base) if arguments.python else None,
        roots={name: make_root_absolute(root, base) for name in DEPENDENCY_NAMES if (root := getattr(arguments, name))},
        variables=variables,
        skipped_checks=tuple(arguments.skip_check),
    )
    return add_remote_build_settings(
        layer, base, arguments.remote_cache, arguments.remote_cache_read_only, arguments.farm
    )


def parse_jobs_option(text: str) -> int:
    try:
        return parse_job_count(text, "-j")
    except ForgeError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer") from error


def _parse_non_empty(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("the value is empty; is a shell variable unset?")
    return text


def _parse_definition(text: str) -> tuple[str, str]:
    typed_name, equals, value = text.partition("=")
    name = typed_name.partition(":")[0].strip()
    if not equals or not VARIABLE_NAME_PATTERN.fullmatch(name):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form VAR=VALUE")
    return name, value
