"""Peers to meet first, from the `peers` setting, before there is a `Tier` to discover them."""

from collections.abc import Callable, Sequence
from contextlib import closing
from importlib.util import find_spec

from kvpeer.console import BadInput, starting_node
from p2p import PeerError, Reason
from p2p.discovery import is_directory, open_discovery
from p2p.discovery.store import StoreError, is_address

_ROSTER_SAMPLE = 8  # Any one of them can state the layout, and the rest are spares.


class Visitor:
    """Discovery for a node that is about to exit, and must not be listed as holding anything."""

    def __init__(
        self, peers: str | Sequence[str], *, address: str, namespace: Callable[[], str], **_: object
    ) -> None:
        inner = open_discovery(peers, address=address, namespace=namespace, held_keys=list)
        self.candidates, self.members, self.close = inner.candidates, inner.members, inner.close

    def stored(self, keys: Sequence[bytes]) -> None:
        pass

    def evicted(self, keys: Sequence[bytes]) -> None:
        pass


def find_members(peers: str | tuple[str, ...], namespace: str | None) -> list[str]:
    """At least one address, or a `PeerError`."""
    if isinstance(peers, str) and not peers.lower().startswith("dns://"):
        return _sample_directory(peers, namespace)
    with starting_node():
        discovery = open_discovery(peers, address="127.0.0.1:0", namespace=str, held_keys=None)
    with closing(discovery):
        if members := discovery.members():
            return members
    raise PeerError(Reason.UNREACHABLE, f"found no peers at {peers}")


def _sample_directory(url: str, namespace: str | None) -> list[str]:
    """Reads the roster without joining it. No message quotes the URL, which may hold a password."""
    if not is_directory(url):
        raise BadInput("peers must be HOST:PORT,... or dns://NAME:PORT or a redis:// URL")
    if find_spec("redis") is None:
        raise BadInput("a Redis URL needs an extra: pip install 'kvpeer[redis]'")
    if namespace is None:
        raise BadInput("a directory keeps each model apart, so give --namespace; serve prints it")
    from p2p.discovery.redis_store import RedisStore

    with starting_node():
        store = RedisStore(url, lambda: namespace)
    with closing(store):
        try:
            members = store.leased(list(filter(is_address, store.sample(_ROSTER_SAMPLE))))
        except StoreError as error:
            raise PeerError(Reason.UNREACHABLE, f"cannot read {store.name}: {error}") from None
    if not members:
        raise PeerError(Reason.UNREACHABLE, f"{store.name} lists no peers under {namespace}")
    return sorted(members)
