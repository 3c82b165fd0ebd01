"""Run ccache with remote storage. The password is added to the address only here, and only in ccache's environment."""

from __future__ import annotations

import os
from urllib.parse import quote, unquote

from torchforge.runtime.files import append_bytes, read_bytes_or_empty, read_text_or_empty, remove_files
from torchforge.runtime.launcher import circuit_breaker
from torchforge.runtime.launcher.invocation import STATE_DIRECTORY, run_command

_FINDING_KIND = "remote-cache-unavailable"
# In milliseconds. ccache's defaults are 0.1 s to connect, which a VPN exceeds, and 10 s for an operation.
_SERVER_ATTRIBUTES = {"connect-timeout": "2000", "operation-timeout": "3000"}
_DIRECTORY_ATTRIBUTES = {"umask": "002", "update-mtime": "true"}


def run_with_shared_cache(ccache_command: list[str]) -> int:
    """Run `ccache_command` with the storage in FORGE_REMOTE_CACHE, unless that is suspended. Return the exit status."""
    address = os.environ["FORGE_REMOTE_CACHE"]
    url = address.partition("|")[0]
    # For a network share that is not mounted, ccache would create the entire path on the local disk.
    if url.startswith("file:") and not os.path.isdir(os.path.dirname(unquote(url[len("file://") :]))):
        _suspend_shared_cache(url, "does not exist")
    if circuit_breaker.is_suspended(_FINDING_KIND):
        return run_command(ccache_command)

    # ccache reports remote failures only in its statistics, so this compile gets a separate statistics log.
    build_statistics_log = os.environ.get("CCACHE_STATSLOG")
    compile_statistics_log = f"{STATE_DIRECTORY}-{os.getpid()}.stats"
    os.environ["CCACHE_STATSLOG"] = compile_statistics_log
    os.environ["CCACHE_REMOTE_STORAGE"] = _format_remote_storage(address, _read_password())
    if "|read-only" not in address:
        # Otherwise a result that is already in the local cache would never be uploaded.
        os.environ["CCACHE_RESHARE"] = "1"
    try:
        return run_command(ccache_command)
    finally:
        statistics = read_bytes_or_empty(compile_statistics_log)
        remove_files(compile_statistics_log)
        if build_statistics_log:
            append_bytes(build_statistics_log, statistics)
        if b"remote_storage_timeout" in statistics:
            _suspend_shared_cache(url, "timed out")
        elif b"remote_storage_error" in statistics:
            _suspend_shared_cache(url, "is unreachable or rejects the credentials")


def _read_password() -> str:
    """Return the stored password, or "" if there is none for this user. The shared cache must never fail a compile."""
    try:
        return read_text_or_empty(os.environ.get("FORGE_REMOTE_CACHE_SECRET", "")).rstrip("\n")
    except OSError:
        return ""


def _suspend_shared_cache(url: str, problem: str) -> None:
    circuit_breaker.suspend_service(_FINDING_KIND)
    circuit_breaker.warn_once(_FINDING_KIND, f"The shared cache {url} {problem}, so the build continues without it.")


def _format_remote_storage(address: str, password: str) -> str:
    """Return the value of CCACHE_REMOTE_STORAGE for `address`, which is `SCHEME://[USER:@]LOCATION[|NAME=VALUE]...`."""
    url, *explicit_attributes = address.split("|")
    scheme, _, user_and_location = url.partition("://")
    user, _, location = user_and_location.rpartition(":@")
    attributes = dict(_DIRECTORY_ATTRIBUTES if scheme == "file" else _SERVER_ATTRIBUTES)
    for attribute in explicit_attributes:
        name, _, value = attribute.partition("=")
        attributes[name] = value

    if password and scheme == "http" and not user:
        attributes["bearer-token"] = quote(password, safe="")
    elif password and scheme != "file":
        credentials = quote(password, safe="")
        # ccache treats credentials without a user name as a Redis password, but splits them at a colon.
        if user or ":" in password:
            credentials = f"{user or 'default'}:{credentials}"
        url = f"{scheme}://{credentials}@{location}"
    elif user:
        url = f"{scheme}://{location}"
    return "|".join([url, *(f"{name}={value}" for name, value in attributes.items())])
