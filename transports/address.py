"""The name of a node: `host:port`, with an IPv6 host in brackets."""

import functools
import ipaddress
import re
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

IP = ipaddress.IPv4Address | ipaddress.IPv6Address
Resolve = Callable[[str], Sequence[str]]

# An address travels as a ZMQ identity, which holds 255 bytes. ":65535" takes six of them.
_MAX_HOST_CHARS = 249
_LABEL = re.compile(r"[A-Za-z0-9_]([A-Za-z0-9_-]{0,61}[A-Za-z0-9_])?")
_NUMBER = re.compile(r"[0-9]+|0[xX][0-9A-Fa-f]*")
_PORT = re.compile(r"[0-9]{1,5}")


@functools.lru_cache(maxsize=1024)  # Each load names its peer, and parsing is slow.
def parse_ip(host: str) -> IP | None:
    """The IP that `host` spells, or None for a name. `::ffff:a.b.c.d` is the IPv4 address."""
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    if isinstance(ip, ipaddress.IPv6Address) and ip.ipv4_mapped is not None:
        return ip.ipv4_mapped
    return ip


def resolve_with_system(host: str) -> list[str]:
    return [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


@dataclass(frozen=True, slots=True)
class Address:
    """The host is kept as typed, since a stock peer keys its sessions by the exact string."""

    host: str
    port: int  # 0 asks a listener to pick a free port.

    def __post_init__(self) -> None:
        _check_host(self.host)
        if not 0 <= self.port <= 65535:
            raise ValueError(f"the port must be from 0 to 65535, not {self.port}")

    @classmethod
    def parse(cls, text: str, *, default_port: int | None = None) -> Self:
        """Read `host:port`, or also a bare host if there is a `default_port`."""
        try:
            return cls(*_split(text, default_port))
        except ValueError as error:
            shown = text if len(text) <= 80 else text[:80] + "..."
            raise ValueError(f"bad address {shown!r}: {error}") from None

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def plus(self, ports: int) -> "Address":
        return Address(self.host, self.port + ports)

    @property
    def ip(self) -> IP | None:
        """The host as an IP, or None if it is a name."""
        return parse_ip("0.0.0.0" if self.host == "*" else self.host)

    @property
    def is_loopback(self) -> bool:
        ip = self.ip
        return self.host.lower().rstrip(".") == "localhost" if ip is None else ip.is_loopback

    @property
    def is_wildcard(self) -> bool:
        ip = self.ip
        return ip is not None and ip.is_unspecified


def nth_listener(first: str, index: int) -> str:
    """Ranks and replicas listen on consecutive ports. Port 0 and no port stay as they are."""
    address = Address.parse(first, default_port=0)
    return str(address.plus(index)) if address.port else first


def find_ips(address: Address, resolve: Resolve) -> list[IP]:
    """At least one IP. IPv4 comes first, so that listeners and diallers pick the same one."""
    if address.ip is not None:
        return [address.ip]
    try:
        ips = [ip for text in resolve(address.host) if (ip := parse_ip(text)) is not None]
    except (OSError, ValueError) as error:
        raise OSError(f"cannot resolve {address.host}: {error}") from None
    if not ips:
        raise OSError(f"cannot resolve {address.host}: it has no IP address")
    return sorted(ips, key=lambda ip: ip.version)


def _split(text: str, default_port: int | None) -> tuple[str, int]:
    if "://" in text:
        raise ValueError("give HOST:PORT, without a scheme")
    if text.startswith("["):
        host, bracket, rest = text[1:].partition("]")
        if not bracket or ":" not in host or rest[:1] not in ("", ":"):
            raise ValueError("brackets go around an IPv6 host, as in [::1]:5710")
        port = rest[1:] if rest else None
    elif text.count(":") > 1:
        if default_port is None or parse_ip(text) is None:
            raise ValueError("too many colons; an IPv6 host needs brackets, as in [::1]:5710")
        host, port = text, None
    else:
        host, colon, rest = text.partition(":")
        port = rest if colon else None

    if port is None:
        if _PORT.fullmatch(host):
            raise ValueError(f"the host is missing; give HOST:PORT, as in 127.0.0.1:{host}")
        if default_port is None:
            raise ValueError("the port is missing; give HOST:PORT")
        return host, default_port
    if not _PORT.fullmatch(port):
        raise ValueError("the port must be a number from 0 to 65535")
    return host, int(port)


def _check_host(host: str) -> None:
    if not host:
        raise ValueError("the host is missing")
    if len(host) > _MAX_HOST_CHARS:
        raise ValueError(f"the host is longer than {_MAX_HOST_CHARS} characters")
    if "%" in host:
        raise ValueError("an IPv6 zone means nothing to other machines")
    if host == "*" or parse_ip(host) is not None:
        return
    labels = host.removesuffix(".").split(".")
    if not all(_LABEL.fullmatch(label) for label in labels):
        raise ValueError("the host is neither an IP address nor a host name")
    # The C library would read 127.1, 0x7f000001 and 0177.0.0.1 as IPs in disguise.
    if _NUMBER.fullmatch(labels[-1]):
        raise ValueError("an IPv4 host must be four decimal numbers from 0 to 255")
