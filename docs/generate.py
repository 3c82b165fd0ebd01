"""Write the manual pages that are generated from the code. `make docs` runs this; a test fails if one is outdated."""

import argparse
import inspect
from pathlib import Path

from torchforge import cli
from torchforge.cli.json_fields import CONFIGURATION, FIELDS, FINDING, WITH_CONFIGURATION
from torchforge.common.variables import load_variable_tables
from torchforge.diagnose.manual import render_troubleshooting_page
from torchforge.runtime.files import write_if_changed

DOCS_DIRECTORY = Path(__file__).parent
COMMON_OPTIONS = ("help", "directory", "verbose", "quiet")
VALUE_FORMATS_BY_NARGS = {"?": "[{}]", "*": "[{}]...", "+": "{}...", 0: ""}
INTRODUCTION = """\
# Command reference

This page is generated from the code by `make docs`. `forge COMMAND --help` shows the same flags.

forge works on the checkout that contains the working directory. Every command takes these flags:

{common_options}

The exit status is 0 on success, 1 on failure, 2 on a usage error and 130 after Ctrl-C. A command that runs your
program exits with that program's status, which is 128 plus the signal number after a crash.

With `--json`, standard output is one JSON document, on failure too, and everything else goes to standard error. The
commands, their flags and these fields are forge's public interface. Later releases may add to them, and never remove or
change one. The Python modules are private."""


def render_table(header, rows):
    lines = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    for row in rows:
        cells = [" ".join(cell.split()).replace("|", "\\|") for cell in row]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def capitalize_first_letter(text):
    return text[:1].upper() + text[1:]


def format_metavar(action):
    if isinstance(action.metavar, tuple):
        return " ".join(action.metavar)
    if action.metavar:
        return action.metavar
    if action.choices:
        return " | ".join(action.choices)
    return action.dest.upper()


def format_argument_syntax(action):
    """Return the argparse `action` as it is typed, such as `-j, --jobs N`."""
    value = VALUE_FORMATS_BY_NARGS.get(action.nargs, "{}").format(format_metavar(action))
    return f"{', '.join(action.option_strings)} {value}".strip()


def render_argument_table(actions):
    rows = []
    for action in actions:
        if action.help != argparse.SUPPRESS:
            help_text = (action.help or "").replace("%%", "%")
            rows.append((f"`{format_argument_syntax(action)}`", capitalize_first_letter(help_text)))
    return render_table(("Argument", "Meaning"), rows)


def render_field_table(descriptions):
    return render_table(("JSON field", "Meaning"), [(f"`{name}`", text) for name, text in descriptions.items()])


def render_variable_table(table_name):
    descriptions = load_variable_tables()[table_name]
    return render_table(("Variable", "Meaning"), [(f"`{name}`", text) for name, text in descriptions.items()])


def render_command_section(name):
    parser = cli.create_command_parser(name)
    blocks = [f"## forge {name}", inspect.cleandoc(parser.description)]
    blocks += [group.description for group in parser._action_groups if group.description]
    command_actions = [action for action in parser._actions if action.dest not in COMMON_OPTIONS]
    if command_actions:
        blocks.append(render_argument_table(command_actions))
    if FIELDS.get(name):
        blocks.append(render_field_table(FIELDS[name]))
    if name in WITH_CONFIGURATION:
        blocks.append(
            "The JSON also has [the configuration's fields](#the-configuration-in-json), once there is a plan."
        )
    return "\n\n".join(blocks)


def render_command_reference():
    common_actions = [
        action for action in cli.create_command_parser("status")._actions if action.dest in COMMON_OPTIONS
    ]
    summary_rows = [
        (f"[`{name}`](#forge-{name})", capitalize_first_letter(summary))
        for name, summary in cli.get_command_summaries().items()
    ]
    blocks = [
        INTRODUCTION.format(common_options=render_argument_table(common_actions)),
        render_table(("Command", "What it does"), summary_rows),
        *map(render_command_section, cli.COMMANDS),
        "## The configuration in JSON",
        render_field_table(CONFIGURATION),
        "## Findings in JSON",
        "A command that fails lists its reasons under `findings`, the root cause first.",
        render_field_table(FINDING),
        "## forge's own variables",
        "Pass these settings with `-D`, or put them under `[variables]` in `forge.toml`.",
        render_variable_table("settings"),
        "These are read from the environment. Every other `FORGE_*` name is internal.",
        render_variable_table("environment"),
    ]
    return "\n\n".join(blocks) + "\n"


def render_pages():
    """Return the text of each generated page by its path."""
    return {
        DOCS_DIRECTORY / "commands.md": render_command_reference(),
        DOCS_DIRECTORY / "troubleshooting.md": render_troubleshooting_page(),
    }


if __name__ == "__main__":
    for path, text in render_pages().items():
        write_if_changed(path, text)
