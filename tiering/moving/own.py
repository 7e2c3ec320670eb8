"""Our own pool and disk, as an `AdminServer` lists, fills and evicts them."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from p2p import Layout, Reason
from p2p.interface import MAX_ENTRIES, AdminReply, Entry, Evict, Fill
from tiering.moving.admin import refusal
from tiering.results import LoadResult
from tiering.service import RESET_TIMEOUT_S, Service
from tiering.store.owner import OwnPoolOwner
from tiering.store.ranking import chosen_by
from tiering.store.shelf import turns
from tiering.store.storage import Storage

# A copy to the disk passes through this share of the pool, whose own blocks are on the disk too.
PASSAGE_SHARE = 1 / 16
FLUSH_S = 20.0


class OwnBlocks:
    def __init__(self, service: Service, owner: OwnPoolOwner, storage: Storage) -> None:
        self._service, self._owner, self._storage = service, owner, storage
        self._admitting = threading.Lock()
        self._pool, self._disk = storage.pool, storage.disk
        # A node that has no model yet answers fills itself, until it returns None.
        self.take_on: Callable[[Fill], AdminReply | None] = lambda request: None

    def ranked(self) -> list[Entry]:
        return self._storage.ranked()

    def admit(self, writer: Layout, is_engine: bool = True) -> None:
        """Before it stores here. Raises `ValueError` with what differs, as the writer sees it."""
        with self._admitting:
            before, node = self._storage.layout, self._service.node
            layout = writer.joined(before)
            if not is_engine and before.weights:  # Copied blocks do not say what runs here.
                layout = before.joined(writer)
            if layout != before:
                self._storage.widen(layout)
                is_wider = layout.compared_fields != before.compared_fields
                restate = node.restate_layout if is_wider else node.restate_weights
                self._service.ask(restate).wait(RESET_TIMEOUT_S)

    def put(self, entries: Sequence[Entry], blocks: Iterable[NDArray[np.uint8]]) -> None:
        """Store blocks from a file, each with its own parent and last use, as far as they fit."""
        pool, lease = self._pool, self._pool.lease(is_use=False)
        try:
            found = zip(entries, pool.pin(lease, [entry.key for entry in entries]), strict=True)
            fresh = {entry.key: entry for entry, slot in found if slot is None}
            slot_of = dict(zip(fresh, pool.take(lease, len(fresh)), strict=False))
            for entry, block in zip(entries, blocks, strict=True):
                if entry.key in slot_of:
                    pool.memory[slot_of[entry.key]] = block
            parents, used_at = (
                [fresh[k].parent for k in slot_of],
                [fresh[k].used_at for k in slot_of],
            )
            pool.commit(lease, [*slot_of], parents, [*slot_of.values()], used_at)
        finally:
            pool.release(lease)

    def fill(self, request: Fill) -> AdminReply:
        if reply := self.take_on(request):
            return reply
        try:
            self.admit(request.layout, is_engine=False)
        except ValueError as error:
            return refusal(Reason.INCOMPATIBLE, str(error))
        reply, entries = AdminReply(""), request.entries
        self._storage.revalue(entries)
        give_up_at = time.monotonic() + request.timeout_s
        while request.timeout_s and reply.held < len(entries) and not reply.reason:
            self._bring(entries[reply.held :], request.source, give_up_at - time.monotonic(), reply)
        reply.room = self._pool.count().unused + self._room_on_disk()
        return reply

    def evict(self, request: Evict) -> AdminReply:
        storage = self._storage
        storage.flush(FLUSH_S, is_durable=False, stores=False)  # So the disk knows of every use.
        listed = chosen_by(request, storage.ranked(even_if_unreadable=True))
        keys = [entry.key for entry in reversed(listed)]
        storage.forget(keys)
        self._stop_arrivals([*keys, *request.keys])
        storage.forget(keys)  # Some may have arrived meanwhile.
        reply = AdminReply("", entries=listed[:MAX_ENTRIES], total=len(listed))
        if not storage.flush(FLUSH_S, stores=False):
            reply.reason = Reason.TRANSFER_FAILED
            reply.detail = "its disk is failing, so the blocks may be back after a restart"
        return reply

    def _stop_arrivals(self, keys: list[bytes]) -> None:
        """A load that is reading them from the disk would store them again."""
        for turn in turns(len(keys)):
            self._service.ask(partial(self._owner.turn_away, keys[turn])).wait(RESET_TIMEOUT_S)

    def _room_on_disk(self) -> int:
        return self._disk.shelf.count().unused if self._disk and not self._disk.trouble else 0

    def _bring(self, entries: Sequence[Entry], peer: str, left_s: float, reply: AdminReply) -> None:
        """Load some from the front of `entries`, and add to `reply` how that went."""
        pool, limit = self._pool, self._service.context.settings.max_load_blocks
        entries, passes = entries[: min(pool.num_slots, limit)], False
        if pool.count().unused < len(entries) and self._room_on_disk():
            passes = self._storage.flush(left_s, is_durable=False)
            room = max(pool.count().unused, int(pool.num_slots * PASSAGE_SHARE), 1)
            entries = entries[: min(room, self._room_on_disk())] if passes else entries
        keys = [entry.key for entry in entries]
        on_disk = self._disk.holds(keys) if self._disk else [False] * len(keys)
        wanted = list(compress(range(len(keys)), (not is_held for is_held in on_disk)))
        result = self._load([entries[at] for at in wanted], peer, max(left_s, 0), not passes)
        reply.held += [*wanted, len(keys)][result.usable]
        reply.fetched += result.fetched
        if result.reason is not Reason.COMPLETE:
            reply.reason, reply.detail = result.reason, result.detail

    def _load(
        self, entries: list[Entry], peer: str, timeout_s: float, spares_newer: bool
    ) -> LoadResult:
        job = self._owner.copy_in(entries, peer, timeout_s, spares_newer)
        self._service.driver.call(job.let_go, partial(self._owner.start, job, False))
        try:
            return job.result.wait(timeout_s + RESET_TIMEOUT_S)
        except TimeoutError:  # Its driver has stopped.
            return LoadResult(len(entries), 0, 0, 0.0, Reason.CANCELLED)
