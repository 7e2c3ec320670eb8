"""A producer's offers: blocks kept in the cache for a consumer, and whether more are coming.

An offer does no sending. Rounds pin what they send for themselves, so an offer can be released
or expire at any moment without regard to writes, and a late consumer still gets what is cached.
"""

import math
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from p2p.core.clock import Timer
from p2p.core.effects import Context, Unpin
from p2p.core.reasons import Reason
from p2p.core.recent import Recent
from p2p.core.session.session import Session

MAX_OFFERS = 8192  # Twice the loads that a consumer runs. Past it, the oldest unclaimed one goes.
HOLDS_REMEMBERED = 10  # How long an offer's end is known, so that a late claim does not wait.


class Claimant(Protocol):
    """A live round, or a consumer that shares this node's pool and so has no session."""

    @property
    def session(self) -> Session | None: ...

    def offered(self, keys: list[bytes] | None) -> None: ...


@dataclass(eq=False)
class _Offer:
    expires_at: float
    timer: Timer
    opened: bool = False  # False while only the consumer has spoken of it.
    ending: Reason | None = None  # What a round is told about a block that is not there.
    unpins: list[Unpin] = field(default_factory=list)
    claimants: dict[Claimant, None] = field(default_factory=dict)
    finished_readers: set[int] = field(default_factory=set)
    released: bool = False


class Offers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._live: dict[str, _Offer] = {}
        self._unclaimed: OrderedDict[str, None] = OrderedDict()
        self._over: Recent[str, Reason] = Recent(context.clock, HOLDS_REMEMBERED * self._hold_s)

    def __len__(self) -> int:
        return len(self._live)

    @property
    def _hold_s(self) -> float:
        return self._context.settings.hold_timeout_s

    def ending(self, id: str) -> Reason | None:
        """None while blocks may still come, which includes before the producer has begun."""
        offer = self._live.get(id)
        return offer.ending if offer else self._over.get(id)

    def claimed_by(self, id: str) -> list[Session]:
        claimants = self._live[id].claimants if id in self._live else ()
        return [claimant.session for claimant in claimants if claimant.session]

    # The producer

    def open(self, id: str, will_end: bool = False) -> None:
        """If the producer is sure to end it, its hold begins only then."""
        if id not in self._live and len(self._live) >= MAX_OFFERS and self._unclaimed:
            self._expire(next(iter(self._unclaimed)))
        self._over.forget(id)
        offer = self._entry(id)
        offer.opened, offer.ending = True, None
        self._extend(offer, math.inf if will_end else self._hold_s)
        self._review(id, offer)

    def add(self, id: str, keys: list[bytes], unpin: Unpin) -> None:
        """`keys` are in the pool, and stay there until `unpin` is called."""
        offer = self._live.get(id)
        if offer is None:
            self._context.call(unpin)
            return
        offer.unpins.append(unpin)
        self._extend(offer, self._hold_s)
        self._review(id, offer)
        for claimant in list(offer.claimants):
            claimant.offered(keys)

    def end(self, id: str, ending: Reason) -> None:
        if offer := self._live.get(id):
            if offer.expires_at == math.inf:
                offer.expires_at = self._context.now + self._hold_s
            offer.ending = offer.ending or ending
            offer.released |= ending is Reason.ABORTED
            self._review(id, offer)
            for claimant in list(offer.claimants):
                claimant.offered(None)

    def abort_all(self) -> None:
        for id in list(self._live):
            self.end(id, Reason.ABORTED)

    # The consumer

    def keep(self, id: str, for_s: float) -> None:
        if self._may_track(id):
            self._extend(offer := self._entry(id), for_s)
            self._review(id, offer)

    def release(self, id: str, reader: int = 0, readers: int = 1) -> None:
        if self._may_track(id):
            offer = self._entry(id)
            self._extend(offer, self._hold_s)  # The producer may be yet to come.
            offer.finished_readers.add(reader)
            offer.released |= len(offer.finished_readers) >= readers
            self._review(id, offer)

    def claim(self, id: str, claimant: Claimant) -> None:
        offer = self._entry(id)
        offer.claimants[claimant] = None
        offer.timer.cancel()
        self._unclaimed.pop(id, None)

    def unclaim(self, id: str, claimant: Claimant) -> None:
        offer = self._live[id]
        del offer.claimants[claimant]
        if offer.opened:
            self._extend(offer, self._hold_s)
        self._review(id, offer)

    def _time_out(self, id: str, offer: _Offer) -> None:
        if offer.opened:
            self._context.counts["offers_expired"] += not offer.released
            self._expire(id)
        else:
            self._drop(id)

    def _expire(self, id: str) -> None:
        self._live[id].released = True
        self.end(id, Reason.MISS)

    def _drop(self, id: str) -> None:
        self._live.pop(id).timer.cancel()
        self._unclaimed.pop(id, None)

    def _may_track(self, id: str) -> bool:
        return id in self._live or (id not in self._over and len(self._live) < MAX_OFFERS)

    def _entry(self, id: str) -> _Offer:
        if id not in self._live:
            ending = self._over.get(id)
            now, timer = self._context.now, Timer(self._context.clock)
            self._live[id] = _Offer(now, timer, ending=ending, released=ending is not None)
        return self._live[id]

    def _extend(self, offer: _Offer, for_s: float) -> None:
        offer.expires_at = max(offer.expires_at, self._context.now + for_s)

    def _review(self, id: str, offer: _Offer) -> None:
        if offer.claimants:
            return
        while offer.released and offer.unpins:
            self._context.soon(offer.unpins.pop())
        if offer.released and offer.ending:
            self._drop(id)
            self._over.put(id, offer.ending)
        else:
            self._unclaimed[id] = None
            offer.timer.set(offer.expires_at, partial(self._time_out, id, offer))
