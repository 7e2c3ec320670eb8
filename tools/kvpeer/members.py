"""From the name of a fleet to its addresses, before there is a `Tier` to discover them."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from importlib.util import find_spec
from typing import Any

from kvpeer.console import BadInput, how_to_install, starting_node
from p2p import PeerError, Reason
from p2p.core.settings import split_commas
from p2p.discovery import is_directory, open_discovery
from p2p.discovery.store import WHOLE_ROSTER, Store, StoreError, is_address

_RANGE = re.compile(r":\d+-\d")
_ROSTER_SAMPLE = 8  # Any one of them can state the layout, and the rest are spares.


class UnlistedDiscovery:
    """Discovery for a node that is about to exit, and must not be listed as holding anything."""

    def __init__(self, peers: str | Sequence[str], **options: Any) -> None:
        options["held_keys"] = list
        inner = open_discovery(peers, **options)
        self.candidates, self.members, self.close = inner.candidates, inner.members, inner.close
        self.roster, self.refusals = inner.roster, inner.refusals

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


def list_members(fleet: str | Sequence[str], namespace: str | None = None) -> list[str]:
    """Every address in anything that the `peers` setting takes, whether it is up or not.

    A directory needs the model's `namespace`. Gives at least one address, or a `PeerError`.
    """
    if is_directory(fleet):
        return _read_directory(fleet, namespace, lambda store: store.sample(WHOLE_ROSTER))
    with starting_node():
        discovery = open_discovery(
            fleet, address="127.0.0.1:0", namespace=str, held_keys=None, fields=dict
        )
    with closing(discovery):
        if members := discovery.members():
            return members
    raise PeerError(Reason.UNREACHABLE, f"found no peers at {fleet}")


def find_members(fleet: str | Sequence[str], namespace: str | None) -> list[str]:
    """Enough members to meet one. Of a directory's, that is a few of those that are alive."""
    if not is_directory(fleet):
        return list_members(fleet)
    return _read_directory(
        fleet, namespace, lambda store: store.leased(store.sample(_ROSTER_SAMPLE))
    )


def _read_directory(
    fleet: str | Sequence[str], namespace: str | None, read: Callable[[Store], Iterable[str]]
) -> list[str]:
    """Reads the roster without joining it. No message quotes the URL, which may hold a password."""
    if find_spec("redis") is None:
        raise BadInput(f"a Redis URL needs the redis package: {how_to_install('redis')}")
    if namespace is None:
        raise BadInput("a directory keeps each model apart, so give --namespace; serve prints it")
    from p2p.discovery.redis_store import RedisStore

    with starting_node():
        store = RedisStore(
            (fleet if isinstance(fleet, str) else fleet[0]).strip(), lambda: namespace
        )
    with closing(store):
        try:
            members = list(filter(is_address, read(store)))
        except StoreError as error:
            raise PeerError(Reason.UNREACHABLE, f"cannot read {store.name}: {error}") from None
    if not members:
        why = f"{store.name} lists no peers for --namespace={namespace}"
        raise PeerError(Reason.UNREACHABLE, why)
    return sorted(members)
