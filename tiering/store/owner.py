"""Our own pool on the driver's thread: it finds blocks for peers, and admits loads and pushes."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from functools import partial

from p2p import Reason, Status
from p2p.interface import CANCELLED, TURN_KEYS, Cause, Claim, Fetch, Find, Recent, Timer
from tiering.loading.job import Job, State
from tiering.loading.request import LoadRequest, too_large
from tiering.loading.transfer import Transfer
from tiering.service import Service
from tiering.store.own_claim import OwnClaim
from tiering.store.pool import Lease, Pool

MAX_QUEUED_HANDOFFS = 1024  # The largest batch that engines run by default.

# A queued hand-off is looked at when enough slots come free. It can also come to fit by sharing
# pins with other loads, which only counting its keys again shows. That is done this often at most.
RECOUNT_S = 0.25

OfferName = tuple[str, str]  # Its producer and its id, since all of a producer's ranks use one id.


class PoolFilling:
    def __init__(self, pool: Pool, keys: list[bytes], parents: list[bytes | None]) -> None:
        self._pool, self._lease = pool, pool.lease()
        self._keys, self._parents = keys, parents
        self.slots = pool.take(self._lease, len(keys))

    def commit(self, indexes: Sequence[int]) -> None:
        keys, parents = [self._keys[i] for i in indexes], [self._parents[i] for i in indexes]
        self._pool.commit(self._lease, keys, parents, [self.slots[i] for i in indexes])

    def unpin(self) -> None:
        self._pool.unpin(self._lease)

    def give_back(self) -> None:
        self._pool.give_back(self._lease)


class PoolStore:
    """One load's view of the pool."""

    is_late = False

    def __init__(self, pool: Pool, incoming: dict[bytes, Transfer]) -> None:
        self._pool, self.incoming = pool, incoming
        self.lease: Lease = pool.lease()

    def has_spare(self, count: int) -> bool:
        return self._pool.count().unused >= count

    def pin(self, keys: Sequence[bytes]) -> list[bool]:
        return [slot is not None for slot in self._pool.pin(self.lease, keys)]

    def pin_leading(self, keys: Sequence[bytes]) -> int:
        return len(self._pool.pin_leading(self.lease, keys))

    def reserve(self, keys: list[bytes], parents: list[bytes | None]) -> PoolFilling | None:
        filling = PoolFilling(self._pool, keys, parents)
        return filling if filling.slots else None

    def ask_for_slots(self, keys: list[bytes], on_answer: Callable[[], None]) -> None:
        raise AssertionError("the pool has no slots but those that `reserve` gives")

    def load_ended(self) -> None:
        """Its pins are the caller's to release."""

    def release(self) -> bool:
        self._pool.unpin(self.lease, most=TURN_KEYS)
        return not self.lease.pinned


