"""A producer's offers: blocks kept in the cache for a consumer, and whether more are coming.

An offer does no sending. Rounds pin what they send for themselves, so an offer can be released
or expire at any moment without regard to writes, and a late consumer still gets what is cached.
"""

import math
from dataclasses import dataclass, field

from p2p.core.effects import Context, Unpin
from p2p.core.reasons import Reason
from p2p.core.recent import Recent

MAX_OFFERS = 8192


@dataclass(eq=False)
class _Offer:
    expires_at: float
    opened: bool = False  # False while only the consumer has spoken of it.
    ending: Reason | None = None  # What a round is told about a block that is not there.
    unpins: list[Unpin] = field(default_factory=list)
    claims: int = 0  # Live rounds.
    finished_readers: set[int] = field(default_factory=set)
    released: bool = False


class Offers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._live: dict[str, _Offer] = {}
        self._over: Recent[str, Reason] = Recent(context.clock, 10 * self._hold_s)

    def __len__(self) -> int:
        return len(self._live)

    @property
    def _hold_s(self) -> float:
        return self._context.settings.hold_timeout_s

    def ending(self, id: str) -> Reason | None:
        """None while blocks may still come, which includes before the producer has begun."""
        offer = self._live.get(id)
        return offer.ending if offer else self._over.get(id)

    # The producer

    def open(self, id: str, will_end: bool = False) -> None:
        """If the producer is sure to end it, its hold begins only then."""
        if id not in self._live and len(self._live) >= MAX_OFFERS:
            self.expire(next(iter(self._live)))
        self._over.forget(id)
        offer = self._entry(id)
        offer.opened, offer.ending = True, None
        self._extend(offer, math.inf if will_end else self._hold_s)

    def add(self, id: str, unpin: Unpin) -> None:
        offer = self._live.get(id)
        if offer is None:
            self._context.call(unpin)
            return
        offer.unpins.append(unpin)
        self._extend(offer, self._hold_s)
        self._review(id, offer)

    def end(self, id: str, ending: Reason) -> None:
        if offer := self._live.get(id):
            if offer.expires_at == math.inf:
                offer.expires_at = self._context.now + self._hold_s
            offer.ending = offer.ending or ending
            offer.released |= ending is Reason.ABORTED
            self._review(id, offer)

    def expire(self, id: str) -> None:
        offer = self._entry(id)
        offer.released = True
        self.end(id, Reason.MISS)

    def abort_all(self) -> None:
        for id in list(self._live):
            self.end(id, Reason.ABORTED)

    # The consumer

    def keep(self, id: str, for_s: float) -> None:
        if self._may_track(id):
            self._extend(self._entry(id), for_s)

    def release(self, id: str, reader: int = 0, readers: int = 1) -> None:
        if self._may_track(id):
            offer = self._entry(id)
            self._extend(offer, self._hold_s)  # The producer may be yet to come.
            offer.finished_readers.add(reader)
            offer.released |= len(offer.finished_readers) >= readers
            self._review(id, offer)

    def claim(self, id: str) -> None:
        self._entry(id).claims += 1

    def unclaim(self, id: str) -> None:
        offer = self._live[id]
        offer.claims -= 1
        if offer.opened:
            self._extend(offer, self._hold_s)
        self._review(id, offer)

    def sweep(self) -> None:
        self._over.sweep()
        for id, offer in list(self._live.items()):
            if offer.claims or not self._context.clock.passed(offer.expires_at):
                continue
            if offer.opened:
                self._context.counts["offers_expired"] += not offer.released
                self.expire(id)
            else:
                del self._live[id]

    def _may_track(self, id: str) -> bool:
        return id in self._live or (id not in self._over and len(self._live) < MAX_OFFERS)

    def _entry(self, id: str) -> _Offer:
        if id not in self._live:
            ending = self._over.get(id)
            self._live[id] = _Offer(self._context.now, ending=ending, released=ending is not None)
        return self._live[id]

    def _extend(self, offer: _Offer, for_s: float) -> None:
        offer.expires_at = max(offer.expires_at, self._context.now + for_s)

    def _review(self, id: str, offer: _Offer) -> None:
        if not offer.released or offer.claims:
            return
        while offer.unpins:
            self._context.call(offer.unpins.pop())
        if offer.ending:
            del self._live[id]
            self._over.put(id, offer.ending)
