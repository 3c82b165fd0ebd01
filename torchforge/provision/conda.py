"""Solves and installs conda packages with py-rattler."""

import asyncio
import base64
import json
import os
from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

import rattler

from torchforge.common.directories import get_user_cache_directory
from torchforge.common.errors import ForgeError
from torchforge.common.redaction import redact_secrets
from torchforge.discovery.lockfile import LockedPackage
from torchforge.provision.channel import CHANNEL_NAME, ChannelConfig

_EVIDENCE_LINE_COUNT = 12


def get_downloads_directory() -> Path:
    return get_user_cache_directory() / "packages"


def is_downloaded(package: LockedPackage) -> bool:
    return (get_downloads_directory() / f"{package.name}-{package.version}-{package.build}").is_dir()


def create_solver(
    channel: ChannelConfig,
) -> Callable[[Sequence[str], Sequence[LockedPackage]], tuple[LockedPackage, ...]]:
    """Return a function of match specs and pinned packages that returns a solution. It fetches the index only once."""
    # The shards of an index may be on another host, which must not receive the login.
    source_config = rattler.SourceConfig(sharded_enabled=not channel.login)
    gateway = rattler.Gateway(get_downloads_directory() / "repodata", source_config, client=_create_client(channel))
    return partial(_solve_specs, channel, gateway)


def install_packages(
    channel: ChannelConfig, packages: Iterable[LockedPackage], prefix: Path, *, show_progress: bool
) -> None:
    """Download `packages`, verify their hashes and install them into `prefix`. Their link scripts are not run."""
    base_url = str(rattler.Channel(channel.location).base_url).rstrip("/")
    installation = rattler.install(
        [_create_record(package, base_url) for package in packages],
        prefix,
        get_downloads_directory(),
        execute_link_scripts=False,
        show_progress=show_progress,
        client=_create_client(channel),
    )
    _run_operation(installation, f"The packages could not be installed into {prefix}.")


def _solve_specs(
    channel: ChannelConfig, gateway: rattler.Gateway, specs: Sequence[str], pinned_packages: Sequence[LockedPackage]
) -> tuple[LockedPackage, ...]:
    """Return the packages, sorted by name, that satisfy `specs` and include exactly the builds `pinned_packages`."""
    pins = [f"{package.name} =={package.version} {package.build}" for package in pinned_packages]
    # A build needs no GPU driver, so the solution must not depend on the one that is installed.
    virtual_packages = [
        package for package in rattler.VirtualPackage.detect() if package.into_generic().name.normalized != "__cuda"
    ]
    solution = rattler.solve([channel.location], [*specs, *pins], gateway=gateway, virtual_packages=virtual_packages)
    records = _run_operation(solution, f"{CHANNEL_NAME}'s index could not be fetched.", specs)
    return tuple(sorted(map(_create_package, records), key=lambda package: package.name))


def _create_package(record: rattler.RepoDataRecord) -> LockedPackage:
    return LockedPackage(
        name=record.name.normalized,
        version=str(record.version),
        build=str(record.build),
        subdir=str(record.subdir),
        file=record.file_name,
        size=record.size or 0,
        sha256=(record.sha256 or b"").hex(),
    )


def _create_record(package: LockedPackage, base_url: str) -> rattler.RepoDataRecord:
    package_record = rattler.PackageRecord(
        package.name,
        package.version,
        rattler.BuildString(package.build),
        build_number=0,
        subdir=package.subdir,
        sha256=bytes.fromhex(package.sha256),
        size=package.size,
    )
    return rattler.RepoDataRecord(package_record, package.file, f"{base_url}/{package.subdir}/{package.file}", base_url)


def _create_client(channel: ChannelConfig) -> rattler.Client:
    """Return an HTTP client that adds the token and the login of `channel` to each request.

    They cannot be part of the channel's URL, because rattler writes that URL to disk.
    """
    # rattler reads proxies and certificates from the environment of this process.
    os.environ.update(channel.environment)
    config = f"tls-no-verify = {json.dumps(not channel.verifies_certificates)}\n"
    if channel.location_with_token:
        config += f"[mirrors]\n{json.dumps(channel.location + '/')} = [{json.dumps(channel.location_with_token + '/')}]"
    headers = None
    if channel.login:
        user, _, password = channel.login.partition(":")
        credentials = base64.b64encode(unquote_to_bytes(f"{user}:{password}")).decode()
        headers = {"Authorization": f"Basic {credentials}"}
    return rattler.Client.from_config(rattler.Config.from_toml(config), headers=headers)


def _run_operation[T](operation: Coroutine[Any, Any, T], failure_message: str, specs: Sequence[str] = ()) -> T:
    """Run a rattler `operation`. Raise ForgeError about `specs` if they are unsolvable, else with `failure_message`."""
    try:
        return asyncio.run(operation)
    except Exception as error:  # rattler's exceptions have no common base class.
        evidence = redact_secrets("\n".join(str(error).splitlines()[:_EVIDENCE_LINE_COUNT]))
        if "Solver" in type(error).__name__:
            raise ForgeError(
                "packages-unavailable",
                f"No set of packages was found for: {', '.join(specs)}.",
                evidence=evidence,
                fix="Try another CUDA version with `--preset`. If forge.lock pins a conflicting package, delete it.",
            ) from error
        raise ForgeError(
            "download-failed",
            failure_message,
            evidence=evidence,
            fix="Check the network, the disk, and the mirror and proxy in ~/.condarc; then run `forge setup` again.",
        ) from error
