"""Show which Python, CUDA, cuDNN, compiler and companion versions go with a PyTorch version."""

import argparse
from collections.abc import Mapping
from typing import Any

from torchforge.checkout.releases import load_releases
from torchforge.checkout.tree import Checkout, read_checkout
from torchforge.cli.context import Context
from torchforge.cli.options import add_json_option
from torchforge.cli.terminal import Terminal
from torchforge.common.errors import ForgeError
from torchforge.diagnose.compat import describe_all_releases, describe_checkout, describe_release, parse_release_version

SUMMARY = "show what goes with a PyTorch version"
_TITLES = {"python": "Python", "cuda": "CUDA", "cudnn": "cuDNN", "nccl": "NCCL", "magma": "MAGMA", "numpy": "NumPy"}
_TITLES |= {"gcc": "GCC", "clang": "Clang", "cmake": "CMake"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("release", nargs="?", metavar="VERSION", help="default: this checkout's, else all of them")
    parser.add_argument("--all", action="store_true", help="one line for each release that forge knows")
    add_json_option(parser)


def run(arguments: argparse.Namespace, context: Context) -> int:
    terminal = context.terminal
    checkout = _find_pytorch_checkout(context)
    if arguments.all or not (arguments.release or checkout):
        releases = list(describe_all_releases(checkout).values())
        context.document["releases"] = releases
        header = ("PyTorch", "Python", "CUDA", "cuDNN", "GCC", "torchvision", "CUDA of its wheels")
        terminal.print_table([header, *map(_format_summary_row, releases)])
    else:
        if checkout and not arguments.release:
            context.document |= describe_checkout(checkout)
        else:
            context.document |= describe_release(parse_release_version(arguments.release), checkout)
        terminal.log_info(f"PyTorch {context.document['version']}, from {context.document['source']}")
        _print_release(context.document, terminal)
    terminal.log_info("A ? marks what is unconfirmed. A range with no upper end has no known breakage.")
    return context.finish_command()


def _find_pytorch_checkout(context: Context) -> Checkout | None:
    try:
        checkout = read_checkout(context.project.root)
    except ForgeError:
        return None
    return checkout if load_releases(checkout.package) else None


def _print_release(facts: Mapping[str, Any], terminal: Terminal) -> None:
    rows = [
        (title, version_range)
        for name, title in _TITLES.items()
        if (version_range := _format_version_range(facts, name))
    ]
    rows += [("C++", facts["cxx"]), ("CUDA of its wheels", ", ".join(facts["wheel_cuda"]))]
    rows += [("torchvision", facts["torchvision"]), ("torchaudio", facts["torchaudio"])]
    terminal.print_table([(title, value or "?") for title, value in rows])
    terminal.log_info("Toolkits in that range:")
    toolkit_rows = [("CUDA", "GPUs", "except", "newest GCC", "newest Clang", "its own driver")]
    for cuda, toolkit in facts["toolkits"].items():
        gaps = ", ".join(toolkit["unsupported_architectures"])
        toolkit_rows.append((cuda, toolkit["architectures"], gaps, toolkit["gcc"], toolkit["clang"], toolkit["driver"]))
    terminal.print_table(toolkit_rows)


def _format_summary_row(facts: Mapping[str, Any]) -> tuple[str, ...]:
    version_ranges = (_format_version_range(facts, name) or "?" for name in ("python", "cuda", "cudnn", "gcc"))
    return facts["version"], *version_ranges, facts["torchvision"] or "?", ", ".join(facts["wheel_cuda"])


def _format_version_range(facts: Mapping[str, Any], name: str) -> str:
    min_version = facts["oldest"].get(name)
    max_version = facts["newest_python"] if name == "python" else facts["newest"].get(name)
    if max_version:
        if "." not in max_version:
            max_version += ".x"
        return f"{min_version or 'up'} to {max_version}"
    if min_version:
        return f"{min_version} or newer"
    return ""