class OwnPoolOwner:
    def __init__(self, service: Service, pool: Pool) -> None:
        self._service, self._pool = service, pool
        self._node, self._context, self._loader = service.node, service.context, service.loader
        self._incoming: dict[bytes, Transfer] = {}
        self._pushes: dict[OfferName, list[Transfer]] = {}
        self._claimed: Counter[OfferName] = Counter()  # Claims that are queued or running.
        keep_s = self._context.settings.hold_timeout_s
        self._finished_offers: Recent[OfferName, None] = Recent(self._context.clock, keep_s)
        # A queued hand-off pins nothing, or two of them could each hold what the other needs.
        self._queued: OrderedDict[Job, None] = OrderedDict()
        self._needed: int | None = None  # The slots that the first was last found to need.
        self._is_counting = self._is_due = False
        self._recount = Timer(self._context.clock)
        self.engines: int | None = None  # Those attached, if this is a host's node.
        self._loader.release = self.release
        pool.on_room = self._room_freed

    # What the tier asks

    def new_job(self, request: LoadRequest) -> tuple[Job, Lease]:
        """Any thread may call it."""
        store = PoolStore(self._pool, self._incoming)
        return self._loader.new_job(request, store), store.lease

    def start(self, job: Job, must_queue: bool) -> None:
        claim = job.request.claim
        if not self._loader.accept(job, self._pool.num_slots, len(self._queued)):
            return
        if claim is None or not must_queue:
            job.run()
        elif self._node.is_self(claim.peer):
            OwnClaim(job, claim, self._service, self._pool).start()
        elif len(self._queued) >= MAX_QUEUED_HANDOFFS:
            job.end(Cause(Reason.OVERLOADED, f"{MAX_QUEUED_HANDOFFS} hand-offs are queued"))
        else:
            self._claimed[name := self._name(claim)] += 1
            self._queued[job] = None
            job.result.then(lambda _: self._claim_ended(job, name))
            self._admit()
            if job in self._queued:
                self._node.keep(claim)

    def release(self, claim: Claim) -> None:
        self._finished_offers.put(name := self._name(claim), None)
        self._node.release(claim)
        for push in self._pushes.get(name, ()):
            if not push.waiters:
                push.cancel(CANCELLED)

    # What the node asks

    def find(self, request: Find) -> None:
        if request.pin:
            lease = self._pool.lease()
            request.reply(self._pool.pin(lease, request.keys), partial(self._pool.unpin, lease))
        else:
            request.reply(self._pool.find(request.keys), None)

    def accept_push(self, claim: Claim, keys: list[bytes]) -> Fetch | None:
        """A push fills the cache ahead of its claim. If it is refused, the claim fetches."""
        pool, context, offer = self._pool, self._context, self._name(claim)
        is_wanted = keys and offer not in self._claimed and offer not in self._finished_offers
        if not is_wanted or self._queued or too_large(len(keys), pool.num_slots, context.settings):
            return None
        if len(set(keys)) < len(keys) or len(keys) > pool.count().available:
            return None
        filling = PoolFilling(pool, keys, [None, *keys[:-1]])
        if len(filling.slots) < len(keys):
            filling.give_back()
            return None
        sources, deadline_at = (
            self._service.sources,
            context.now + context.settings.handoff_timeout_s,
        )
        push = Transfer(
            sources, filling, self._incoming, claim.peer, keys, deadline_at, claim.offer
        )
        push.is_push = True
        self._pushes.setdefault(offer, []).append(push)
        push.on_released.append(partial(self._push_released, offer, push))
        return push.fetch

    def status(self) -> Status:
        counts, queued = self._pool.count(), len(self._queued)
        tables = {"loads": len(self._loader) - queued, "queued_handoffs": queued}
        tables |= {"incoming_blocks": len(self._incoming), "taken_slots": counts.taken}
        status = self._service.status(counts.pinned, counts.stored, tables)
        status.engines, status.evacuating = self.engines, False
        return status

    # Admission

    def _room_freed(self) -> None:
        """Any thread may call it."""
        if self._queued and not self._is_due:
            self._service.driver.call(self._admit)

    def _admit(self) -> None:
        self._is_due = False
        job = next(iter(self._queued), None)
        if job is None or job.state is not State.QUEUED or self._is_counting:
            return
        available = self._pool.count().available
        if len(job.request.distinct) <= available:
            self._run(job)
        elif self._needed is None or self._needed <= available:
            self._count(job, self._pool.changes)

    def _count(self, job: Job, changes: int, start: int = 0, needed: int = 0) -> None:
        """Find how many slots the first hand-off needs, a turn of keys at a time."""
        self._is_counting = False
        if job.state is not State.QUEUED:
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
        elif needed <= self._pool.count().available:
            self._run(job)
        else:
            self._needed = needed
            self._recount_later(job, changes)

    def _recount_later(self, job: Job, changes: int) -> None:
        def look() -> None:
            self._pool.count()  # This finds the leases that were dropped.
            if self._pool.changes == changes or self._is_counting:
                self._recount_later(job, changes)
            else:
                self._count(job, self._pool.changes)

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
