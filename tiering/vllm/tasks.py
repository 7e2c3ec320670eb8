"""A request's work on the driver's thread. Each task ends once, and its end is mailed back."""

import threading
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, islice

from p2p.core.reasons import Reason
from p2p.core.requests import Claim, Fetch
from tiering.admission import too_large
from tiering.fleet import Fleet
from tiering.planner import SHARES_IN_FLIGHT, share_blocks
from tiering.policy import Meter, Wager
from tiering.search import Search

Holders = Mapping[str, Container[bytes]]

# An offer is renewed this many times in a hold timeout, so that one lost notice does no harm.
RENEWALS_PER_HOLD = 3


class Task:
    is_over = False

    def start(self) -> None: ...

    def sweep(self) -> None: ...

    def cancel(self) -> None:
        self.is_over = True


class Reminder(Task):
    """Keeps a producer's offer alive while its consumer waits to be scheduled."""

    def __init__(self, fleet: Fleet, claim: Claim) -> None:
        self._fleet, self._claim = fleet, claim
        self._renew_at = 0.0

    def start(self) -> None:
        self.sweep()

    def sweep(self) -> None:
        context = self._fleet.context
        if context.clock.passed(self._renew_at):
            hold_s = context.settings.hold_timeout_s
            self._renew_at = context.now + hold_s / RENEWALS_PER_HOLD
            self._fleet.node.keep(self._claim, hold_s)


class Survey(Task):
    """Finds who holds some keys, since vLLM evicts a local block for every key that we promise."""

    def __init__(
        self,
        fleet: Fleet,
        keys: list[bytes],
        hints: Sequence[str],
        avoid: Collection[str],
        is_first: bool,
        on_end: Callable[[dict[str, set[bytes]]], None],
    ) -> None:
        self._fleet, self._keys, self._hints, self._avoid = fleet, keys, hints, avoid
        self._is_first, self._on_end = is_first, on_end

    def start(self) -> None:
        fleet, context = self._fleet, self._fleet.context
        self._started_at = context.now
        self._deadline_at = context.now + context.settings.load_timeout_s
        self._wager = Wager(context, fleet.policy, len(self._keys))
        self._search = Search(fleet, self._keys, self._deadline_at, self._review, self._avoid)
        if problem := too_large(len(self._keys), None, context.settings):
            self._end(Reason.TOO_LARGE, problem)
        else:
            self._search.start(self._hints)

    def sweep(self) -> None:
        if self._fleet.context.clock.passed(self._deadline_at):
            self._end(Reason.TIMEOUT, "no peer answered in time")
        elif self._wager.is_lost():
            self._end(Reason.TOO_SLOW, "recomputing is faster than waiting for an answer")
        else:
            self._search.sweep()

    def cancel(self) -> None:
        self._end(Reason.CANCELLED, "")

    def _review(self) -> None:
        if self._search.is_over:
            self._end(*self._search.failure)

    def _end(self, reason: Reason, detail: str) -> None:
        if self.is_over:
            return
        self.is_over = True
        holders = self._search.holders
        if self._is_first and not holders:  # Otherwise a job is the load.
            self._fleet.record_load(reason, detail, self._fleet.context.now - self._started_at)
        self._on_end({peer: set(compress(self._keys, hits)) for peer, hits in holders.items()})


@dataclass(frozen=True)
class Outcome:
    arrived: list[bytes]
    reason: Reason
    blamed: set[str]
    seconds: float
    gave_way: bool  # Its hand-off is still on offer.
    released: threading.Event  # Set once nothing more can land in the other keys' slots.


