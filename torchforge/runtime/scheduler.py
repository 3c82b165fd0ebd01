"""HTTP requests to an sccache-dist scheduler or a remote cache. Proxy settings are ignored."""

from __future__ import annotations

import contextlib
import http.client
import json
from collections import namedtuple
from urllib.parse import urlsplit

API_PATH = "/api/v1/scheduler"
NETWORK_ERRORS = (OSError, http.client.HTTPException, UnicodeError)
DEFAULT_TIMEOUT_SECONDS = 3
_MAX_BODY_BYTES = 4096

# The launcher imports this module, and `typing.NamedTuple` would add `typing` to its imports.
SchedulerStatus = namedtuple("SchedulerStatus", ["worker_count", "core_count", "running_job_count"])
HttpResponse = namedtuple("HttpResponse", ["status_code", "text"])
"""`text` is the `WWW-Authenticate` header if there is one, and otherwise the start of the body."""


class InvalidSchedulerResponseError(Exception):
    """The server responded, but not as an sccache scheduler does."""


def query_scheduler_status(url: str, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS) -> SchedulerStatus:
    """Return the status of the scheduler at `url`. Raise InvalidSchedulerResponseError or one of `NETWORK_ERRORS`."""
    response = send_request(url, "GET", f"{API_PATH}/status", {"Accept": "application/json"}, timeout_seconds)
    try:
        counts = json.loads(response.text)
        return SchedulerStatus(int(counts["num_servers"]), int(counts["num_cpus"]), int(counts["in_progress"]))
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise InvalidSchedulerResponseError("the server is not an sccache scheduler") from error


def send_request(
    url: str, method: str, path: str, headers: dict[str, str], timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS
) -> HttpResponse:
    """Send a request for `path` to the host of `url`. The path and the credentials in `url` are not used."""
    url_parts = urlsplit(url)
    host = url_parts.netloc.rpartition("@")[2]
    connection_class = http.client.HTTPSConnection if url_parts.scheme == "https" else http.client.HTTPConnection
    with contextlib.closing(connection_class(host, timeout=timeout_seconds)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        text = response.getheader("WWW-Authenticate") or response.read(_MAX_BODY_BYTES).decode(errors="replace")
        return HttpResponse(response.status, text)
