"""The node: one memory, one disk and one port, for any number of models."""

import fcntl
import mmap
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from itertools import chain, groupby
from typing import Self

import numpy as np
from numpy.typing import NDArray

from p2p import Layout, Reason, Settings, Status
from p2p.interface import (
    MAX_ENTRIES,
    NO_MODEL,
    AdminReply,
    Entry,
    Evict,
    Fill,
    Pin,
    PoolStatus,
    Workers,
    in_words,
)
from tiering.loading.sources import DISK
from tiering.moving import receiving
from tiering.moving.admin import AdminServer, evict_some, refusal
from tiering.moving.evacuation import evacuate
from tiering.moving.mover import Moved
from tiering.node.model import ModelCache
from tiering.node.models import Models, upkeep_s
from tiering.node.parts import Parts
from tiering.node.peering import RESET_TIMEOUT_S, Peering
from tiering.store.disk.disk import Disk
from tiering.store.disk.source import DiskSource
from tiering.store.memory import Memory
from tiering.store.ranking import chosen_by, ranked
from tiering.store.slots import model_of, turns

FLUSH_S = 20.0


class Node:
    """Thread-safe. Its methods may wait, so they are not for the driver's thread."""

    def __init__(
        self,
        capacity: int,
        settings: Settings,
        parts: Parts | None = None,
        block_bytes: int | None = None,
        has_socket: bool = False,
    ) -> None:
        """It changes no file, and answers no peer, until `start`.

        With `block_bytes`, it is one engine's, and all of its memory has blocks of that size.
        """
        parts, self.settings = parts or Parts(), settings
        self._capacity, self._block_bytes = capacity, block_bytes
        if (settings.disk is None) != (settings.disk_capacity is None):
            raise ValueError("give both disk and disk_capacity, or neither")
        if block_bytes is not None:
            self.require_room(block_bytes)
        self.disk: Disk | None = None
        with ExitStack() as on_error:
            if settings.disk and settings.disk_capacity:
                self.disk = Disk(settings.disk, settings.disk_capacity)
                on_error.callback(self.disk.release)
            # The transport counts in strides, though each write has its own model's.
            stride = block_bytes or mmap.PAGESIZE
            mapped_bytes = stride * (capacity // stride if block_bytes else -(-capacity // stride))
            self.fd = _sealed_file(mapped_bytes, on_error) if has_socket else -1
            self.memory = Memory(min(capacity, mapped_bytes), mapped_bytes, self.fd)
            self.peering = Peering(parts, settings, self.memory.bytes, stride, self._held_keys)
            on_error.pop_all()
        self._reads = DiskSource(self.peering.driver, self.disk) if self.disk else None
        self.models = Models(self.peering, partial(parts.pool, self.memory), self.disk, self._reads)
        self._admin = AdminServer(self.peering, self)
        self._upkeep, self._is_closing = Workers("upkeep"), threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def address(self) -> str:
        return self.peering.driver.link.address

    def start(self) -> None:
        if disk := self.disk:
            found = [self.models.hold(each, False, self._can_serve(each)) for each in disk.found]
            disk.open()
            self.peering.discovery.stored(self._held_keys())
            for model in found:
                self.models.let_go(model, is_engine=False)
        if self.disk or self.settings.max_age_s:
            self._upkeep.put(self._keep_up)
        self.peering.driver.start(self._admin)

    def close(self) -> None:
        self._is_closing.set()
        if self.peering.close():
            self._upkeep.close()
            self._admin.close()
            self.models.close()
            if self.disk and self._reads:
                self.disk.close(is_being_read=not self._reads.close())
            if self.fd >= 0:
                os.close(self.fd)

    def require_room(self, block_bytes: int) -> None:
        budgets = {"capacity": self._capacity, "disk_capacity": self.settings.disk_capacity}
        for name, room in budgets.items():
            if room is not None and not 0 < block_bytes <= room:
                raise ValueError(
                    f"a {name} of {room} bytes cannot hold a block of {block_bytes} bytes"
                )

    @contextmanager
    def holding(self, layout: Layout) -> Iterator[ModelCache]:
        """A model that has no engine here need not have blocks, until the `with` ends."""
        self.require_room(layout.block_bytes)
        model = self.models.hold(layout, is_engine=False)
        try:
            yield model
        finally:
            self.models.let_go(model, is_engine=False)

    def status(self) -> Status:
        return self.peering.ask(self.describe)

    def describe(self) -> Status:
        """`status`, on the driver's thread."""
        models, sizes = list(self.models.by_id.values()), self.models.by_size.values()
        counts, queued = [size.pool.count() for size in sizes], sum(map(len, self.models.waiting))
        pool = PoolStatus(
            slots=sum(size.pool.num_owned for size in sizes),
            block_bytes=models[0].layout.block_bytes if models else 0,
            pinned=sum(each.pinned for each in counts),
            stored=sum(each.stored for each in counts),
            bytes=self.memory.size,
        )
        tables = {
            "loads": len(self.peering.loader) - queued,
            "queued_handoffs": queued,
            "incoming_blocks": sum(len(model.incoming) for model in models),
            "taken_slots": sum(each.taken for each in counts),
        }
        status = self.peering.status(pool, tables)
        status.models = [model.status() for model in models]
        if models:
            status.prefill_tokens_per_s = models[0].sources.policy.prefill_tokens_per_s
        if self.fd >= 0:
            status.engines = sum(model.engines for model in models)
        if self.models.rotten:
            status.counts["rotten_blocks"] = self.models.rotten
        status.evictions = {"pool": deepcopy(self.memory.worth.evictions)}
        if near_misses := (self.disk or self.memory).worth.near_misses:
            status.counts["twice_the_room_hits"] = near_misses
        if self.disk and self._reads:
            status.evictions["disk"] = deepcopy(self.disk.worth.evictions)
            status.disk = self.disk.status(pool.block_bytes)
            speed = self.peering.context.health.get(DISK)
            status.disk.bytes_per_s = speed.bytes_per_s if speed else None
            status.tables["disk_fetches"] = self._reads.fetches
        return status

    # Every model's blocks. Each key begins with its model's id.

    def ranked(self) -> list[Entry]:
        """This takes about 3 s for a million blocks."""
        disk = self.disk if self.disk and self.disk.is_readable else None
        return ranked(self._entries(with_disk=bool(disk)), (disk or self.memory).worth.of)

    def put(self, blocks: Iterable[tuple[Entry, NDArray[np.uint8]]]) -> None:
        """Store blocks from a file as far as they fit, while `holding` their models."""
        for id, own in groupby(blocks, lambda pair: model_of(pair[0].key)):
            receiving.put(self.models.by_id[id], list(own))

    @contextmanager
    def read(self, layout: Layout, keys: Sequence[bytes]) -> Iterator[list[NDArray[np.uint8]]]:
        """Those of the leading blocks that are in the pool."""
        with self.holding(layout) as model:
            lease = model.pool.lease(False, model.id)
            try:
                yield [model.pool.memory[slot] for slot in model.pool.pin_leading(lease, keys)]
            finally:
                model.pool.release(lease)

    def fill(self, request: Fill) -> AdminReply:
        reply, layout = AdminReply(""), request.layout
        if request.entries:
            if problem := self._objection(layout, request.entries):
                return refusal(Reason.INCOMPATIBLE, problem)
            with self.holding(layout) as model:
                reply = receiving.fill(model, self.disk, request)
        sizes = self.models.by_size.values()
        unused = [size.pool.count().unused * size.pool.block_bytes for size in sizes]
        reply.room = sum(unused or [self._capacity]) + receiving.room_on(self.disk)
        return reply

    def evict(self, request: Evict) -> AdminReply:
        # So that the disk has been read, and knows of every use.
        has_seen_all = self.flush(FLUSH_S, is_durable=False, stores=False)
        if request.everything or request.unused_for_s is not None:
            chosen = chosen_by(request, self._entries(with_disk=True))
        else:
            chosen = []
            for size in self.models.by_size.values():
                named = size.of_tenant(request.tenant) if request.tenant else request.keys
                chosen += size.with_all_that_extends(named)
            if models := set(request.models):
                chosen = [key for key in chosen if model_of(key) in models]
        self._forget(set(request.keys).difference(chosen))  # They may be on their way here.
        return self._once_written(evict_some(request, chosen, self._forget), has_seen_all)

    def pin(self, request: Pin) -> AdminReply:
        keys, changed = request.keys, []
        self.flush(FLUSH_S, is_durable=False)  # Pins count against the disk's room, if it has one.
        if request.undo and not keys:
            models = [m for id, m in self.models.by_id.items() if id in (request.models or [id])]
            keys = [key for model in models for key, _ in model.storage.pins(model.id)]
        try:
            for model, own in self._by_model(keys):
                changed += (model.storage.stop_keeping if request.undo else model.storage.keep)(own)
        except ValueError as error:
            return refusal(Reason.NO_SPACE, str(error))
        entries = [Entry(key, None, 0) for key in changed[:MAX_ENTRIES]]
        return self._once_written(AdminReply("", entries=entries, total=len(changed)))

    def clear(self) -> None:
        """End every load and offer, and forget every block. Raises `OSError` as `Tier` says."""

        def forget_all() -> None:
            for size in self.models.by_size.values():
                size.clear()

        for blocks in self.disk.by_size.values() if self.disk else ():
            blocks.clear()  # A large one takes seconds, which the driver cannot spare.
        try:
            self.peering.reset(forget_all).wait(RESET_TIMEOUT_S)
        except TimeoutError:
            forget_all()  # What is still pinned or in quarantine stays so.
        if self.disk and not self.flush(RESET_TIMEOUT_S, stores=False):
            why = self.disk.trouble or "it is slow"
            raise OSError(f"cannot erase the disk at {self.disk.path}: {why}")

    def evacuate(self, timeout_s: float | None = None) -> Moved:
        timeout_s = self.settings.evacuate_timeout_s if timeout_s is None else timeout_s
        spaces = [m.space for m in self.models.by_id.values() if self._can_serve(m.layout)]
        return evacuate(self.peering, spaces, self.ranked, timeout_s)

    def flush(self, timeout_s: float, is_durable: bool = True, stores: bool = True) -> bool:
        """Whether any disk has caught up with all that was forgotten, and with `stores`."""
        return self.disk is None or self.disk.flush(timeout_s, is_durable, stores)

    def _held_keys(self) -> list[bytes]:
        on_disk = [blocks.table for blocks in self.disk.by_size.values()] if self.disk else []
        return [key for table in [*self.memory.pools, *on_disk] for key in table.keys()]  # noqa: SIM118

    def _can_serve(self, layout: Layout) -> bool:
        """The disk may have blocks that this run has no slots for. They wait there, or fade."""
        size = layout.block_bytes
        return size <= self.memory.size and self._block_bytes in (None, size)

    def _objection(self, layout: Layout, entries: Sequence[Entry]) -> str:
        if layout == NO_MODEL or any(model_of(entry.key) != layout.id for entry in entries):
            return "the blocks are not of the model that was named"
        if self._block_bytes and (own := next(iter(self.models.by_id.values()))).id != layout.id:
            why = in_words(layout.differences(own.layout)) or "one of the two states more fields"
            return f"it is an engine's own, and has another model: {why}"
        try:
            self.require_room(layout.block_bytes)
        except ValueError as error:
            return str(error)
        return ""

    def _entries(self, with_disk: bool) -> Iterator[Entry]:
        return chain.from_iterable(size.entries(with_disk) for size in self.models.by_size.values())

    def _by_model(self, keys: Iterable[bytes]) -> Iterator[tuple[ModelCache, list[bytes]]]:
        for id, own in groupby(sorted(keys, key=model_of), model_of):
            if model := self.models.by_id.get(id):
                yield model, list(own)

    def _forget(self, unwanted: Iterable[bytes]) -> None:
        for model, keys in self._by_model(unwanted):
            model.storage.forget(keys)
            for turn in turns(len(keys)):  # A load that is reading them would store them again.
                self.peering.ask(partial(model.turn_away, keys[turn]), RESET_TIMEOUT_S)
            model.storage.forget(keys)  # Some may have arrived meanwhile.

    def _once_written(self, reply: AdminReply, was_sound: bool = True) -> AdminReply:
        if not (self.flush(FLUSH_S, stores=False) and was_sound):
            reply.reason = Reason.TRANSFER_FAILED
            reply.detail = "its disk is failing, so a restart may undo this"
        return reply

    def _keep_up(self) -> None:
        while True:
            for size in self.models.by_size.values() if self.settings.max_age_s else ():
                size.expire()
            if self.disk:
                self.disk.look_over()
            if self._is_closing.wait(upkeep_s(self.settings)):
                return


def _sealed_file(size: int, on_error: ExitStack) -> int:
    """Memory that can be given to engines in other processes."""
    fd = os.memfd_create("kvpeer-pool", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    on_error.callback(os.close, fd)
    os.ftruncate(fd, size)
    # An engine that shrank it would crash the node and its neighbours.
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
    return fd
