"""A disk's blocks of one size. They are written behind, and checked when they are read."""

import operator
import threading
from collections import deque
from collections.abc import Container, Sequence
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING

from p2p.interface import UNKNOWN, Entry
from tiering.store.disk.files import BlockFiles
from tiering.store.pool import MAX_SLOTS, Pool
from tiering.store.ranking import ranked
from tiering.store.slots import Lease, SlotTable, UnpinnedRead, model_of, turns
from tiering.store.worth import MAX_USES

if TYPE_CHECKING:
    from tiering.store.disk.disk import Disk

MAX_TOUCHES = 4096  # They go with the next write, or when there are this many.


class DiskBlocks:
    """Its file is sparse, and could hold the whole capacity. The `Disk` keeps all within that."""

    def __init__(self, disk: "Disk", pool: Pool, files: BlockFiles) -> None:
        self._disk, self._pool, self.files, size = disk, pool, files, pool.block_bytes
        # After a cut in capacity the best blocks stay where they are, and the rest become holes.
        num_slots = min(max(disk.capacity // size, files.count_slots()), MAX_SLOTS)
        self.table = SlotTable(num_slots, size, disk.worth, owns_all=True)
        self.rotten = self.unwritten = 0
        self._backlog_lock = threading.Lock()  # Stores take it, so it is held only for a moment.
        self._backlog: deque[Sequence[bytes]] = deque()
        self._is_draining = False
        self._touched: dict[bytes, Entry] = {}
        self._lock = threading.RLock()  # For changes to the table. It is never held during I/O.
        self._unerased: set[int] = set()  # Free slots whose bytes are still in the files.
        self._must_erase_all = False
        self.table.on_freed = self._unerased.update
        self.is_read = False  # Until then, nobody knows what its files hold.

    @property
    def stored_bytes(self) -> int:
        return self.table.count().stored * self._pool.block_bytes

    def holds(self, keys: Sequence[bytes]) -> list[bool]:
        if not self._disk.is_readable:
            return [False] * len(keys)
        return [slot is not None for slot in self.table.find(keys)]

    # What happens in the pool

    def write_behind(self, keys: Sequence[bytes]) -> None:
        if self._disk.is_resting:
            return
        with self._backlog_lock:
            self._backlog += self._pool.pieces(keys)
            self.unwritten += len(keys)
            # The pool has most likely evicted the oldest of these.
            while len(self._backlog) > 1 and self.unwritten > 2 * self._pool.num_slots:
                self.unwritten -= len(self._backlog.popleft())
            was_draining, self._is_draining = self._is_draining, True
        if not was_draining:
            self._disk.writer.put(self._drain)

    def touch(self, entries: list[Entry]) -> None:
        """They were used in the pool, which should keep them on the disk too."""
        if len(touched := self._touched) < MAX_TOUCHES:
            touched.update({entry.key: entry for entry in entries})
            if len(touched) >= MAX_TOUCHES:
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
            if len(entries := table.entries_of(keys)) < len(keys):
                return []  # Some have just been evicted, which is a miss and not damage.
            pool.describe(into, entries)
            if sums == kept:
                return [True] * len(keys)
            is_good = list(map(operator.eq, sums, kept))
            with self._lock:  # A key that has another slot by now has been stored afresh.
                found = zip(keys, is_good, slots, table.find(keys), strict=True)
                bad = [key for key, good, slot, now in found if not good and slot == now]
                self.rotten += len(self.forget(bad))
            return is_good
        finally:
            table.release(lease)

    def forget(self, keys: Sequence[bytes]) -> list[bytes]:
        """They leave the files at the next `flush`, if not before."""
        with self._lock:
            gone = self.table.forget(keys)
        if gone:
            self._disk.later(self.erase)
        return gone

    def clear(self) -> None:
        with self._lock:
            self.table.clear()
            self._must_erase_all = True
        self._disk.later(self.erase)

    def record(self, keys: Sequence[bytes]) -> None:
        """What the table knows of these has changed."""
        self._disk.later(partial(self._write_records, keys))

    # On the writer's thread

    def open(self, models: Container[bytes]) -> None:
        self.files.open(self.table.num_slots)
        self.erase()
        entries, slots, sums = self.files.read_records(self.table.num_slots)
        is_known = [model_of(entry.key) in models for entry in entries]
        entries, slots = [*compress(entries, is_known)], [*compress(slots, is_known)]
        with self._lock:
            if not self._must_erase_all:
                self.table.restore(entries, slots, compress(sums, is_known))
        # A crash may leave bytes with no record, or with two. Either could outlive an evict.
        reach = self.files.count_slots()
        self.files.erase([slot for slot in self.table.free_slots() if slot < reach])
        self.is_read = True

    def close(self) -> bool:
        """Forget what the files hold, so as to read them again. False while a read goes on."""
        self.is_read = False
        with self._lock:
            self.table.clear()
        if is_quiet := not self.table.count().pinned:
            self.files.close()
        return is_quiet

    def delete(self) -> None:
        self._backlog.clear()
        self._unerased.clear()
        self._must_erase_all, self._touched = False, {}
        self.files.delete()

    def flush(self, is_durable: bool, stores: bool) -> bool:
        for _ in range(len(self._backlog) if stores else 0):
            self._write_next()
        self._disk.attempt(self._write_touches)
        return self._disk.attempt(self.erase) and (
            not is_durable or self._disk.attempt(lambda: self.files.sync())
        )

    def evict(self, num_bytes: int, worth: float) -> bool:
        """False if no block is worth so little."""
        with self._lock:
            return bool(self.table.evict(-(-num_bytes // self._pool.block_bytes), worth))

    def catch_up(self) -> None:
        """After trouble, since a hot block is never stored a second time."""
        held = [entry.key for entry in ranked(self._pool.entries(), self._pool.worth.of)]
        self.write_behind(list(compress(held, map(operator.not_, self.holds(held)))))

    def erase(self) -> None:
        """What was forgotten must not come back after a restart, so a failure leaves it owed."""
        with self._lock:
            slots, is_all = sorted(self._unerased), self._must_erase_all
            self._unerased.clear()
            self._must_erase_all = False
        try:
            self.files.erase_all() if is_all else self.files.erase(slots)
        except OSError:
            with self._lock:
                self._unerased.update(slots)
                self._must_erase_all |= is_all
            raise

    def _drain(self) -> None:
        """One piece at a time, so that an evict gets its turn while stores outrun the disk."""
        try:
            self._write_next()
        finally:
            with self._backlog_lock:
                self._is_draining = goes_on = bool(self._backlog)
            if goes_on:
                self._disk.writer.put(self._drain)

    def _write_next(self) -> None:
        with self._backlog_lock:
            keys = self._backlog.popleft() if self._backlog else ()
        try:
            for _ in range(2):  # The first try may show that its volume is full.
                if (
                    not keys
                    or self._disk.is_resting
                    or self._disk.attempt(partial(self._write, keys))
                ):
                    break
                if not self._disk.is_full:
                    break
        finally:
            with self._backlog_lock:
                self.unwritten -= len(keys)

    def _write(self, keys: Sequence[bytes]) -> None:
        table, lease = self.table, self.table.lease(is_use=False)
        self._write_touches()
        if self._disk.trouble:  # Only a real write shows that it works, and it may have them all.
            self.forget([entry.key for entry in self._pool.entries_of(keys)])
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
                slots = self._take(lease, [seen.entries[at] for at in fresh])
                self._write_into(lease, seen, fresh[: len(slots)], slots)
            if slots:
                self._disk.has_written()
        finally:
            with self._lock:
                self._unerased.update(lease.taken)
            table.release(lease)
            self.erase()

    def _take(self, lease: Lease, entries: list[Entry]) -> list[int]:
        size, values = self._pool.block_bytes, list(map(self._disk.worth.of, entries))
        room = self._disk.make_room(self, len(entries) * size, min(values, default=0))
        with self._lock:
            slots = self.table.take(lease, int(max(min(len(entries), room / size), 0)), values)
            self._unerased.difference_update(slots)  # They are about to be written over.
        self.erase()
        return slots

    def _write_into(
        self, lease: Lease, seen: UnpinnedRead, fresh: list[int], slots: list[int]
    ) -> None:
        entries, sums = [seen.entries[at] for at in fresh], [seen.sums[at] for at in fresh]
        sources = [seen.slots[at] for at in fresh]
        self.files.write_blocks(slots, self._pool.bytes, sources)
        self.files.write_records(entries, slots, sums)
        self.table.describe(slots, entries)
        with self._lock:  # An evict that came meanwhile has spoiled the read, or comes after.
            good = [at for at, source in enumerate(sources) if source in seen.intact]
            for at in good:
                self.table.sums[slots[at]] = sums[at]
            keys, parents = [entries[at].key for at in good], [entries[at].parent for at in good]
            self.table.commit(lease, keys, parents, [slots[at] for at in good])

    def _write_touches(self) -> None:
        touched, self._touched = self._touched, {}
        entries = list(touched.values())  # In one step, since the pool may be adding a last few.
        keys = [entry.key for entry in entries]
        for entry in entries:
            entry.uses = min(entry.uses, MAX_USES)  # It may have been unpinned since.
        self._disk.worth.used(keys, (entry.uses for entry in entries), self._pool.block_bytes)
        self.table.revalue(entries)
        self._write_records(keys)

    def _write_records(self, keys: Sequence[bytes]) -> None:
        for turn in turns(len(keys)):
            with self.table.read_unpinned(keys[turn]) as seen:
                self.files.write_records(seen.entries, seen.slots, seen.sums)
