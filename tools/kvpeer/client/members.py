"""From the name of a fleet to its addresses, before there is a `Tier` to discover them."""

import re
from collections.abc import Sequence
from contextlib import closing
from importlib.util import find_spec
from typing import Any

from kvpeer.console import BadInput, how_to_install, starting_node
from p2p import PeerError, Reason
from p2p.core.settings import split_commas
from p2p.discovery import is_directory, open_discovery
from p2p.discovery.directory.database import WHOLE_ROSTER, DatabaseError, is_address

_RANGE = re.compile(r":\d+-\d")


class UnlistedDiscovery:
    """Discovery for a node that is about to exit, and must not be listed as holding anything."""

    def __init__(self, peers: str | Sequence[str], **options: Any) -> None:
        options["held_keys"] = list
        inner = open_discovery(peers, **options)
        self.candidates, self.members, self.close = inner.candidates, inner.members, inner.close
        self.roster = inner.roster

    def stored(self, keys: Sequence[bytes]) -> None:
        pass

    def evicted(self, keys: Sequence[bytes]) -> None:
        pass


def is_one_node(text: str) -> bool:
    """As opposed to a list, a range of ports or a URL."""
    return not needs_discovery(text) and len(set(split_commas(text))) <= 1


def needs_discovery(text: str) -> bool:
    """Whether it has a URL or a range of ports, which only the `peers` setting takes."""
    return "://" in text or bool(_RANGE.search(text))


def list_members(fleet: str | Sequence[str], alive_only: bool = False) -> list[str]:
    """Every address in anything that the `peers` setting takes, or a `PeerError` for none.

    Only a directory knows which are alive.
    """
    if is_directory(fleet):
        return _read_directory(fleet, alive_only)
    with starting_node():
        if isinstance(fleet, str) and "://" not in fleet:
            fleet = [name.removesuffix("/") for name in split_commas(fleet)]  # As a browser has it.
        discovery = open_discovery(fleet, address="127.0.0.1:0", held_keys=None)
    with closing(discovery):
        if members := discovery.members():
            return members
    raise PeerError(Reason.UNREACHABLE, f"found no peers at {fleet}")


def _read_directory(fleet: str | Sequence[str], alive_only: bool) -> list[str]:
    """Reads the roster without joining it. No message quotes the URL, which may hold a password."""
    if find_spec("redis") is None:
        raise BadInput(f"a Redis URL needs the redis package: {how_to_install('redis')}")
    from p2p.discovery.directory.redis_database import RedisDatabase

    with starting_node():
        store = RedisDatabase((fleet if isinstance(fleet, str) else fleet[0]).strip())
    with closing(store):
        try:
            members = list(filter(is_address, store.sample(WHOLE_ROSTER)))
            members = store.leased(members) if alive_only and members else members
        except DatabaseError as error:
            raise PeerError(Reason.UNREACHABLE, f"cannot read {store.name}: {error}") from None
    if not members:
        raise PeerError(Reason.UNREACHABLE, f"{store.name} lists no peers")
    return sorted(members)
