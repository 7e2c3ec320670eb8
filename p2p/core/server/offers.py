"""A producer's offers: blocks kept in the cache for a consumer, and whether more are coming.

An offer does no sending. Rounds pin what they send for themselves, so an offer can be released
or expire at any moment without regard to writes, and a late consumer still gets what is cached.

Several producers may open one id, as the prompts of one batched request do. Their offer ends with
the last of them, and is kept until it has been released once for each.
"""

import math
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from p2p.core.clock import Timer
from p2p.core.effects import Context, Unpin
from p2p.core.reasons import Reason
from p2p.core.recent import Recent
from p2p.core.session.session import Session
from p2p.core.tenants import plain_id

MAX_OFFERS = 8192  # Twice the loads that a consumer runs. Past it, the oldest unclaimed one goes.
HOLDS_REMEMBERED = 10  # How long an offer's end is known, so that a late claim does not wait.


class Claimant(Protocol):
    """A live round, or a consumer that shares this node's pool and so has no session."""

    @property
    def session(self) -> Session | None: ...

    def offered(self, keys: list[bytes] | None) -> None: ...

    def renamed(self, id: str) -> None:
        """Its stock consumer knew only the plain id. It now claims this one."""


@dataclass(eq=False)
class _Offer:
    expires_at: float
    timer: Timer
    opened: int = 0  # By how many producers. 0 while only the consumer has spoken of it.
    producing: int = 0  # Those that have neither sealed nor aborted.
    promised: int = 0  # Ends that are sure to come.
    sealed: int = 0
    ending: Reason | None = None  # What a round is told about a block that is not there.
    unpins: list[Unpin] = field(default_factory=list)
    claimants: dict[Claimant, None] = field(default_factory=dict)
    releases: Counter[int] = field(default_factory=Counter)  # By reader.
    readers: int = 1
    given_up: bool = False  # It was aborted, or has expired.

    @property
    def released(self) -> bool:
        finished = sum(count >= self.opened for count in self.releases.values())
        return self.given_up or finished >= self.readers


class Offers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._live: dict[str, _Offer] = {}
        self._unclaimed: OrderedDict[str, None] = OrderedDict()
        self._over: Recent[str, Reason] = Recent(context.clock, HOLDS_REMEMBERED * self._hold_s)
        self._by_plain_id: Recent[str, str] = Recent(context.clock, HOLDS_REMEMBERED * self._hold_s)

    def __len__(self) -> int:
        return len(self._live)

    @property
    def _hold_s(self) -> float:
        return self._context.settings.hold_timeout_s

    def ending(self, id: str) -> Reason | None:
        """None while blocks may still come, which includes before the producer has begun."""
        offer = self._live.get(id)
        return offer.ending if offer else self._over.get(id)

    def meant_by_stock(self, id: str) -> str:
        return self._by_plain_id.get(id) or id

    def claimed_by(self, id: str) -> list[Session]:
        claimants = self._live[id].claimants if id in self._live else ()
        return [claimant.session for claimant in claimants if claimant.session]

    # The producer

    def open(self, id: str, will_end: bool = False) -> None:
        """If the producer is sure to end it, its hold begins only then."""
        if id not in self._live and len(self._live) >= MAX_OFFERS and self._unclaimed:
            self._give_up(next(iter(self._unclaimed)), Reason.MISS)
        self._over.forget(id)
        offer = self._entry(id)
        offer.ending, offer.given_up = None, False
        offer.opened += 1
        offer.producing += 1
        offer.promised += will_end
        self._extend(offer, math.inf if will_end else self._hold_s)
        self._review(id, offer)
        if (plain := plain_id(id)) != id:
            self._by_plain_id.put(plain, id)
            self._take_stock_claimants(id, plain)
        else:
            self._by_plain_id.forget(id)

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
        """One producer has sealed it, with MISS, or has aborted. Call it once for each `open`."""
        offer = self._live.get(id)
        if offer is None or not offer.producing:
            return
        offer.producing -= 1
        offer.sealed += ending is not Reason.ABORTED
        # Nothing says which producer this is. In doubt the hold begins, so that it cannot be stuck.
        offer.promised = max(offer.promised - 1, 0)
        if not offer.promised and offer.expires_at == math.inf:
            offer.expires_at = self._context.now + self._hold_s
        self._count_producers(id, offer)

    def withdraw(self, id: str) -> None:
        """A producer that had sealed it gives up after all."""
        if (offer := self._live.get(id)) and offer.sealed:
            offer.sealed -= 1
            self._count_producers(id, offer)

    def abort_all(self) -> None:
        for id in list(self._live):
            self._give_up(id, Reason.ABORTED)

    # The consumer

    def keep(self, id: str, for_s: float) -> None:
        if self._may_track(id):
            self._extend(offer := self._entry(id), for_s)
            self._review(id, offer)

    def release(self, id: str, reader: int = 0, readers: int = 1) -> None:
        if self._may_track(id):
            offer = self._entry(id)
            self._extend(offer, self._hold_s)  # The producer may be yet to come.
            offer.releases[reader] += 1
            offer.readers = readers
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

    def _take_stock_claimants(self, id: str, plain: str) -> None:
        early = self._live.get(plain)
        for claimant in list(early.claimants) if early and not early.opened else ():
            if claimant.session and claimant.session.is_stock:
                self.unclaim(plain, claimant)
                self.claim(id, claimant)
                claimant.renamed(id)

    def _time_out(self, id: str, offer: _Offer) -> None:
        if offer.opened:
            self._context.counts["offers_expired"] += not offer.released
            self._give_up(id, Reason.MISS)
        else:
            self._drop(id)

    def _count_producers(self, id: str, offer: _Offer) -> None:
        if offer.producing:
            self._review(id, offer)
        elif offer.sealed:
            self._finish(id, offer, Reason.MISS)
        else:
            self._give_up(id, Reason.ABORTED)

    def _give_up(self, id: str, ending: Reason) -> None:
        if offer := self._live.get(id):
            offer.given_up = True
            offer.producing = offer.promised = offer.sealed = 0
            offer.expires_at = min(offer.expires_at, self._context.now + self._hold_s)
            self._finish(id, offer, ending)

    def _finish(self, id: str, offer: _Offer, ending: Reason) -> None:
        offer.ending = offer.ending or ending
        self._review(id, offer)
        for claimant in list(offer.claimants):
            claimant.offered(None)

    def _drop(self, id: str) -> None:
        self._live.pop(id).timer.cancel()
        self._unclaimed.pop(id, None)

    def _may_track(self, id: str) -> bool:
        return id in self._live or (id not in self._over and len(self._live) < MAX_OFFERS)

    def _entry(self, id: str) -> _Offer:
        if id not in self._live:
            ending = self._over.get(id)
            now, timer = self._context.now, Timer(self._context.clock)
            self._live[id] = _Offer(now, timer, ending=ending, given_up=ending is not None)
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
