"""One fetch into the pool. It owns its slots until each is committed or given back."""

from collections.abc import Sequence
from typing import Protocol

from p2p.core.reasons import Reason
from p2p.core.requests import Fetch
from tiering.fleet import Fleet
from tiering.load import LoadState
from tiering.pool import Pool


class TransferListener(Protocol):
    def committed(self, transfer: "Transfer", keys: list[bytes]) -> None: ...
    def transfer_ended(self, transfer: "Transfer") -> None: ...
    def transfer_released(self, transfer: "Transfer") -> None: ...


class Transfer:
    def __init__(
        self,
        fleet: Fleet,
        pool: Pool,
        listener: TransferListener,
        peer: str,
        parents: dict[bytes, bytes | None],
        slots: list[int],
        deadline_at: float,
        offer: str | None,
    ) -> None:
        """`parents` has the keys to fetch, in order, each with the one before it in its prompt."""
        self._fleet, self._pool, self._listener = fleet, pool, listener
        self._parents = parents
        self.fetch = Fetch(peer, list(parents), slots, deadline_at, self, offer)
        self.loads: list[LoadState] = []  # Those that wait for it.
        self.starter: LoadState | None = None  # None for a push.
        self.is_over = False
        # A hand-off's pace is its producer's, and says nothing about the link.
        self._meter = fleet.meter(peer) if offer is None else None
        self._unfilled = set(slots)
        self._pins: list[int] = []

    def is_quiet(self) -> bool:
        context = self._fleet.context
        quiet_s = context.settings.stall_timeout_s / 3
        return self._meter is not None and context.clock.passed(self._meter.moved_at + quiet_s)

    def arrived(self, fetch: Fetch, indexes: Sequence[int]) -> None:
        keys, slots = [fetch.keys[i] for i in indexes], [fetch.slots[i] for i in indexes]
        self._unfilled.difference_update(slots)
        self._pins += self._pool.commit(keys, list(map(self._parents.__getitem__, keys)), slots)
        if self._meter:
            self._meter.arrived(len(keys))
        self._listener.committed(self, keys)

    def ended(self, fetch: Fetch) -> None:
        self.is_over = True
        if self._meter:
            self._meter.ended(fetch.reason or Reason.COMPLETE)
        self._pool.unpin(self._pins)
        if fetch.is_released:
            self._give_back()  # Before the loads plan again, since they may want these slots.
        self._listener.transfer_ended(self)

    def released(self, fetch: Fetch) -> None:
        self._give_back()
        self._listener.transfer_released(self)

    def _give_back(self) -> None:
        self._pool.give_back(list(self._unfilled))
        self._unfilled.clear()
