"""Run a build farm's scheduler or one of its workers in the foreground, or show the status of a farm."""

import argparse
import os
import secrets
from pathlib import Path
from typing import NamedTuple

from torchforge.backends.state import load_state
from torchforge.cli.context import Context
from torchforge.cli.options import add_json_option, parse_jobs_option
from torchforge.common.errors import Finding, ForgeError, UsageError
from torchforge.common.units import format_count
from torchforge.diagnose.catalog import create_finding
from torchforge.diagnose.checks.remote_services import check_farm_status
from torchforge.discovery.host import read_host
from torchforge.discovery.services import query_farm_status, query_worker_rejection
from torchforge.distributed import sccache_dist
from torchforge.distributed.addresses import LOOPBACK, Address, find_free_address
from torchforge.distributed.worker_requirements import check_worker_requirements, find_bubblewrap
from torchforge.settings.config_file import get_user_config_path, read_config
from torchforge.settings.remote_build import FARM_TOKEN_VARIABLE, merge_remote_build_settings
from torchforge.settings.secrets import read_stored_secret, read_token, store_secret, validate_token
from torchforge.settings.service_addresses import OFF, SCHEDULER_PORT, parse_farm

SUMMARY = "run a build farm's scheduler or worker, or show its state"
_WORKER_PORTS = range(10501, 10565)
_OPTIONS_BY_ACTION = {
    "scheduler": {"listen", "dir", "worker_token_file"},
    "worker": {"url", "listen", "dir", "jobs"},
    "status": {"url", "json"},
}


