"""Where blocks can come from. A source says what it holds, fills slots, and can be cancelled."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from p2p.interface import Cause, Discovery, Driver, Fetch, KeySpace, Probe, is_directory
from tiering.loading.gain import Tally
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
    """One model's. Lives on the driver's thread."""

    def __init__(
        self,
        driver: Driver,
        discovery: Discovery,
        space: KeySpace,
        disk: LocalSource | None,
        total: Tally,
    ) -> None:
        self._call, self._discovery, self.space, self.disk = driver.call, discovery, space, disk
        self._core = core = driver.core
        self.context = core.context
        self._has_directory = is_directory(core.context.settings.peers)
        self.policy = Policy(core.context, space.block_bytes)
        self.tally = Tally(self.policy, total)
        self.is_self, self.is_spent = core.is_self, core.is_spent
        self.is_stock = partial(core.is_stock, space)

    def probe(self, probe: Probe) -> None:
        (self._disk_for(probe) or self._core).probe(probe)

    def fetch(self, fetch: Fetch) -> None:
        (self._disk_for(fetch) or self._core).fetch(fetch)

    def cancel(self, request: Probe | Fetch, cause: Cause) -> None:
        (self._disk_for(request) or self._core).cancel(request, cause)

    def busy_at(self, request: Probe | Fetch) -> float:
        disk = self._disk_for(request)
        return disk.busy_at if disk else self._core.busy_at(request)

    def discover(self, keys: Sequence[bytes], reply: Callable[[list[str]], None]) -> None:
        """Name the peers that are worth asking about these keys."""
        listed = self.space.with_id(keys) if self._has_directory else keys
        self._discovery.candidates(listed, lambda peers: self._call(partial(reply, peers)))

    def publish(self, keys: Sequence[bytes]) -> None:
        """For a pool that is an engine's, and does not tell the directory by itself."""
        if self._has_directory:
            self._discovery.stored(self.space.with_id(keys))

    def _disk_for(self, request: Probe | Fetch) -> LocalSource | None:
        return self.disk if request.peer == DISK else None
