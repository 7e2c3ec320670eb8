"""One model on a node. On the driver's thread it finds blocks for peers, and starts loads."""

from array import array
from collections.abc import Sequence
from functools import partial

from p2p import Layout, Reason
from p2p.interface import (
    ID_BYTES,
    MISS,
    NO_ROOM,
    Claim,
    Entry,
    Fetch,
    Find,
    KeySpace,
    ModelStatus,
    PinStatus,
)
from tiering.loading.job import Job
from tiering.loading.request import LoadRequest, Purpose
from tiering.loading.sink import Sink
from tiering.loading.transfer import Transfer
from tiering.node.filling import CopySink
from tiering.node.handoffs import HandoffQueue, Waiting
from tiering.node.peering import Peering
from tiering.results import LoadResult
from tiering.store.disk.source import DiskSource
from tiering.store.slots import Lease
from tiering.store.storage import Storage


class ModelCache:
    """Its keys all begin with its `id`."""

    def __init__(
        self,
        peering: Peering,
        layout: Layout,
        storage: Storage,
        reads: DiskSource | None,
        waiting: Waiting,
    ) -> None:
        self.peering, self.storage, self.pool = peering, storage, storage.pool
        self.layout, self.id = layout, layout.id  # Only the layout's labels may change.
        self.sums: array[int] | None = self.pool.sums
        self.space = KeySpace(self, layout.block_bytes, self.pool.num_slots, self.id)
        self.sources = peering.sources_for(self.space, reads)
        self.incoming: dict[bytes, Transfer] = {}
        self.handoffs = HandoffQueue(peering, self.sources, self.pool, self.incoming, waiting)
        self.engines = 0
        self.users = 0  # Its engines, and the copies that are filling it.
        self._waiting = waiting

    def status(self) -> ModelStatus:
        layout, counts = self.layout, self.storage.count(self.id)
        gain = self.sources.tally.gain()
        pins = [PinStatus(key[ID_BYTES:].hex(), n) for key, n in self.storage.pins(self.id)]
        return ModelStatus(
            layout.short_id, layout.model_name, layout, self.engines, *counts, gain, pins
        )

    # Loads

    def new_job(self, request: LoadRequest, sink: Sink) -> Job:
        """Any thread may call it."""
        return self.peering.loader.new_job(self.sources, request, sink)

    def new_copy(
        self, entries: Sequence[Entry], peer: str, timeout_s: float, spares_newer: bool
    ) -> Job:
        """Any thread may call it."""
        keys, now = tuple(entry.key for entry in entries), self.peering.driver.now()
        request = LoadRequest(keys, now, timeout_s, hints=[peer], purpose=Purpose.COPY)
        request.is_background = True
        by_key = dict(zip(keys, entries, strict=True))
        sink = CopySink(self.pool, self.id, self.incoming, by_key, spares_newer)
        return self.new_job(request, sink)

    def start(self, job: Job, must_queue: bool = False) -> None:
        if claim := job.request.claim:
            job.result.then(lambda _: self.handoffs.finish(claim))
        most = self.pool.num_slots if claim else None  # A pull is of use as far as it fits.
        if not self.peering.loader.accept(job, most, sum(map(len, self._waiting))):
            return
        if claim and must_queue:
            self.handoffs.join(job, claim)
        else:
            job.run()

    def turn_away(self, keys: list[bytes]) -> None:
        """End the transfers that are bringing any of these."""
        for transfer in dict.fromkeys(filter(None, map(self.incoming.get, keys))):
            transfer.cancel(MISS)

    # What peers ask

    def find(self, request: Find) -> None:
        pool, disk, keys = self.pool, self.storage.disk, request.keys
        lease = pool.lease(request.is_use, self.id) if request.pin else None
        slots = pool.pin(lease, keys) if lease else pool.find(keys)
        if disk and None in slots:
            on_disk = zip(slots, disk.holds(keys), strict=True)
            slots = [NO_ROOM if slot is None and is_held else slot for slot, is_held in on_disk]
        if lease is None:  # Only presence counts.
            request.reply([0 if slot == NO_ROOM else slot for slot in slots], None)
        elif disk and NO_ROOM in slots:
            self._lend_from_disk(request, lease, slots)
        else:
            request.reply(slots, partial(pool.unpin, lease))

    def recheck(self, keys: list[bytes]) -> None:
        self.storage.recheck(keys)

    def origins(self, slots: Sequence[int]) -> bytes:
        return self.pool.origins(slots)

    def set_origins(self, slots: Sequence[int], origins: bytes) -> None:
        self.pool.set_origins(slots, origins)

    def accept_push(self, claim: Claim, keys: list[bytes]) -> Fetch | None:
        return self.handoffs.accept_push(claim, keys)

    def _lend_from_disk(self, request: Find, lease: Lease, slots: list[int | None]) -> None:
        """Peers are written to from the pool, so the blocks are first loaded like any others."""
        assert self.storage.disk is not None
        keys, context = request.keys, self.peering.context
        places = [at for at, slot in enumerate(slots) if slot == NO_ROOM]
        entries = {
            e.key: e for e in self.storage.disk.table.entries_of([keys[at] for at in places])
        }
        load = LoadRequest(tuple(entries), context.now, context.settings.load_timeout_s)
        load.purpose, load.is_background = Purpose.FOR_PEER, not request.is_use
        job = self.new_job(load, CopySink(self.pool, self.id, self.incoming, entries, False))

        def lend(result: LoadResult) -> None:
            absent = NO_ROOM if result.reason is Reason.NO_SPACE else None
            found = self.pool.pin(lease, [keys[at] for at in places])
            for at, slot in zip(places, found, strict=True):
                slots[at] = absent if slot is None else slot
            job.let_go()
            request.reply(slots, partial(self.pool.unpin, lease))

        job.result.then(lend)
        if self.peering.loader.accept(job, None):
            job.run()
