"""Finds the peers that may hold a prompt, from the one `peers` setting."""

import re
from collections.abc import Callable, Sequence
from importlib.util import find_spec

from p2p.discovery.contract import Discovery, StaticDiscovery
from p2p.discovery.dns import DnsDiscovery
from transports.address import Address

__all__ = ["Discovery", "open_discovery"]

_REDIS_SCHEMES = ("redis://", "rediss://", "valkey://", "valkeys://")
_PORT_RANGE = re.compile(r"(.*:[0-9]+)-([0-9]{1,5})")
_MAX_PORTS = 256  # More replicas than a host runs. Each is asked, so a typo must not add thousands.


def open_discovery(
    peers: str | Sequence[str],
    *,
    address: str,
    held_keys: Callable[[], Sequence[bytes]] | None,
) -> Discovery:
    """Start finding peers for the node that advertises `address`.

    `peers` is empty, a list or comma-separated string of `host:port`, `dns://name:port` or a Redis
    URL. A port may be a range, as in `host:5710-5717`. `held_keys` gives what the pool holds
    now, if the pool can be listed. It is called later, from another thread.
    """
    entries = [entry.strip() for entry in ([peers] if isinstance(peers, str) else peers)]
    url = entries[0] if len(entries) == 1 else ""
    try:
        if is_directory(peers):
            return _open_redis(url, address, held_keys)
        if url.lower().startswith("dns://"):
            service = url.removesuffix("/")[len("dns://") :]
            _refuse_urls([service])
            return DnsDiscovery(*_parse_entry(service), Address.parse(address))
        names = [name.strip() for entry in entries for name in entry.split(",")]
        # Check the whole list before quoting any of it: a password may contain a comma.
        _refuse_urls(names)
        hosts = [_parse_entry(name) for name in names if name]
        members = dict.fromkeys(str(Address(host, port)) for host, ports in hosts for port in ports)
        return StaticDiscovery([member for member in members if member != address])
    except ValueError as error:
        raise ValueError(f"bad setting 'peers': {error}") from None


def is_directory(peers: str | Sequence[str]) -> bool:
    entries = [peers] if isinstance(peers, str) else peers
    return len(entries) == 1 and entries[0].strip().lower().startswith(_REDIS_SCHEMES)


def _parse_entry(text: str) -> tuple[str, range]:
    """A host and its ports."""
    ranged = _PORT_RANGE.fullmatch(text)
    first = Address.parse(ranged[1] if ranged else text)
    if first.port == 0 or first.is_wildcard:
        raise ValueError(f"{text!r} is an address to listen on, not one that can be dialled")
    last = Address(first.host, int(ranged[2])) if ranged else first
    if not 0 <= last.port - first.port < _MAX_PORTS:
        raise ValueError(f"{text!r} must run upwards, over at most {_MAX_PORTS} ports")
    return first.host, range(first.port, last.port + 1)


def _refuse_urls(names: Sequence[str]) -> None:
    if any("/" in name or "@" in name for name in names):
        raise ValueError("expected a list of host:port, one dns://name:port or one redis:// URL")


def _open_redis(
    url: str, address: str, held_keys: Callable[[], Sequence[bytes]] | None
) -> Discovery:
    if find_spec("redis") is None:
        raise ValueError("a Redis URL needs the redis package: pip install redis")
    from p2p.discovery.directory.redis_database import RedisDatabase
    from p2p.discovery.directory.redis_discovery import RedisDiscovery

    return RedisDiscovery(RedisDatabase(url), address, held_keys)
