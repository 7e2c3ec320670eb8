"""Our own pool on the driver's thread: it finds blocks for peers, and admits loads and pushes."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence
from functools import partial

from p2p import Reason, Status
from p2p.interface import (
    CANCELLED,
    MISS,
    NO_ROOM,
    TURN_KEYS,
    Cause,
    Claim,
    Entry,
    Fetch,
    Find,
    Recent,
    Timer,
)
from tiering.loading.job import Job, State
from tiering.loading.request import LoadRequest, Purpose, too_large
from tiering.loading.sources import DISK
from tiering.loading.transfer import Transfer
from tiering.results import LoadResult
from tiering.service import Service
from tiering.store.disk_source import DiskSource
from tiering.store.own_claim import OwnClaim
from tiering.store.pool_store import PoolFilling, PoolStore, ValuedStore
from tiering.store.shelf import Lease
from tiering.store.storage import Storage

MAX_QUEUED_HANDOFFS = 1024  # The largest batch that engines run by default.

# A queued hand-off is looked at when enough slots come free. It can also come to fit by sharing
# pins with other loads, which only counting its keys again shows. That is done this often at most.
RECOUNT_S = 0.25

OfferName = tuple[str, str]  # Its producer and its id, since all of a producer's ranks use one id.


class OwnPoolOwner:
    def __init__(self, service: Service, storage: Storage) -> None:
        self._service, self._storage, self._disk = service, storage, storage.disk
        self._pool = pool = storage.pool
        self.sums: array[int] | None = pool.sums
        self._reads = DiskSource(service.driver, storage.disk) if storage.disk else None
        service.sources.disk = self._reads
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

    def copy_in(
        self, entries: Sequence[Entry], peer: str, timeout_s: float, spares_newer: bool
    ) -> Job:
        """Any thread may call it."""
        keys, now = tuple(entry.key for entry in entries), self._service.driver.now()
        request = LoadRequest(keys, now, timeout_s, hints=[peer], purpose=Purpose.COPY)
        request.is_background = True
        by_key = dict(zip(keys, entries, strict=True))
        store = ValuedStore(self._pool, self._incoming, by_key, spares_newer)
        return self._loader.new_job(request, store)

    def turn_away(self, keys: list[bytes]) -> None:
        """End the transfers that are bringing any of these."""
        for transfer in dict.fromkeys(filter(None, map(self._incoming.get, keys))):
            transfer.cancel(MISS)

    def close(self) -> None:
        """Once the driver has stopped."""
        self._storage.close(is_being_read=bool(self._reads and not self._reads.close()))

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
        keys, lease = request.keys, self._pool.lease(request.is_use) if request.pin else None
        slots = self._pool.pin(lease, keys) if lease else self._pool.find(keys)
        if self._disk and None in slots:
            on_disk = zip(slots, self._disk.holds(keys), strict=True)
            slots = [NO_ROOM if slot is None and is_held else slot for slot, is_held in on_disk]
        if lease is None:  # Only presence counts.
            request.reply([0 if slot == NO_ROOM else slot for slot in slots], None)
        elif self._disk and NO_ROOM in slots:
            self._lend_from_disk(request, lease, slots)
        else:
            request.reply(slots, partial(self._pool.unpin, lease))

    def recheck(self, keys: list[bytes]) -> None:
        self._storage.recheck(keys)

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
        push.on_released += (partial(self._push_released, offer, push),)
        return push.fetch

    def status(self) -> Status:
        counts, queued = self._pool.count(), len(self._queued)
        tables = {"loads": len(self._loader) - queued, "queued_handoffs": queued}
        tables |= {"incoming_blocks": len(self._incoming), "taken_slots": counts.taken}
        status = self._service.status(counts.pinned, counts.stored, tables)
        status.engines = self.engines
        if rotten := self._storage.rotten:
            status.counts["rotten_blocks"] = rotten
        if self._disk and self._reads:
            status.disk, speed = self._disk.status(), self._context.health.get(DISK)
            status.disk.bytes_per_s = speed.bytes_per_s if speed else None
            status.tables["disk_fetches"] = self._reads.fetches
        return status

    def _lend_from_disk(self, request: Find, lease: Lease, slots: list[int | None]) -> None:
        """Peers are written to from the pool, so the blocks are first loaded like any others."""
        assert self._disk is not None
        keys, context = request.keys, self._context
        places = [at for at, slot in enumerate(slots) if slot == NO_ROOM]
        with self._disk.shelf.glimpse([keys[at] for at in places]) as seen:
            entries = {entry.key: entry for entry in seen.entries}
        load = LoadRequest(tuple(entries), context.now, context.settings.load_timeout_s)
        load.purpose, load.is_background = Purpose.LENDING, not request.is_use
        job = self._loader.new_job(load, ValuedStore(self._pool, self._incoming, entries, False))

        def lend(result: LoadResult) -> None:
            absent = NO_ROOM if result.reason is Reason.NO_SPACE else None
            found = self._pool.pin(lease, [keys[at] for at in places])
            for at, slot in zip(places, found, strict=True):
                slots[at] = absent if slot is None else slot
            job.let_go()
            request.reply(slots, partial(self._pool.unpin, lease))

        job.result.then(lend)
        if self._loader.accept(job, None):
            job.run()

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
