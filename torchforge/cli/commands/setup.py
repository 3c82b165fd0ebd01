"""Install what a preset lacks, without root: toolkit, compiler, libraries, Python requirements and submodules."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from torchforge.backends.state import ConfigureRequest, load_state
from torchforge.cli.context import Context
from torchforge.cli.options import add_plan_options, create_flags_layer
from torchforge.cli.terminal import Terminal, is_interactive_terminal
from torchforge.common.errors import Finding, ForgeError, suggest_closest
from torchforge.common.units import format_count, format_size
from torchforge.project.project import Project
from torchforge.provision import conda, sources, store
from torchforge.provision.setup import SetupPlan, execute_setup, plan_setup
from torchforge.resolve.plan import Plan
from torchforge.settings.layer import FLAGS_SOURCE, SettingsLayer

SUMMARY = "install the toolchain that a preset lacks"
_DOWNLOADS = "downloads"
_MAX_LISTED_PACKAGES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_plan_options(parser)
    action = parser.add_mutually_exclusive_group()
    action.add_argument("-y", "--yes", action="store_true", help="do not ask first")
    action.add_argument("--dry-run", action="store_true", help="show the plan and install nothing")
    action.add_argument("--list", action="store_true", help="list the installed toolchains and their sizes")
    action.add_argument("--remove", metavar="NAME", help=f"remove a toolchain, or the `{_DOWNLOADS}`")


def run(arguments: argparse.Namespace, context: Context) -> int:
    terminal = context.terminal
    if arguments.list or arguments.remove is not None:
        return _manage_toolchains(arguments.remove, terminal)
    request = _create_request(create_flags_layer(arguments, context.working_directory), context.project)
    plan = context.project.plan_build(request, for_setup=True).plan
    with terminal.start_activity("Choosing packages"):
        setup = plan_setup(plan)
    terminal.report_findings(setup.findings)
    has_work = _print_setup_plan(setup, str(plan.machine.python.executable), terminal, arguments.verbose)
    if has_work and arguments.dry_run:
        return 0
    if has_work and not arguments.yes:
        _require_confirmation(terminal)
    if not arguments.dry_run:
        execute_setup(plan, setup, terminal, show_progress=is_interactive_terminal(sys.stderr) and not arguments.quiet)
        # Whether NCCL EP is built depends on the NCCL that was just installed.
        if has_work:
            plan = _fetch_remaining_submodules(context.project, request, set(setup.submodules), terminal)
    if source := sources.find_missing_clone(plan):
        terminal.log_info(f"From {source.url}: {source.path}")
        if arguments.dry_run:
            return 0
        if not has_work and not arguments.yes:
            _require_confirmation(terminal)
        sources.fetch_clone(plan.checkout.root, source, terminal)
    remaining_errors = _find_remaining_errors(context.project, request)
    if remaining_errors:
        terminal.report_findings(remaining_errors)
        terminal.log_info("There is nothing more to install, but `forge configure` will stop at the above.")
    else:
        outcome = "The rest is in place" if setup.findings else "Nothing more is lacking"
        terminal.log_info(f"{outcome}. Next: forge configure --preset {plan.name}")
    return 0


def _create_request(flags: SettingsLayer, project: Project) -> ConfigureRequest:
    """Return the request for `flags`. Without flags it is the configured build's, with that build's Python."""
    request = project.create_request(flags)
    previous = load_state(project.root, ignore_corrupt=True)
    if previous and flags == SettingsLayer(FLAGS_SOURCE):
        return replace(previous.request, variables={**previous.request.variables, **request.variables})
    return request


def _fetch_remaining_submodules(
    project: Project, request: ConfigureRequest, fetched_paths: set[str], terminal: Terminal
) -> Plan:
    """Fetch the submodules whose need shows only with a wheel or another submodule in place. Return the final plan."""
    while True:
        plan = project.plan_build(request, for_setup=True).plan
        paths = [path for path in sources.find_missing_submodules(plan) if path not in fetched_paths]
        if not paths:
            return plan
        terminal.log_info(f"Submodules: {' '.join(paths)}")
        sources.fetch_submodules(plan, terminal)
        fetched_paths.update(paths)


def _find_remaining_errors(project: Project, request: ConfigureRequest) -> list[Finding]:
    try:
        findings = project.plan_build(request).plan.findings
    except ForgeError as error:
        findings = error.findings
    return [replace(finding, severity="warning") for finding in findings if finding.severity == "error"]


def _print_setup_plan(setup: SetupPlan, python: str, terminal: Terminal, verbose: bool) -> bool:
    """Print what `setup` would install, and return whether there is anything to install."""
    packages = setup.packages_to_install
    if packages and setup.toolchain:
        terminal.log_info(f"From conda-forge, for {setup.needs.name}: {', '.join(setup.toolchain.parts)}")
        terminal.log_info(
            f"  {format_count(len(packages), 'package')}, {format_size(setup.download_size)} to download, "
            f"into {setup.prefix}"
        )
        largest = sorted(packages, key=lambda package: -package.size)
        if not verbose:
            largest = largest[:_MAX_LISTED_PACKAGES]
        terminal.print_table([(package.name, package.version, format_size(package.size)) for package in largest])
    if setup.requirements:
        terminal.log_info(f"Into {python}: {' '.join(setup.requirements)}")
    if setup.submodules:
        terminal.log_info(f"Submodules: {' '.join(setup.submodules)}")
    return bool(packages or setup.requirements or setup.submodules)


def _require_confirmation(terminal: Terminal) -> None:
    response = terminal.request_confirmation("Go ahead?")
    if response is None:
        raise ForgeError("not-confirmed", "There is no terminal to ask on, so nothing was installed.", fix="Add --yes.")
    if not response:
        raise ForgeError("not-confirmed", "Nothing was installed.", fix="")


def _manage_toolchains(name_to_remove: str | None, terminal: Terminal) -> int:
    """Remove the toolchain `name_to_remove`, or list all toolchains if it is None."""
    directories = {prefix.name: prefix for prefix in store.list_prefixes()}
    if conda.get_downloads_directory().exists():
        directories[_DOWNLOADS] = conda.get_downloads_directory()
    if name_to_remove is None:
        _print_toolchains(directories, terminal)
    elif name_to_remove in directories:
        store.remove_directory(directories[name_to_remove])
        terminal.log_info(f"Removed {directories[name_to_remove]}")
    else:
        fix = suggest_closest(name_to_remove, directories) + "`forge setup --list` shows them."
        raise ForgeError("unknown-toolchain", f"There is no toolchain '{name_to_remove}'.", fix=fix)
    return 0


def _print_toolchains(directories: dict[str, Path], terminal: Terminal) -> None:
    if not directories:
        terminal.log_info("No toolchain is installed.")
        return
    for name, directory in directories.items():
        line = f"{name:<16} {format_size(store.get_directory_size(directory)):>8}  {directory}"
        if name != _DOWNLOADS and not store.is_complete(directory):
            line += " (unfinished)"
        print(line)
    terminal.log_info("Toolchains share their files with the downloads.")
