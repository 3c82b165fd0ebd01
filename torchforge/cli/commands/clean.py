"""Remove the active preset's build directory, its installed files and its registration. The configuration is kept."""

import argparse
from pathlib import Path

from torchforge.cli.context import Context
from torchforge.project.clean import clean_project
from torchforge.runtime.workspace import get_records_directory

SUMMARY = "remove the active preset's build"
_MAX_LISTED_NAMES = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="every preset's build, forge's presets and its state too")


def run(arguments: argparse.Namespace, context: Context) -> int:
    build_dirs = clean_project(context.project, remove_all=arguments.all)
    context.terminal.log_info("\n".join(map(_describe_removal, build_dirs)) or "There was no build to remove.")
    return 0


def _describe_removal(build_dir: Path) -> str:
    """Return the message for a cleaned `build_dir`, with the user's files that remain in it."""
    retained_names = []
    if build_dir.exists():
        retained_names = sorted(
            entry.name for entry in build_dir.iterdir() if entry != get_records_directory(build_dir)
        )
    if not retained_names:
        return f"Removed {build_dir}"
    message = f"Removed the build in {build_dir}, and kept {', '.join(retained_names[:_MAX_LISTED_NAMES])}"
    if len(retained_names) > _MAX_LISTED_NAMES:
        message += f" and {len(retained_names) - _MAX_LISTED_NAMES} more"
    return message
