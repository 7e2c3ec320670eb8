"""Where blocks can come from. A source says what it holds, fills slots, and can be cancelled."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from p2p.interface import Cause, Discovery, Driver, Fetch, Probe
from tiering.loading.policy import Policy

DISK = "the disk"  # A peer is named by its address, which this cannot be.


class LocalSource(Protocol):
    busy_at: float

    @property
    def is_usable(self) -> bool: ...

    def probe(self, probe: Probe) -> None: ...

    def fetch(self, fetch: Fetch) -> None: ...

    def cancel(self, request: Probe | Fetch, cause: Cause) -> None: ...


class Sources:
    """Lives on the driver's thread."""

    def __init__(self, driver: Driver, discovery: Discovery) -> None:
        self._call, self._discovery = driver.call, discovery
        self._node = node = driver.node
        self.context = node.context
        self.policy = Policy(node.context)
        self.disk: LocalSource | None = None
        self.is_self, self.is_stock, self.is_spent = node.is_self, node.is_stock, node.is_spent

    def probe(self, probe: Probe) -> None:
        (self._disk_for(probe) or self._node).probe(probe)

    def fetch(self, fetch: Fetch) -> None:
        (self._disk_for(fetch) or self._node).fetch(fetch)

    def cancel(self, request: Probe | Fetch, cause: Cause) -> None:
        (self._disk_for(request) or self._node).cancel(request, cause)

    def busy_at(self, request: Probe | Fetch) -> float:
        disk = self._disk_for(request)
        return disk.busy_at if disk else self._node.busy_at(request)

    def discover(self, keys: Sequence[bytes], reply: Callable[[list[str]], None]) -> None:
        """Name the peers that are worth asking about these keys."""
        self._discovery.candidates(keys, lambda peers: self._call(partial(reply, peers)))

    def _disk_for(self, request: Probe | Fetch) -> LocalSource | None:
        return self.disk if request.peer == DISK else None
