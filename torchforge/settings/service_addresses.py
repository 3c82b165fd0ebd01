"""Parses the addresses of the shared cache and the farm.

Parsing separates the password or token from an address, so that no later code can print it.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import SplitResult, quote, unquote, urlsplit

from torchforge.common.errors import ForgeError
from torchforge.settings.layer import make_path_absolute

OFF = "off"
SCHEDULER_PORT = 10600
_HOST_PATTERN = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}|[0-9a-f:.]+")
_ATTRIBUTE_NAMES = ("layout", "keep-alive", "connect-timeout", "operation-timeout", "umask", "update-mtime")
_ATTRIBUTE_PATTERN = re.compile(rf"({'|'.join(_ATTRIBUTE_NAMES)})=\w+", re.ASCII)
# Text without `://` that is more likely a mistyped URL than a directory: `redis:/host`, `secret@host`, `host:6379`.
_MALFORMED_URL_PATTERN = re.compile(r"(?i)(redis|http):|[^/]*@|[\w.-]+:[0-9]+$")
_CACHE_SYNTAX = "Specify a directory, redis://HOST[:PORT][/DB] or http://HOST[:PORT][/PATH]; or `off`."
_FARM_SYNTAX = f"Specify the scheduler's address, as in http://HOST:{SCHEDULER_PORT}; or `off`."


class ParsedAddress(NamedTuple):
    address: str
    """The normalized address without its secret, or OFF."""
    secret: str = ""


class _SplitUrl(NamedTuple):
    parts: SplitResult
    """The URL without its credentials."""
    user: str
    password: str


def parse_remote_cache(text: str, origin: str, base_directory: Path) -> ParsedAddress:
    """Parse a directory, or a file, redis or http URL, with optional `|` attributes."""
    text = text.strip()
    if text.lower() == OFF:
        return ParsedAddress(OFF)
    location, attributes = _split_attributes(text)
    if not all(_ATTRIBUTE_PATTERN.fullmatch(attribute) for attribute in attributes):
        fix = f"These can follow a `|`: {', '.join(_ATTRIBUTE_NAMES)}."
        raise _create_cache_error(origin, "has an unsupported attribute", fix)

    password = ""
    if location.lower().startswith("file:"):
        path = unquote(re.sub(r"(?i)^file:(//(localhost)?)?", "", location))
        url = _create_file_url(path, origin, base_directory)
    elif location.lower().startswith(("https://", "rediss://")):
        fix = "Use http:// or redis:// on a network that you trust, or through a tunnel."
        raise _create_cache_error(origin, "uses TLS, which ccache does not support", fix)
    elif "://" in location or _MALFORMED_URL_PATTERN.match(location):
        url, password = _parse_cache_url(location, origin)
    else:
        url = _create_file_url(location, origin, base_directory)
    return ParsedAddress("|".join([url, *attributes]), password)


def parse_farm(text: str, origin: str) -> ParsedAddress:
    """Parse the URL of a scheduler. The defaults are http and, for http, SCHEDULER_PORT."""
    text = text.strip()
    if text.lower() == OFF:
        return ParsedAddress(OFF)
    if "://" not in text:
        text = f"http://{text}"
    split_url = _split_url(text, ("http", "https"))
    if split_url is None:
        raise _create_farm_error(origin, "is not a valid address")
    parts = split_url.parts
    if parts.path.strip("/"):
        raise _create_farm_error(origin, "has a path, which a scheduler's address cannot have")
    url = f"{parts.scheme}://{parts.netloc}"
    if parts.port is None and parts.scheme == "http":
        # `HOST:` has an empty port.
        url = f"{url.removesuffix(':')}:{SCHEDULER_PORT}"
    return ParsedAddress(url, split_url.password or split_url.user)


def strip_attributes(address: str) -> str:
    """Return the URL in `address`, without any `|` attributes."""
    return address.partition("|")[0]


def _split_attributes(text: str) -> tuple[str, list[str]]:
    # A password can also contain a `|`, so only the text after the credentials is split.
    host_offset = 0
    if "://" in text:
        host_offset = text.rfind("@") + 1
    location, *attributes = text[host_offset:].split("|")
    return text[:host_offset] + location, attributes


def _parse_cache_url(url: str, origin: str) -> ParsedAddress:
    credentials = url.partition("://")[2].rpartition("@")[0]
    if credentials and ":" not in credentials:
        fix = "Write USER:PASSWORD@HOST, and keep the colon if you omit either."
        raise _create_cache_error(origin, "has no colon before its `@`, so that could be a user or a password", fix)
    split_url = _split_url(url, ("redis", "http"))
    if split_url is None:
        raise _create_cache_error(origin, "is not a valid address")
    parts = split_url.parts
    if parts.scheme == "redis" and not re.fullmatch(r"/?[0-9]{0,5}", parts.path):
        raise _create_cache_error(origin, "has a database that is not a number")
    user_prefix = ""
    if split_url.user:
        user_prefix = f"{quote(split_url.user, safe='')}:@"
    path = quote(unquote(parts.path.rstrip("/")))
    return ParsedAddress(f"{parts.scheme}://{user_prefix}{parts.netloc}{path}", split_url.password)


def _split_url(url: str, allowed_schemes: Sequence[str]) -> _SplitUrl | None:
    """Separate the credentials from `url`. Return None if `url` is invalid or has none of `allowed_schemes`."""
    scheme, _, remainder = url.partition("://")
    credentials, _, host_and_path = remainder.rpartition("@")
    if re.search(r"[\s?#]", host_and_path) or not unquote(credentials).isprintable():
        return None
    try:
        parts = urlsplit(f"{scheme}://{host_and_path}")
        port = parts.port
    except ValueError:
        return None
    if parts.scheme not in allowed_schemes or port == 0 or not _HOST_PATTERN.fullmatch(parts.hostname or ""):
        return None
    user, _, password = credentials.partition(":")
    return _SplitUrl(parts._replace(netloc=parts.netloc.lower()), unquote(user), unquote(password))


def _create_file_url(path: str, origin: str, base_directory: Path) -> str:
    if not path or not path.isprintable():
        raise _create_cache_error(origin, "is not a valid directory path")
    return f"file://{quote(os.fsencode(make_path_absolute(path, base_directory)))}"


# These errors name the origin and not the address, which may contain a secret.
def _create_cache_error(origin: str, problem: str, fix: str = _CACHE_SYNTAX) -> ForgeError:
    return ForgeError("bad-setting", f"The shared cache from {origin} {problem}.", fix=fix)


def _create_farm_error(origin: str, problem: str) -> ForgeError:
    return ForgeError("bad-setting", f"The farm from {origin} {problem}.", fix=_FARM_SYNTAX)
