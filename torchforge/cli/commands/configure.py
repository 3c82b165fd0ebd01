"""Select a compatible set of libraries, write it into CMake presets, run CMake, and verify what it enabled."""

import argparse

from torchforge.cli.context import Context
from torchforge.cli.options import add_json_option, add_plan_options, create_flags_layer
from torchforge.cli.preparation import add_preparation_option, get_preparation_mode
from torchforge.common.libraries import DEPENDENCY_NAMES
from torchforge.project.configure_command import ConfigurePreview, apply_preview, preview_configure, validate_preview

SUMMARY = "select libraries, write the presets and run CMake"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_plan_options(parser)
    parser.add_argument("--fresh", action="store_true", help="discard CMake's cache even if nothing changed")
    parser.add_argument("--dry-run", action="store_true", help="show the plan and write nothing")
    add_preparation_option(parser)
    add_json_option(parser)


def run(arguments: argparse.Namespace, context: Context) -> int:
    # The JSON document has these fields even if planning fails.
    context.document |= {
        "preset": arguments.preset,
        "cuda_arch_list": None,
        "build_dir": None,
        "dependencies": dict.fromkeys(DEPENDENCY_NAMES),
        "findings": [],
    }
    preparation_mode = get_preparation_mode(arguments)
    preview = preview_configure(context.project, create_flags_layer(arguments, context.working_directory))
    _show_preview(preview, context, show_variables=arguments.dry_run)
    presets_path = validate_preview(preview)
    plan = preview.planned_build.plan
    cmake_preset_name = plan.settings.preset.cmake_name
    context.document |= {"presets_file": str(presets_path), "cmake_preset": cmake_preset_name}
    if arguments.dry_run:
        return context.finish_command()

    findings = apply_preview(context.project, preview, fresh=arguments.fresh)
    context.terminal.report_findings(findings)
    context.document["findings"] += [finding.to_json() for finding in findings]
    context.project.require_configured_backend().prepare_builds(preparation_mode)
    summary = f"Configured {plan.name} in {presets_path.name}"
    if cmake_preset_name != plan.name:
        summary += f" as {cmake_preset_name}"
    context.terminal.log_info(f"{summary}. Next: forge build")
    return context.finish_command()


def _show_preview(preview: ConfigurePreview, context: Context, *, show_variables: bool) -> None:
    terminal = context.terminal
    plan = preview.planned_build.plan
    context.document |= plan.configuration.to_json()
    context.document["findings"] = [finding.to_json() for finding in preview.findings]
    terminal.print_plan(plan)
    cmake_inputs = preview.cmake_inputs
    if cmake_inputs:
        environment = {name: value for name, value in cmake_inputs.environment.items() if value is not None}
        context.document |= {"cache_variables": cmake_inputs.variables, "environment": environment}
        if show_variables:
            terminal.log_info("The preset would set:")
            terminal.print_table([(f"{name}={value}",) for name, value in cmake_inputs.variables.items()])
    terminal.report_findings(preview.findings)