class Job(Task):
    """Fills the slots that vLLM chose, from every holder at once.

    A slot is given to one writer only. What a holder fails to send is reported as failed, and
    vLLM asks for it again with a fresh slot.
    """

    def __init__(
        self,
        fleet: Fleet,
        slots: dict[bytes, int],
        holders: Holders,
        claim: Claim | None,
        on_end: Callable[[Outcome], None],
    ) -> None:
        self._fleet, self._context = fleet, fleet.context
        self._unassigned, self._size = slots, len(slots)
        self._holders = dict(holders)
        self._claim = claim
        self._on_end = on_end
        self._running: dict[Fetch, Meter | None] = {}
        self._unreleased: set[Fetch] = set()
        self._arrived: list[bytes] = []
        self._blamed: set[str] = set()
        self._failure: tuple[Reason, str] | None = None
        self._released = threading.Event()
        self._wager: Wager | None = None
        self._gave_way = False

    def start(self) -> None:
        settings = self._context.settings
        self._started_at = self._context.now
        timeout_s = settings.handoff_timeout_s if self._claim else settings.load_timeout_s
        self._deadline_at = self._started_at + timeout_s
        if self._claim is None:
            self._wager = Wager(self._context, self._fleet.policy, self._size)
            for peer in list(self._holders):
                if objection := self._fleet.policy.objection(peer, self._size):
                    self._blame(peer, *objection)
        if problem := too_large(self._size, None, settings):
            self._blamed.update(self._holders)
            self._stop(Reason.TOO_LARGE, problem)
        self._advance()

    def sweep(self) -> None:
        if self._wager and self._holders and self._wager.is_lost():
            self._stop(Reason.TOO_SLOW, "the rest is faster to recompute")

    def cancel(self) -> None:
        self._stop(Reason.CANCELLED, "")

    def give_way(self) -> None:
        """Stop, but keep the claim. A stock producer would not serve it a second time."""
        if self._claim and not self._fleet.node.sessions.is_stock(self._claim.peer):
            self._gave_way = True
            self.cancel()

    def _stop(self, reason: Reason, detail: str) -> None:
        self._failure = self._failure or (reason, detail)
        self._holders.clear()
        for fetch in self._running:
            self._fleet.node.cancel(fetch, reason, detail)

    def _blame(self, peer: str, reason: Reason, detail: str) -> None:
        self._failure = self._failure or (reason, detail)
        self._holders.pop(peer, None)
        self._blamed.add(peer)

    def _advance(self) -> None:
        for turn in range(SHARES_IN_FLIGHT):
            for peer, held in self._holders.items():
                if sum(fetch.peer == peer for fetch in self._running) <= turn:
                    self._assign(peer, held)
        if not self._running:
            self._end()

    def _assign(self, peer: str, held: Container[bytes]) -> None:
        size = left = len(self._unassigned)
        if len(self._holders) > 1:
            size = share_blocks(self._fleet, peer, left, len(self._holders))
        if keys := list(islice(filter(held.__contains__, self._unassigned), size)):
            slots = list(map(self._unassigned.pop, keys))
            offer = self._claim.offer if self._claim else None
            fetch = Fetch(peer, keys, slots, self._deadline_at, self, offer)
            # A hand-off's pace is its producer's, and says nothing about the link.
            self._running[fetch] = None if offer else self._fleet.meter(peer)
            self._unreleased.add(fetch)
            self._fleet.node.fetch(fetch)

    def _end(self) -> None:
        self.is_over = True
        reason, detail = self._failure or (Reason.MISS, "")
        if len(self._arrived) == self._size:
            reason, detail = Reason.COMPLETE, ""
        gave_way = self._gave_way and reason is Reason.CANCELLED
        if self._claim and not gave_way:
            self._fleet.node.release(self._claim)
        if all(fetch.is_released for fetch in self._unreleased):
            self._released.set()
        seconds = self._context.now - self._started_at
        self._fleet.record_load(reason, detail, seconds)
        self._on_end(
            Outcome(self._arrived, reason, self._blamed, seconds, gave_way, self._released)
        )

    # What a fetch reports

    def arrived(self, fetch: Fetch, indexes: Sequence[int]) -> None:
        self._arrived += map(fetch.keys.__getitem__, indexes)
        for watcher in (self._running[fetch], self._wager):
            if watcher:
                watcher.arrived(len(indexes))

    def ended(self, fetch: Fetch) -> None:
        assert fetch.reason is not None
        if meter := self._running.pop(fetch):
            meter.ended(fetch.reason)
        if fetch.reason not in (Reason.COMPLETE, Reason.CANCELLED):
            self._blame(fetch.peer, fetch.reason, fetch.detail)
        self._advance()

    def released(self, fetch: Fetch) -> None:
        self._unreleased.remove(fetch)
        if self.is_over and not self._unreleased:
            self._released.set()
