"""A disk under the pool. Blocks are written behind, on one thread, and checked when they are read.

It is only a cache, so no trouble of its own stops the node. It is left out of use for a while, and
comes back when a write works again.
"""

import math
import operator
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress

from p2p import Layout
from p2p.interface import UNKNOWN, DiskStatus, Workers, logger
from tiering.store.disk_files import DiskFiles
from tiering.store.pool import Pool
from tiering.store.ranking import ranked
from tiering.store.shelf import Glimpse, Lease, Shelf, turns

REST_S = 30.0  # After trouble. A full or failing disk is not tried for every block.
SLOW_WRITE_S = 10.0  # For 16 MiB. The kernel holds a writer back for seconds when it is behind.
CLOSE_S = 10.0  # For the blocks that are still unwritten. It leaves time within a grace of 30 s.
MAX_TOUCHES = 4096  # They go with the next write, or when there are this many.


class Disk:
    def __init__(self, folder: str, capacity: int, layout: Layout, pool: Pool) -> None:
        if capacity < layout.block_bytes:
            raise ValueError(
                f"a disk_capacity of {capacity} cannot hold a block of {layout.block_bytes} bytes"
            )
        self.folder, self._pool = folder, pool
        self.shelf = Shelf(capacity // layout.block_bytes)
        self.rotten = 0
        self._files = DiskFiles(folder, layout, self.shelf.num_slots)
        self._writer = Workers("disk-writer")
        self._lock = threading.RLock()  # It is never held during I/O.
        self._backlog: deque[Sequence[bytes]] = deque()
        self._unwritten = 0
        self._is_draining = False
        self._touched: dict[bytes, None] = {}
        self._unerased: set[int] | None = set()  # Slots of forgotten blocks. None is all of them.
        self._trouble, self._rest_until, self._writing_since = "", -math.inf, math.inf
        self._attempt(self._open)

    @property
    def layout(self) -> Layout:
        return self._files.layout

    @layout.setter
    def layout(self, layout: Layout) -> None:
        self._files.layout = layout

    @property
    def trouble(self) -> str:
        if not self._trouble and time.monotonic() > self._writing_since + SLOW_WRITE_S:
            self.fail(f"a write has taken over {SLOW_WRITE_S:g} s")
        return self._trouble

    def status(self) -> DiskStatus:
        stored = self.shelf.count().stored
        return DiskStatus(self.shelf.num_slots, stored, self._unwritten, self.trouble)

    def holds(self, keys: Sequence[bytes]) -> list[bool]:
        if self.trouble:
            return [False] * len(keys)
        return [slot is not None for slot in self.shelf.find(keys)]

    def fail(self, trouble: str) -> None:
        if not self._trouble:
            logger.warning("going on without the disk at %s: %s", self.folder, trouble)
        self._trouble, self._rest_until = trouble, time.monotonic() + REST_S

    # What happens in the pool

    def write_behind(self, keys: Sequence[bytes]) -> None:
        if self.trouble and time.monotonic() < self._rest_until:
            return
        with self._lock:
            self._backlog += self._pool.pieces(keys)
            self._unwritten += len(keys)
            # The pool has most likely evicted the oldest of these.
            while len(self._backlog) > 1 and self._unwritten > 2 * self._pool.num_slots:
                self._unwritten -= len(self._backlog.popleft())
            was_draining, self._is_draining = self._is_draining, True
        if not was_draining:
            self._writer.put(self._drain)

    def touch(self, key: bytes) -> None:
        """Its prompt was used in the pool, which should keep it on the disk too."""
        if len(self._touched) < MAX_TOUCHES:
            self._touched[key] = None
            if len(self._touched) == MAX_TOUCHES:
                self._writer.put(partial(self._attempt, self._write_touches))

    # What its node asks, on any thread

    def read(self, keys: Sequence[bytes], into: Sequence[int]) -> list[bool]:
        """Fill taken slots of the pool, and say which are good. Raises `OSError`."""
        shelf, pool, lease = self.shelf, self._pool, self.shelf.lease(is_use=False)
        try:
            slots = shelf.pin_leading(lease, keys)
            keys, into = keys[: len(slots)], into[: len(slots)]
            self._files.read_blocks(slots, pool.bytes, into)
            sums, kept = pool.sums_now(keys, into), [shelf.sums[slot] for slot in slots]
            for slot, sum in zip(into, sums, strict=True):
                pool.sums[slot] = sum
            if sums == kept:
                return [True] * len(keys)
            is_good = list(map(operator.eq, sums, kept))
            with self._lock:  # A key that has another slot by now has been stored afresh.
                found = zip(keys, is_good, slots, shelf.find(keys), strict=True)
                bad = [key for key, good, slot, now in found if not good and slot == now]
                self.rotten += len(self._forget(bad))
            return is_good
        finally:
            shelf.release(lease)

    def forget(self, keys: Sequence[bytes]) -> list[bytes]:
        """They leave the files at the next `flush`, if not before."""
        return [key for turn in turns(len(keys)) for key in self._forget(keys[turn])]

    def clear(self) -> None:
        with self._lock:
            self.shelf.clear()
            self._unerased = None
        self._writer.put(partial(self._attempt, self._erase))

    def flush(self, then: Callable[[bool], None], is_durable: bool, stores: bool) -> None:
        """`then` hears whether all that was forgotten, used or stored so far is so in the files."""

        def finish() -> None:
            for _ in range(len(self._backlog) if stores else 0):
                self._write_next()
            steps = [self._erase, self._write_touches, *[self._files.sync] * is_durable]
            then(all(map(self._attempt, steps)))

        self._writer.put(finish)

    def close(self, is_being_read: bool) -> None:
        """Files that are still in use stay open, and so locked."""
        self.flush(lambda is_done: None, is_durable=True, stores=True)
        if not self._writer.close(CLOSE_S):
            self.fail(f"{self._unwritten} blocks were not written in {CLOSE_S:g} s")
        elif not is_being_read:
            self._files.close()

    def _forget(self, keys: Sequence[bytes]) -> list[bytes]:
        with self._lock:
            slot_of = dict(zip(keys, self.shelf.find(keys), strict=True))
            gone = self.shelf.forget(keys)
            if self._unerased is not None:
                self._unerased.update(s for key in gone if (s := slot_of[key]) is not None)
        if gone:
            self._writer.put(partial(self._attempt, self._erase))
        return gone

    # On the writer's thread

    def _attempt(self, step: Callable[[], object]) -> bool:
        self._writing_since = time.monotonic()
        try:
            if not self._files.is_open:
                self._open()
            self._files.state_layout()
            step()
        except OSError as error:
            self.fail(error.strerror or str(error))
            return False
        finally:
            self._writing_since = math.inf
        return True

    def _open(self) -> None:
        if self._files.is_open:
            return
        self._files.open()
        if self._unerased is not None:
            self._writing_since = math.inf  # A large disk takes long to read, and is not slow.
            entries, slots, sums = self._files.read_records()
            self.shelf.restore(entries, slots, sums)
            if self.shelf.count().stored < len(entries):  # A second record could outlive an evict.
                homes = self.shelf.find([entry.key for entry in entries])
                self._files.erase_records([a for a, b in zip(slots, homes, strict=True) if a != b])

    def _drain(self) -> None:
        """One piece at a time, so that an evict gets its turn while stores outrun the disk."""
        try:
            self._write_next()
        finally:
            with self._lock:
                self._is_draining = goes_on = bool(self._backlog)
            if goes_on:
                self._writer.put(self._drain)

    def _write_next(self) -> None:
        with self._lock:
            keys = self._backlog.popleft() if self._backlog else ()
        had_trouble = bool(self._trouble)
        try:
            if keys and time.monotonic() >= self._rest_until:
                self._attempt(partial(self._write, keys))
            if had_trouble and not self._trouble:  # A hot block is never stored a second time.
                held = [entry.key for entry in ranked(self._pool.entries())]
                self.write_behind(list(compress(held, map(operator.not_, self.holds(held)))))
        finally:
            with self._lock:
                self._unwritten -= len(keys)

    def _write(self, keys: Sequence[bytes]) -> None:
        shelf, lease = self.shelf, self.shelf.lease(is_use=False)
        self._write_touches()
        if self._trouble:  # Only a real write shows that it works, and it may have all of these.
            self.forget(
                [k for k, s in zip(keys, self._pool.find(keys), strict=True) if s is not None]
            )
        if UNKNOWN not in (sums := shelf.kept_sums(keys)) and sums == self._pool.kept_sums(keys):
            return  # Most likely they have just been loaded from here.
        try:
            with self._pool.glimpse(keys) as seen:
                self._pool.sum(seen)
                keys = [entry.key for entry in seen.entries]
                held = zip(keys, shelf.find(keys), seen.sums, strict=True)
                self.forget([key for key, s, sum in held if s is not None and shelf.sums[s] != sum])
                shelf.pin(lease, [entry.parent for entry in seen.entries[:1] if entry.parent])
                fresh = [at for at, slot in enumerate(shelf.pin(lease, keys)) if slot is None]
                slots = shelf.take(lease, len(fresh), [seen.entries[at].used_at for at in fresh])
                self._erase()  # These slots may be among those.
                self._write_into(lease, seen, fresh[: len(slots)], slots)
            if slots and self._trouble and time.monotonic() >= self._rest_until:
                self._trouble = ""
                logger.info("the disk at %s is in use again", self.folder)
        finally:
            shelf.release(lease)

    def _write_into(self, lease: Lease, seen: Glimpse, fresh: list[int], slots: list[int]) -> None:
        entries, sums = [seen.entries[at] for at in fresh], [seen.sums[at] for at in fresh]
        sources = [seen.slots[at] for at in fresh]
        self._files.erase_records(slots)
        self._files.write_blocks(slots, self._pool.bytes, sources)
        self._files.write_records(entries, slots, sums)
        with self._lock:  # An evict that came meanwhile has spoiled the glimpse, or comes after.
            kept = [at for at, source in enumerate(sources) if source in seen.intact]
            for at in kept:
                self.shelf.sums[slots[at]] = sums[at]
            entries = [entries[at] for at in kept]
            keys, parents = [e.key for e in entries], [e.parent for e in entries]
            used_at = [entry.used_at for entry in entries]
            self.shelf.commit(lease, keys, parents, [slots[at] for at in kept], used_at)
            if self._unerased is not None:
                self._unerased.update(lease.taken)
        self._erase()

    def _write_touches(self) -> None:
        keys, self._touched = self._touched, {}
        lease = self.shelf.lease()
        self.shelf.pin(lease, list(keys))
        self.shelf.release(lease)
        with self.shelf.glimpse(list(keys)) as seen:
            self._files.write_records(seen.entries, seen.slots, seen.sums)

    def _erase(self) -> None:
        with self._lock:
            slots, self._unerased = self._unerased, set()
        try:
            if slots is None:
                self._files.erase_all()
            elif slots:
                self._files.erase_records(in_order := sorted(slots))
                self._files.discard_blocks(in_order)
        except OSError:
            with self._lock:  # They must not come back after a restart, so this is owed still.
                is_all = slots is None or self._unerased is None
                self._unerased = None if is_all else {*(slots or ()), *(self._unerased or ())}
            raise
