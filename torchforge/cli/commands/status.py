"""Show the active preset, its recorded settings, and whether the build is up to date."""

import argparse
from collections.abc import Mapping

from torchforge.backends.state import ConfigureRequest
from torchforge.cli.context import Context
from torchforge.cli.options import add_json_option
from torchforge.presets.tuning import (
    DEBUG_INFO_VARIABLE,
    NARROW_VARIABLE,
    OPTIMIZE_VARIABLE,
    get_list_variable,
    get_narrowed_kernels,
)
from torchforge.reporter import CommandOutput

SUMMARY = "show the active preset and whether it is up to date"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_option(parser)


def run(arguments: argparse.Namespace, context: Context) -> int:
    backend = context.project.load_backend()
    if backend is None:
        context.document |= {"preset": None, "configured": False}
        context.terminal.log_info("This checkout is not configured. Run: forge configure")
        return context.finish_command()
    context.document |= backend.configuration.to_json()
    context.terminal.print_configuration(backend.configuration)
    context.show_output(_describe_recorded_settings(backend.state.request))
    context.show_output(_describe_per_file_settings(backend.configuration.variables))
    context.show_output(context.project.get_status(backend))
    return context.finish_command()


def _describe_recorded_settings(request: ConfigureRequest) -> CommandOutput:
    variables = {**request.variables, **request.flags.variables}
    settings = {
        name: value
        for name, value in variables.items()
        if name not in (OPTIMIZE_VARIABLE, DEBUG_INFO_VARIABLE, NARROW_VARIABLE)
    }
    output = CommandOutput({"settings": settings})
    if settings:
        output.text += ["Recorded settings:", [(f"{name}={value}",) for name, value in settings.items()]]
    return output


def _describe_per_file_settings(cache_variables: Mapping[str, str]) -> CommandOutput:
    optimized_files = get_list_variable(cache_variables, OPTIMIZE_VARIABLE)
    debug_info_files = get_list_variable(cache_variables, DEBUG_INFO_VARIABLE)
    dtypes_by_file = get_narrowed_kernels(cache_variables)
    output = CommandOutput({"optimized": optimized_files, "debug_info": debug_info_files, "dtypes": dtypes_by_file})
    rows = [(path, "optimised") for path in optimized_files]
    rows += [(path, "debug info") for path in debug_info_files]
    rows += [(path, f"only {', '.join(dtypes)}") for path, dtypes in dtypes_by_file.items()]
    if rows:
        output.text += ["Single files (`forge build --reset-files` undoes these):", rows]
    return output
