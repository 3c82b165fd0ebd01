"""Checks that a farm's scheduler or a shared cache is reachable and accepts the credentials. No proxy is used."""

import base64
import os
import socket
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from torchforge.runtime.scheduler import (
    API_PATH,
    DEFAULT_TIMEOUT_SECONDS,
    NETWORK_ERRORS,
    InvalidSchedulerResponseError,
    query_scheduler_status,
    send_request,
)

_DEFAULT_REDIS_PORT = 6379
_UNAUTHORIZED_HTTP_STATUSES = (401, 403)
_UNAUTHORIZED_REDIS_REPLIES = (b"-NOAUTH", b"-WRONGPASS", b"-NOPERM", b"-ERR AUTH", b"-ERR invalid password")


@dataclass(frozen=True)
class ServiceStatus:
    problem: str = ""
    """Why the service is unreachable; empty if it is reachable."""
    is_refused: bool = False
    """Whether the service rejected the credentials."""


@dataclass(frozen=True)
class FarmStatus(ServiceStatus):
    workers: int = 0
    cores: int = 0
    busy: int = 0
    """The number of jobs in progress."""

    @property
    def is_usable(self) -> bool:
        return self.cores > 0 and not self.is_refused


def query_farm_status(url: str, token: str) -> FarmStatus:
    """Return the status of the scheduler at `url`. If `token` is empty, authorization is not checked."""
    try:
        workers, cores, busy = query_scheduler_status(url)
        is_refused = bool(token and _query_token_rejection(url, "alloc_job", token))
    except NETWORK_ERRORS as error:
        return FarmStatus(problem=_describe_network_error(error))
    except InvalidSchedulerResponseError as error:
        return FarmStatus(problem=str(error))
    return FarmStatus(is_refused=is_refused, workers=workers, cores=cores, busy=busy)


def query_worker_rejection(url: str, address: str, token: str) -> str:
    """Return why the scheduler at `url` rejects the worker at `address`, or "" if it accepts it or is unreachable."""
    try:
        return _query_token_rejection(url, "heartbeat_server", f"{address} {token}")
    except NETWORK_ERRORS:
        return ""


def _query_token_rejection(url: str, endpoint: str, token: str) -> str:
    """Return why the scheduler rejects `token`, or "" if it accepts it.

    The scheduler checks the token first, and then rejects the empty request without side effects.
    """
    status, body = send_request(url, "POST", f"{API_PATH}/{endpoint}", {"Authorization": f"Bearer {token}"})
    if status in _UNAUTHORIZED_HTTP_STATUSES:
        return body or "refused"
    return ""


def query_cache_status(url: str, password: str, *, needs_write_access: bool) -> ServiceStatus:
    """Return the status of the shared cache at the file, redis or http `url`."""
    url_parts = urlsplit(url)
    if url_parts.scheme == "file":
        return _query_directory_status(unquote(url_parts.path, errors="surrogateescape"), needs_write_access)
    user = unquote(url_parts.username or "")
    try:
        if url_parts.scheme == "redis":
            return _query_redis_status(url_parts.hostname or "", url_parts.port or _DEFAULT_REDIS_PORT, user, password)
        return _query_http_status(url, url_parts.path, user, password)
    except NETWORK_ERRORS as error:
        return ServiceStatus(problem=_describe_network_error(error))
    except ValueError:
        # The password cannot be sent, for example because it is not a valid HTTP header value.
        return ServiceStatus(is_refused=True)


def _query_directory_status(path: str, needs_write_access: bool) -> ServiceStatus:
    directory = path
    access_mode = os.X_OK | os.R_OK
    if needs_write_access:
        access_mode = os.X_OK | os.W_OK
        if not os.path.lexists(path):
            # The first write creates the directory.
            directory = os.path.dirname(path)
    if not os.path.isdir(directory):
        return ServiceStatus(problem=f"there is no directory {directory}")
    if not os.access(directory, access_mode):
        return ServiceStatus(problem="permission denied")
    return ServiceStatus()


def _query_http_status(url: str, base_path: str, user: str, password: str) -> ServiceStatus:
    headers = {}
    if password and user:
        credentials = base64.b64encode(os.fsencode(f"{user}:{password}")).decode()
        headers["Authorization"] = f"Basic {credentials}"
    elif password:
        headers["Authorization"] = f"Bearer {password}"
    # The path has the form of a ccache key.
    status, _ = send_request(url, "HEAD", f"{base_path}/00/{'0' * 31}", headers)
    return ServiceStatus(is_refused=status in _UNAUTHORIZED_HTTP_STATUSES)


def _query_redis_status(host: str, port: int, user: str, password: str) -> ServiceStatus:
    if password and user:
        command = ["AUTH", user, password]
    elif password:
        command = ["AUTH", password]
    else:
        command = ["GET", "forge"]
    message = _encode_redis_command(command)
    with socket.create_connection((host, port), DEFAULT_TIMEOUT_SECONDS) as connection:
        connection.sendall(message)
        reply = connection.recv(200)
    if reply.startswith(_UNAUTHORIZED_REDIS_REPLIES):
        return ServiceStatus(is_refused=True)
    if reply.startswith((b"+", b"$")):
        return ServiceStatus()
    return ServiceStatus(problem="the server is not a Redis that accepts requests")


def _encode_redis_command(command: list[str]) -> bytes:
    """Encode `command` as a RESP array of bulk strings."""
    message = b"*%d\r\n" % len(command)
    for argument in map(os.fsencode, command):
        message += b"$%d\r\n%s\r\n" % (len(argument), argument)
    return message


def _describe_network_error(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"no response within {DEFAULT_TIMEOUT_SECONDS} s"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    return "its response is not HTTP"
