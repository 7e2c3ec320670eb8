"""Finds the peers that may hold a prompt, from the one `peers` setting."""

from collections.abc import Callable, Sequence

from p2p.discovery.contract import Discovery
from p2p.discovery.static import StaticDiscovery
from transports.address import Address

__all__ = ["Discovery", "open_discovery"]


def open_discovery(
    peers: str | Sequence[str],
    *,
    address: str,
    namespace: Callable[[], str],
    held_keys: Callable[[], Sequence[bytes]] | None,
) -> Discovery:
    entries = peers.split(",") if isinstance(peers, str) else peers
    try:
        members = [str(Address.parse(entry.strip())) for entry in entries if entry.strip()]
    except ValueError as error:
        raise ValueError(f"bad setting 'peers': {error}") from None
    return StaticDiscovery([member for member in dict.fromkeys(members) if member != address])
