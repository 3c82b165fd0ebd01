"""List the presets that this checkout has, and show how preset names are made."""

import argparse

from torchforge.backends.state import load_state
from torchforge.cli.context import Context
from torchforge.cli.options import add_json_option
from torchforge.presets.presets_file import list_generated_presets
from torchforge.settings.preset_names import load_preset_definitions

SUMMARY = "list the presets of this checkout, and how names are made"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_option(parser)


def run(arguments: argparse.Namespace, context: Context) -> int:
    terminal = context.terminal
    active_preset = None
    preset_names: list[str] = []
    if context.project_root:
        preset_names = list_generated_presets(context.project_root)
        state = load_state(context.project_root, ignore_corrupt=True)
        if state:
            active_preset = state.configuration.preset
    bases = _get_descriptions("bases")
    bases["cu<major><minor>"] = "That CUDA toolkit and no other: cu121, cu128"
    suffixes = {"sm<NN>": "That GPU architecture, as often as needed: sm80, sm90a", **_get_descriptions("suffixes")}
    context.document |= {"active": active_preset, "written": preset_names, "bases": bases, "suffixes": suffixes}
    if preset_names:
        terminal.log_info("In this checkout:")
        terminal.print_table([(name, "active" if name == active_preset else "") for name in preset_names])
    terminal.log_info("A name is a base and any suffixes, such as cpu-dev, cu121-sm90 or cu124-sm80-sm90-debug:")
    terminal.print_table([*bases.items(), *((f"-{name}", description) for name, description in suffixes.items())])
    return context.finish_command()


def _get_descriptions(table_name: str) -> dict[str, str]:
    return {name: record["description"] for name, record in load_preset_definitions(table_name).items()}
