"""Write the configuration of sccache-dist, and run it in the foreground until it is stopped."""

import json
import os
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

lazy import platformdirs

from torchforge.common.errors import ForgeError
from torchforge.diagnose.catalog import create_finding
from torchforge.discovery.tools import find_sccache
from torchforge.distributed.addresses import Address
from torchforge.runtime.files import write_if_changed
from torchforge.tools import process

type _TomlValue = str | Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class ServiceConfiguration:
    subcommand: str
    """sccache-dist's name for the service: `scheduler`, or `server` for a worker."""
    directory: Path
    settings: Mapping[str, _TomlValue] = field(repr=False)
    tokens: tuple[str, ...] = field(repr=False)
    """The secrets in `settings`, which are redacted from the service's output."""


def find_executable(environ: Mapping[str, str]) -> Path:
    """Return the path of sccache-dist. Raise ForgeError if it is not installed."""
    tool = find_sccache(environ, "sccache-dist")
    if not tool:
        raise ForgeError.from_findings([create_finding("sccache-missing/dist")])
    return tool.path


def get_default_directory() -> Path:
    return platformdirs.user_cache_path("torchforge") / "farm"


def configure_scheduler(
    parent_directory: Path, address: Address, client_token: str, worker_token: str
) -> ServiceConfiguration:
    return ServiceConfiguration(
        subcommand="scheduler",
        directory=parent_directory / f"forge-scheduler-{address}",
        settings={
            "public_addr": str(address),
            "client_auth": _create_authentication_table(client_token),
            "server_auth": _create_authentication_table(worker_token),
        },
        tokens=(client_token, worker_token),
    )


def configure_worker(
    parent_directory: Path, address: Address, scheduler_url: str, token: str, bubblewrap: Path
) -> ServiceConfiguration:
    # sccache-dist empties its build directory at each start, so that must never be a directory of the user's. A colon
    # would terminate the path in the options of an overlay mount.
    directory = parent_directory / f"forge-worker-{address}".replace(":", "-")
    return ServiceConfiguration(
        subcommand="server",
        directory=directory,
        settings={
            "public_addr": str(address),
            "scheduler_url": scheduler_url,
            "cache_dir": str(directory / "toolchains"),
            "builder": {"type": "overlay", "build_dir": str(directory / "builds"), "bwrap_path": str(bubblewrap)},
            "scheduler_auth": _create_authentication_table(token),
        },
        tokens=(token,),
    )


def limit_cpu_affinity(max_core_count: int) -> int:
    """Restrict this process to at most `max_core_count` cores and return their number.

    A worker offers the scheduler every core in its affinity mask, which it inherits.
    """
    available_cores = sorted(os.sched_getaffinity(0))
    selected_cores = random.sample(available_cores, min(max_core_count, len(available_cores)))
    os.sched_setaffinity(0, selected_cores)
    return len(selected_cores)


def run_service(
    executable: Path, service: ServiceConfiguration, on_line: Callable[[str], None], *, verbose: bool
) -> None:
    """Run `service` and pass each line of its output to `on_line`. Raise ForgeError when it exits."""
    configuration_file = service.directory / "sccache-dist.toml"
    service.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    text = "".join(f"{name} = {_format_toml_value(value)}\n" for name, value in service.settings.items())
    write_if_changed(configuration_file, text, mode=0o600)
    environment = {name: value for name, value in os.environ.items() if name == "PATH" or name.startswith("SSL_")}
    environment |= {"SCCACHE_NO_DAEMON": "1", "SCCACHE_LOG": "info" if verbose else "warn"}

    def forward_redacted_line(line: str) -> None:
        for token in service.tokens:
            line = line.replace(token, "[hidden]")
        on_line(line)

    command: process.Command = [executable, service.subcommand, "--config", configuration_file]
    status = process.run_streamed(command, forward_redacted_line, cwd=service.directory, env=environment)
    raise ForgeError(
        "farm-stopped",
        f"sccache-dist exited with status {status}.",
        fix="Read the end of its output above for the cause; `-v` shows more detail.",
    )


def _create_authentication_table(token: str) -> Mapping[str, str]:
    return {"type": "token", "token": token}


def _format_toml_value(value: _TomlValue) -> str:
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    return "{ " + ", ".join(f"{name} = {_format_toml_value(item)}" for name, item in value.items()) + " }"
