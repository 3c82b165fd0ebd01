"""The `--prepare` option of the commands that configure a build."""

import argparse
import os

from torchforge.backends.interface import PreparationMode
from torchforge.common.errors import UsageError


def add_preparation_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prepare",
        choices=[mode.value for mode in PreparationMode],
        help="when a wheel preset creates its generated code and precompiled headers (default: background)",
    )


def get_preparation_mode(arguments: argparse.Namespace) -> PreparationMode:
    name = arguments.prepare or os.environ.get("FORGE_PREPARE") or PreparationMode.BACKGROUND.value
    if name not in PreparationMode:
        mode_names = ", ".join(mode.value for mode in PreparationMode)
        raise UsageError("usage", f"FORGE_PREPARE is '{name}'.", fix=f"Unset it, or set it to one of: {mode_names}.")
    return PreparationMode(name)
