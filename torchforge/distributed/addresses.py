"""The address on which a scheduler or a worker listens."""

import errno
import ipaddress
import re
import socket
from typing import NamedTuple

from torchforge.common.errors import ForgeError, UsageError

LOOPBACK = "127.0.0.1"
_IPV6_LOOPBACK = "::1"
_MAX_PORT = 65535
_LISTEN_ADDRESS = re.compile(
    r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<ipv4>[0-9]+(?:\.[0-9]+){3}))?(?:(?:^|:)(?P<port>[0-9]{1,5}))?"
)


class Address(NamedTuple):
    ip: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int

    def __str__(self) -> str:
        if self.ip.version == 6:
            return f"[{self.ip}]:{self.port}"
        return f"{self.ip}:{self.port}"

    @property
    def local_url(self) -> str:
        """The URL by which a client on this machine reaches the address."""
        if not self.ip.is_unspecified:
            return f"http://{self}"
        loopback = ipaddress.ip_address(LOOPBACK if self.ip.version == 4 else _IPV6_LOOPBACK)
        return f"http://{Address(loopback, self.port)}"


def find_free_address(text: str, default_ports: range) -> Address:
    """Return a free address that matches `text`, the value of `--listen`: IP:PORT, IP, PORT or "".

    The IP defaults to loopback, and the port to the first free one of `default_ports`.
    """
    try:
        candidates = _parse_candidates(text, default_ports)
    except ValueError:
        raise UsageError(
            "bad-setting",
            f"--listen {text} is not a valid address.",
            fix=f"Specify IP:PORT, IP or PORT, as in {LOOPBACK}:{default_ports[0]}. sccache accepts no host name here.",
        ) from None
    for address in candidates:
        if not _is_in_use(address):
            return address
    raise ForgeError(
        "address-unusable",
        f"Another process already listens on {candidates[0]}.",
        fix="Stop that process, or specify another port with `--listen`.",
    )


def _parse_candidates(text: str, default_ports: range) -> list[Address]:
    """Return the addresses that `text` allows. Raise ValueError if it is invalid."""
    match = _LISTEN_ADDRESS.fullmatch(text.strip())
    if match is None:
        raise ValueError(text)
    ip = ipaddress.ip_address(match["ipv6"] or match["ipv4"] or LOOPBACK)
    if not match["port"]:
        return [Address(ip, port) for port in default_ports]
    port = int(match["port"])
    if not 0 < port <= _MAX_PORT:
        raise ValueError(text)
    return [Address(ip, port)]


def _is_in_use(address: Address) -> bool:
    """Return whether another socket is bound to `address`. Raise ForgeError if binding fails for another reason."""
    family = socket.AF_INET if address.ip.version == 4 else socket.AF_INET6
    try:
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((str(address.ip), address.port))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return True
        raise ForgeError(
            "address-unusable",
            f"This machine cannot listen on {address}: {error.strerror}.",
            fix="Pass one of this machine's IP addresses and a port above 1023 to `--listen`.",
        ) from error
    return False
