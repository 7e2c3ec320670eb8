"""One fetch into a sink, which any number of loads may wait for."""

from collections.abc import Callable, Sequence
from typing import Protocol

from p2p import Reason
from p2p.interface import COMPLETE, Cause, Fetch
from tiering.loading.sources import Sources

# A transfer is *quiet* after this share of a stall timeout. Loads with other holders then leave it.
QUIET_STALLS = 1 / 3
# The first fetch from a peer also connects, and may take this many stall timeouts more.
CONNECTING_STALLS = 2

_TOO_OLD = Cause(Reason.MISS, "the blocks are older than max_age_s, or of unknown age")


class Filling(Protocol):
    """Reserved slots, one for each of some keys."""

    slots: list[int]

    def commit(self, indexes: Sequence[int]) -> bool:
        """These are filled, and stay in the sink until `unpin`. False if some were too old."""

    def unpin(self) -> None: ...

    def give_back(self) -> None:
        """Nothing can land in the others any more."""


class WaitingLoad(Protocol):
    def wake(self) -> None: ...


class Transfer:
    """It is listed in `incoming` under each of its keys until it ends."""

    def __init__(
        self,
        sources: Sources,
        filling: Filling,
        incoming: dict[bytes, "Transfer"],
        peer: str,
        keys: list[bytes],
        deadline_at: float,
        offer: str | None,
        is_background: bool = False,
    ) -> None:
        self._sources, self._filling, self._incoming = sources, filling, incoming
        self.fetch = Fetch(
            sources.space, peer, keys, filling.slots, deadline_at, self, offer, is_background
        )
        self.cause: Cause | None = None  # Set when it has ended.
        self.is_push = self.is_released = self._had_old_blocks = False
        self.arrivals = 0
        self.waiters: dict[WaitingLoad, None] = {}
        self.on_released: tuple[Callable[[], None], ...] = ()
        self._moved_at = sources.context.awake.now
        incoming.update(dict.fromkeys(keys, self))

    @property
    def quiet_at(self) -> float:
        return self._moved_at + QUIET_STALLS * self._sources.context.settings.stall_timeout_s

    @property
    def busy_at(self) -> float:
        context, busy_at = self._sources.context, self._sources.busy_at(self.fetch)
        peer = context.health.get(self.fetch.peer)
        if self.arrivals or (peer and peer.is_warm):
            return busy_at
        return max(busy_at, self._moved_at + CONNECTING_STALLS * context.settings.stall_timeout_s)

    def leave(self, waiter: WaitingLoad, cause: Cause) -> None:
        del self.waiters[waiter]
        if self.waiters:
            return
        if self.cause:
            self._filling.unpin()
        else:
            self.cancel(cause)

    def cancel(self, cause: Cause) -> None:
        self._unlist()
        self._sources.cancel(self.fetch, cause)

    # What the fetch reports

    def arrived(self, indexes: Sequence[int]) -> None:
        self._had_old_blocks |= not self._filling.commit(indexes)
        self.arrivals += len(indexes)
        self._moved_at = self._sources.context.awake.now
        for waiter in self.waiters:
            waiter.wake()

    def ended(self, cause: Cause) -> None:
        self.cause = _TOO_OLD if self._had_old_blocks and cause is COMPLETE else cause
        self._unlist()
        if not self.waiters:
            self._filling.unpin()
        for waiter in self.waiters:
            waiter.wake()

    def released(self) -> None:
        self.is_released = True
        del self.fetch.listener  # Or the two would keep each other until a full collection.
        self._filling.give_back()
        callbacks, self.on_released = self.on_released, ()
        for callback in callbacks:
            callback()

    def _unlist(self) -> None:
        incoming = self._incoming
        for key in self.fetch.keys:
            if incoming.get(key) is self:
                del incoming[key]
