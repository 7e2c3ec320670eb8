"""One model's hand-offs wait here for room, in order. It lives on the driver's thread."""

from collections import Counter, OrderedDict
from functools import partial

from p2p import Reason
from p2p.interface import CANCELLED, TURN_KEYS, Cause, Claim, Fetch, Recent, Timer
from tiering.loading.job import Job, JobState
from tiering.loading.request import too_large
from tiering.loading.sources import Sources
from tiering.loading.transfer import Transfer
from tiering.node.filling import PoolFilling
from tiering.node.local_claim import LocalClaim
from tiering.node.peering import Peering
from tiering.store.pool import Pool

MAX_QUEUED_HANDOFFS = 1024  # The largest batch that engines run by default.

# A queued hand-off is looked at when enough slots come free. It can also come to fit by sharing
# pins with other loads, which only counting its keys again shows. That is done this often at most.
RECOUNT_S = 0.25

OfferName = tuple[str, str]  # Its producer and its id, since all of a producer's ranks use one id.
Waiting = dict["HandoffQueue", None]  # Those of a node's queues that are not empty.


class HandoffQueue:
    def __init__(
        self,
        peering: Peering,
        sources: Sources,
        pool: Pool,
        incoming: dict[bytes, Transfer],
        waiting: Waiting,
    ) -> None:
        self._peering, self._context, self._sources = peering, peering.context, sources
        self._pool, self._model = pool, sources.space.prefix
        self._incoming, self._waiting = incoming, waiting
        self._pushes: dict[OfferName, list[Transfer]] = {}
        self._claimed: Counter[OfferName] = Counter()  # Claims that are queued or running.
        keep_s = self._context.settings.hold_timeout_s
        self._finished_offers: Recent[OfferName, None] = Recent(self._context.clock, keep_s)
        # A queued hand-off pins nothing, or two of them could each hold what the other needs.
        self._queued: OrderedDict[Job, None] = OrderedDict()
        self._needed: int | None = None  # The slots that the first was last found to need.
        self._is_counting = self._is_due = False
        self._recount = Timer(self._context.clock)

    def __len__(self) -> int:
        return len(self._queued)

    def join(self, job: Job, claim: Claim) -> None:
        core = self._peering.core
        if core.is_self(claim.peer):
            LocalClaim(job, claim, self._peering, self._pool).start()
        elif len(self._queued) >= MAX_QUEUED_HANDOFFS:
            job.end(Cause(Reason.OVERLOADED, f"{MAX_QUEUED_HANDOFFS} hand-offs are queued"))
        else:
            self._claimed[name := self._name(claim)] += 1
            self._queued[job] = self._waiting[self] = None
            job.result.then(lambda _: self._claim_ended(job, name))
            self._admit()
            if job in self._queued:
                core.keep(claim)

    def finish(self, claim: Claim) -> None:
        """Nobody wants that offer any more, so it may not be pushed."""
        self._finished_offers.put(name := self._name(claim), None)
        for push in self._pushes.get(name, ()):
            if not push.waiters:
                push.cancel(CANCELLED)

    def accept_push(self, claim: Claim, keys: list[bytes]) -> Fetch | None:
        """A push fills the cache ahead of its claim. If it is refused, the claim fetches."""
        pool, context, offer = self._pool, self._context, self._name(claim)
        is_wanted = keys and offer not in self._claimed and offer not in self._finished_offers
        if not is_wanted or self._queued or too_large(len(keys), pool.num_slots, context.settings):
            return None
        if len(set(keys)) < len(keys) or len(keys) > pool.available_to(self._model):
            return None
        filling = PoolFilling(pool, pool.lease(True, self._model), keys, [None, *keys[:-1]])
        if len(filling.slots) < len(keys):
            filling.give_back()
            return None
        deadline_at = context.now + context.settings.handoff_timeout_s
        push = Transfer(
            self._sources, filling, self._incoming, claim.peer, keys, deadline_at, claim.offer
        )
        push.is_push = True
        self._pushes.setdefault(offer, []).append(push)
        push.on_released += (partial(self._push_released, offer, push),)
        return push.fetch

    def room_freed(self) -> None:
        """Any thread may call it."""
        if not self._is_due:
            self._peering.driver.call(self._admit)

    def _admit(self) -> None:
        self._is_due = False
        job = next(iter(self._queued), None)
        if job is None or job.state is not JobState.QUEUED or self._is_counting:
            return
        available = self._pool.available_to(self._model)
        if len(job.request.distinct) <= available:
            self._run(job)
        elif self._needed is None or self._needed <= available:
            self._count(job, self._pool.shared.changes)

    def _count(self, job: Job, changes: int, start: int = 0, needed: int = 0) -> None:
        """Find how many slots the first hand-off needs, a turn of keys at a time."""
        self._is_counting = False
        if job.state is not JobState.QUEUED:
            self._admit()
            return
        assert job.request.claim is not None
        keys = job.request.distinct[start : start + TURN_KEYS]
        if pushes := self._pushes.get(self._name(job.request.claim)):
            keys = tuple(key for key in keys if self._incoming.get(key) not in pushes)
        needed += self._pool.count_unpinned(keys)
        if start + TURN_KEYS < len(job.request.distinct):
            self._is_counting = True
            self._context.soon(self._count, job, changes, start + TURN_KEYS, needed)
        elif needed <= self._pool.available_to(self._model):
            self._run(job)
        else:
            self._needed = needed
            self._recount_later(job, changes)

    def _recount_later(self, job: Job, changes: int) -> None:
        def look() -> None:
            self._pool.count()  # This finds the leases that were dropped.
            if self._pool.shared.changes == changes or self._is_counting:
                self._recount_later(job, changes)
            else:
                self._count(job, self._pool.shared.changes)

        self._recount.set_in(RECOUNT_S * -(-len(job.request.distinct) // (4 * TURN_KEYS)), look)

    def _run(self, job: Job) -> None:
        self._dequeue(job)
        job.run()

    def _dequeue(self, job: Job) -> None:
        if job is next(iter(self._queued), None):
            self._needed, self._is_due = None, True
            self._recount.cancel()
            self._context.soon(self._admit)
        self._queued.pop(job, None)
        if not self._queued:
            self._waiting.pop(self, None)

    def _name(self, claim: Claim) -> OfferName:
        return self._context.health.of(claim.peer).address, claim.offer

    def _claim_ended(self, job: Job, offer: OfferName) -> None:
        self._dequeue(job)
        self._claimed[offer] -= 1
        if not self._claimed[offer]:
            del self._claimed[offer]

    def _push_released(self, offer: OfferName, push: Transfer) -> None:
        self._pushes[offer].remove(push)
        if not self._pushes[offer]:
            del self._pushes[offer]
