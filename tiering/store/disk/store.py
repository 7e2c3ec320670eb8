"""A disk's blocks of one size. They are written behind, and checked when they are read."""

import operator
import threading
from collections import deque
from collections.abc import Container, Sequence
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING

from p2p.interface import UNKNOWN
from tiering.store.disk.files import BlockFiles
from tiering.store.pool import MAX_SLOTS, Pool
from tiering.store.ranking import ranked
from tiering.store.slots import Lease, SlotTable, UnpinnedRead, model_of, turns

if TYPE_CHECKING:
    from tiering.store.disk.disk import Disk

MAX_TOUCHES = 4096  # They go with the next write, or when there are this many.


class DiskBlocks:
    """Its file is sparse, and could hold the whole capacity. The `Disk` keeps all within that."""

    def __init__(self, disk: "Disk", pool: Pool, files: BlockFiles) -> None:
        self._disk, self._pool, self.files = disk, pool, files
        self.table = SlotTable(min(disk.capacity // pool.block_bytes, MAX_SLOTS))
        self.rotten = self.unwritten = 0
        self._lock = threading.RLock()  # It is never held during I/O.
        self._backlog: deque[Sequence[bytes]] = deque()
        self._is_draining = False
        self._touched: dict[bytes, None] = {}
        self._unerased: set[int] | None = set()  # Slots of forgotten blocks. None is all of them.
        self.is_read = False  # Until then, nobody knows what its files hold.

    @property
    def stored_bytes(self) -> int:
        return self.table.count().stored * self._pool.block_bytes

    def holds(self, keys: Sequence[bytes]) -> list[bool]:
        if self._disk.trouble:
            return [False] * len(keys)
        return [slot is not None for slot in self.table.find(keys)]

    # What happens in the pool

    def write_behind(self, keys: Sequence[bytes]) -> None:
        if self._disk.is_resting:
            return
        with self._lock:
            self._backlog += self._pool.pieces(keys)
            self.unwritten += len(keys)
            # The pool has most likely evicted the oldest of these.
            while len(self._backlog) > 1 and self.unwritten > 2 * self._pool.num_slots:
                self.unwritten -= len(self._backlog.popleft())
            was_draining, self._is_draining = self._is_draining, True
        if not was_draining:
            self._disk.writer.put(self._drain)

    def touch(self, key: bytes) -> None:
        """Its prompt was used in the pool, which should keep it on the disk too."""
        if len(self._touched) < MAX_TOUCHES:
            self._touched[key] = None
            if len(self._touched) == MAX_TOUCHES:
                self._disk.later(self._write_touches)

    # What its node asks, on any thread

    def read(self, keys: Sequence[bytes], into: Sequence[int]) -> list[bool]:
        """Fill taken slots of the pool, and say which are good. Raises `OSError`."""
        table, pool, lease = self.table, self._pool, self.table.lease(is_use=False)
        try:
            slots = table.pin_leading(lease, keys)
            keys, into = keys[: len(slots)], into[: len(slots)]
            self.files.read_blocks(slots, pool.bytes, into)
            sums, kept = pool.sums_now(keys, into), [table.sums[slot] for slot in slots]
            for slot, sum in zip(into, sums, strict=True):
                pool.sums[slot] = sum
            if sums == kept:
                return [True] * len(keys)
            is_good = list(map(operator.eq, sums, kept))
            with self._lock:  # A key that has another slot by now has been stored afresh.
                found = zip(keys, is_good, slots, table.find(keys), strict=True)
                bad = [key for key, good, slot, now in found if not good and slot == now]
                self.rotten += len(self._forget(bad))
            return is_good
        finally:
            table.release(lease)

    def forget(self, keys: Sequence[bytes]) -> list[bytes]:
        """They leave the files at the next `flush`, if not before."""
        return [key for turn in turns(len(keys)) for key in self._forget(keys[turn])]

    def clear(self) -> None:
        with self._lock:
            self.table.clear()
            self._unerased = None
        self._disk.later(self._erase)

    def _forget(self, keys: Sequence[bytes]) -> list[bytes]:
        with self._lock:
            slot_of = dict(zip(keys, self.table.find(keys), strict=True))
            gone = self.table.forget(keys)
            if self._unerased is not None:
                self._unerased.update(s for key in gone if (s := slot_of[key]) is not None)
        if gone:
            self._disk.later(self._erase)
        return gone

    # On the writer's thread

    def open(self, models: Container[bytes]) -> None:
        self.files.open(self.table.num_slots)
        if self._unerased is not None:
            entries, slots, sums = self.files.read_records()
            is_known = [model_of(entry.key) in models for entry in entries]
            self.table.restore(
                compress(entries, is_known), [*compress(slots, is_known)], compress(sums, is_known)
            )
            if self.table.count().stored < len(entries):  # A second record could outlive an evict.
                homes = self.table.find([entry.key for entry in entries])
                self._unerased.update(a for a, b in zip(slots, homes, strict=True) if a != b)
                self._erase()
        self.is_read = True

    def delete(self) -> None:
        self._backlog.clear()
        self._unerased, self._touched = set(), {}
        self.files.delete()

    def flush(self, is_durable: bool, stores: bool) -> bool:
        for _ in range(len(self._backlog) if stores else 0):
            self._write_next()
        steps = [self._erase, self._write_touches, *[self.files.sync] * is_durable]
        return all(map(self._disk.attempt, steps))

    def evict(self, num_bytes: int, worth: float) -> bool:
        """Give room to another size. False if no block is worth so little."""
        with self._lock:
            slots = self.table.evict(-(-num_bytes // self._pool.block_bytes), worth)
            if self._unerased is not None:
                self._unerased.update(slots)
        self._erase()
        return bool(slots)

    def catch_up(self) -> None:
        """After trouble, since a hot block is never stored a second time."""
        held = [entry.key for entry in ranked(self._pool.entries())]
        self.write_behind(list(compress(held, map(operator.not_, self.holds(held)))))

    def _drain(self) -> None:
        """One piece at a time, so that an evict gets its turn while stores outrun the disk."""
        try:
            self._write_next()
        finally:
            with self._lock:
                self._is_draining = goes_on = bool(self._backlog)
            if goes_on:
                self._disk.writer.put(self._drain)

    def _write_next(self) -> None:
        with self._lock:
            keys = self._backlog.popleft() if self._backlog else ()
        try:
            if keys and not self._disk.is_resting:
                self._disk.attempt(partial(self._write, keys))
        finally:
            with self._lock:
                self.unwritten -= len(keys)

    def _write(self, keys: Sequence[bytes]) -> None:
        table, lease = self.table, self.table.lease(is_use=False)
        self._write_touches()
        if (
            self._disk.trouble
        ):  # Only a real write shows that it works, and it may have all of these.
            self.forget(
                [k for k, s in zip(keys, self._pool.find(keys), strict=True) if s is not None]
            )
        if UNKNOWN not in (sums := table.kept_sums(keys)) and sums == self._pool.kept_sums(keys):
            return  # Most likely they have just been loaded from here.
        try:
            with self._pool.read_unpinned(keys) as seen:
                self._pool.sum(seen)
                keys = [entry.key for entry in seen.entries]
                held = zip(keys, table.find(keys), seen.sums, strict=True)
                self.forget([key for key, s, sum in held if s is not None and table.sums[s] != sum])
                table.pin(lease, [entry.parent for entry in seen.entries[:1] if entry.parent])
                fresh = [at for at, slot in enumerate(table.pin(lease, keys)) if slot is None]
                slots = self._take(lease, [seen.entries[at].used_at for at in fresh])
                self._erase()  # These slots may be among those.
                self._write_into(lease, seen, fresh[: len(slots)], slots)
            if slots:
                self._disk.has_written()
        finally:
            table.release(lease)

    def _take(self, lease: Lease, used_at: list[int]) -> list[int]:
        size = self._pool.block_bytes
        room = self._disk.make_room(self, len(used_at) * size, min(used_at, default=0))
        return self.table.take(lease, int(max(min(len(used_at), room / size), 0)), used_at)

    def _write_into(
        self, lease: Lease, seen: UnpinnedRead, fresh: list[int], slots: list[int]
    ) -> None:
        entries, sums = [seen.entries[at] for at in fresh], [seen.sums[at] for at in fresh]
        sources = [seen.slots[at] for at in fresh]
        self.files.erase_records(slots)
        self.files.write_blocks(slots, self._pool.bytes, sources)
        self.files.write_records(entries, slots, sums)
        with self._lock:  # An evict that came meanwhile has spoiled the read, or comes after.
            kept = [at for at, source in enumerate(sources) if source in seen.intact]
            for at in kept:
                self.table.sums[slots[at]] = sums[at]
            entries = [entries[at] for at in kept]
            keys, parents = [e.key for e in entries], [e.parent for e in entries]
            used_at = [entry.used_at for entry in entries]
            self.table.commit(lease, keys, parents, [slots[at] for at in kept], used_at)
            if self._unerased is not None:
                self._unerased.update(lease.taken)
        self._erase()

    def _write_touches(self) -> None:
        keys, self._touched = self._touched, {}
        lease = self.table.lease()
        self.table.pin(lease, list(keys))
        self.table.release(lease)
        with self.table.read_unpinned(list(keys)) as seen:
            self.files.write_records(seen.entries, seen.slots, seen.sums)

    def _erase(self) -> None:
        with self._lock:
            slots, self._unerased = self._unerased, set()
        try:
            if slots is None:
                self.files.erase_all()
            elif slots:
                self.files.erase_records(in_order := sorted(slots))
                self.files.discard_blocks(in_order)
        except OSError:
            with self._lock:  # They must not come back after a restart, so this is owed still.
                is_all = slots is None or self._unerased is None
                self._unerased = None if is_all else {*(slots or ()), *(self._unerased or ())}
            raise