class _SchedulerEndpoint(NamedTuple):
    url: str
    token: str
    """Empty if no token is available."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action", choices=list(_OPTIONS_BY_ACTION), help="run a scheduler or a worker, or query a scheduler"
    )
    parser.add_argument(
        "url", nargs="?", metavar="URL", help="the scheduler (default: the configured farm, else this machine's)"
    )
    parser.add_argument("--listen", metavar="IP:PORT", help="either part can be omitted (default: loopback)")
    parser.add_argument(
        "--token-file", metavar="FILE", help=f"the token (default: {FARM_TOKEN_VARIABLE}, else the stored one)"
    )
    parser.add_argument("--worker-token-file", metavar="FILE", help="scheduler: a separate token for workers")
    parser.add_argument("--dir", metavar="DIR", help="the directory for the configuration and toolchains")
    parser.add_argument(
        "-j",
        "--jobs",
        metavar="N",
        type=parse_jobs_option,
        help="worker: cores to offer (default: those that fit in memory)",
    )
    add_json_option(parser)


def run(arguments: argparse.Namespace, context: Context) -> int:
    _reject_inapplicable_options(arguments)
    match arguments.action:
        case "scheduler":
            _run_scheduler(arguments, context)
        case "worker":
            _run_worker(arguments, context)
        case "status":
            _show_status(arguments, context)
    return context.finish_command()


def _reject_inapplicable_options(arguments: argparse.Namespace) -> None:
    all_options = set[str]().union(*_OPTIONS_BY_ACTION.values())
    for name in sorted(all_options - _OPTIONS_BY_ACTION[arguments.action]):
        if getattr(arguments, name):
            flag = "URL" if name == "url" else f"--{name.replace('_', '-')}"
            cause = f"`forge farm {arguments.action}` does not accept {flag}."
            raise UsageError("bad-setting", cause, fix="See `forge farm --help`.")


def _run_scheduler(arguments: argparse.Namespace, context: Context) -> None:
    executable = sccache_dist.find_executable(os.environ)
    address = find_free_address(arguments.listen or "", range(SCHEDULER_PORT, SCHEDULER_PORT + 1))
    client_token = _resolve_token(arguments, context, address.local_url) or secrets.token_urlsafe(32)
    worker_token = client_token
    if arguments.worker_token_file:
        worker_token = read_token(context.working_directory / arguments.worker_token_file)
    token_path = store_secret(address.local_url, client_token)
    context.terminal.log_info(f"The scheduler listens on {address}. Its token is in {token_path}")
    if not address.ip.is_loopback:
        cause = "The token is sent over unencrypted HTTP, and anyone who has it can run programs on the workers."
        context.terminal.report_findings(
            [Finding("farm-is-open", "note", cause, fix="Run the farm only on a trusted network.")]
        )
    directory = _get_service_directory(arguments, context)
    service = sccache_dist.configure_scheduler(directory, address, client_token, worker_token)
    sccache_dist.run_service(executable, service, context.terminal.log_info, verbose=arguments.verbose)


def _run_worker(arguments: argparse.Namespace, context: Context) -> None:
    directory = _get_service_directory(arguments, context)
    scheduler = _resolve_scheduler(arguments, context)
    address = find_free_address(arguments.listen or "", _WORKER_PORTS)
    if address.ip.is_unspecified:
        cause = f"A worker advertises its address to the scheduler, and other machines cannot connect to {address.ip}."
        raise UsageError("bad-setting", cause, fix="Pass this machine's IP address to `--listen`.")
    bubblewrap = find_bubblewrap(os.environ)
    errors = check_worker_requirements(bubblewrap, directory)
    if not scheduler.token:
        errors.append(create_finding("farm-token-missing", url=scheduler.url))
    if errors or bubblewrap is None:
        raise ForgeError.from_findings(errors)
    executable = sccache_dist.find_executable(os.environ)
    _check_worker_registration(scheduler, address, context)

    core_count = sccache_dist.limit_cpu_affinity(arguments.jobs or read_host().default_jobs)
    context.terminal.log_info(
        f"The worker listens on {address}, and offers {format_count(core_count, 'core')} to {scheduler.url}."
    )
    service = sccache_dist.configure_worker(directory, address, scheduler.url, scheduler.token, bubblewrap)
    sccache_dist.run_service(executable, service, context.terminal.log_info, verbose=arguments.verbose)


def _check_worker_registration(scheduler: _SchedulerEndpoint, address: Address, context: Context) -> None:
    """Raise ForgeError if `scheduler` rejects a worker at `address`. An unreachable scheduler is only reported."""
    problem = query_farm_status(scheduler.url, "").problem
    if problem:
        context.terminal.report_findings(
            [create_finding("farm-unavailable/worker", url=scheduler.url, problem=problem)]
        )
        return
    rejection = query_worker_rejection(scheduler.url, str(address), scheduler.token)
    if rejection:
        kind = "worker-address-differs" if "mismatched_address" in rejection else "farm-token-refused"
        raise ForgeError.from_findings([create_finding(kind, url=scheduler.url, address=address.ip)])


def _show_status(arguments: argparse.Namespace, context: Context) -> None:
    # The JSON document has every field even if the command fails.
    context.document |= {"url": None, "reachable": False, "workers": 0, "cores": 0, "busy": 0, "findings": []}
    url, token = _resolve_scheduler(arguments, context)
    status = query_farm_status(url, token)
    context.document |= {
        "url": url,
        "reachable": not status.problem,
        "workers": status.workers,
        "cores": status.cores,
        "busy": status.busy,
    }
    if status.problem:
        raise ForgeError.from_findings(
            [create_finding("farm-unavailable", severity="error", url=url, problem=status.problem)]
        )
    capacity = f"{format_count(status.workers, 'worker')}, {format_count(status.cores, 'core')}"
    context.terminal.log_info(f"{url}: {capacity}, {format_count(status.busy, 'compile')} in progress.")
    findings = list(check_farm_status(url, status))
    if not token:
        findings.append(create_finding("farm-token-missing", severity="warning", url=url))
    if status.is_refused:
        raise ForgeError.from_findings(findings)
    context.document["findings"] = [finding.to_json() for finding in findings]
    context.terminal.report_findings(findings)


def _get_service_directory(arguments: argparse.Namespace, context: Context) -> Path:
    return context.working_directory / Path(arguments.dir or sccache_dist.get_default_directory())


def _resolve_scheduler(arguments: argparse.Namespace, context: Context) -> _SchedulerEndpoint:
    """Return the scheduler from the command line, or else from the settings."""
    if arguments.url:
        url, embedded_token = parse_farm(arguments.url, "the command line")
    else:
        url, embedded_token = _read_configured_scheduler(context)
    if url == OFF:
        raise UsageError("bad-setting", "`off` is not a scheduler URL.", fix="Pass the scheduler's URL.")
    return _SchedulerEndpoint(url, _resolve_token(arguments, context, url, embedded_token))


def _read_configured_scheduler(context: Context) -> _SchedulerEndpoint:
    """Return the scheduler in the settings, by default this machine's, with the token that its URL embeds."""
    settings_layers = []
    if context.project_root:
        state = load_state(context.project_root, ignore_corrupt=True)
        if state:
            settings_layers.append(state.request.flags)
        settings_layers.append(read_config(context.project_root / "forge.toml", "forge.toml"))
    settings_layers.append(read_config(get_user_config_path(), "user config"))
    remote_settings = merge_remote_build_settings(settings_layers)
    url = f"http://{LOOPBACK}:{SCHEDULER_PORT}"
    if remote_settings.farm:
        url = remote_settings.farm.value
    return _SchedulerEndpoint(url, remote_settings.secrets.get(url, ""))


def _resolve_token(arguments: argparse.Namespace, context: Context, url: str, embedded_token: str = "") -> str:
    """Return the token for `url` from `--token-file`, the environment, the URL or the stored secret; empty if none."""
    if arguments.token_file:
        return read_token(context.working_directory / arguments.token_file)
    tokens_by_origin = {
        FARM_TOKEN_VARIABLE: os.environ.get(FARM_TOKEN_VARIABLE),
        "the URL": embedded_token,
        "the stored file": read_stored_secret(url),
    }
    for origin, token in tokens_by_origin.items():
        if token:
            return validate_token(token, origin)
    return ""
