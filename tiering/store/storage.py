"""A node's blocks of one size, in its pool and on its disk, and the upkeep that follows a store."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, compress
from typing import Protocol

from p2p.interface import KEPT, UNKNOWN, Entry, Workers, logger
from tiering.store.disk.store import DiskBlocks
from tiering.store.pool import QUICK_SUM_BYTES, Pool
from tiering.store.ranking import ranked
from tiering.store.slots import SlotTable, model_of, turns

# Past this many jobs, a store is summed when it is first sent, and a peer reports damage again.
MAX_SUMMING_JOBS = 256


class StorageListener(Protocol):
    """It may be called on any thread, under a table's lock."""

    def stored(self, keys: Sequence[bytes]) -> None: ...

    def evicted(self, keys: Sequence[bytes]) -> None:
        """These are now in neither the pool nor the disk."""

    def room_freed(self) -> None: ...


class Storage:
    """Thread-safe."""

    def __init__(
        self, pool: Pool, disk: DiskBlocks | None, summer: Workers, listener: StorageListener
    ) -> None:
        self.pool, self.disk, self._summer, self._listener = pool, disk, summer, listener
        self._rotten = 0
        self._tables: list[SlotTable] = [pool, disk.table] if disk else [pool]
        self._pins: tuple[list[int], list[tuple[bytes, int]]] = [], []  # With the counts they fit.
        pool.on_stored, pool.on_room = self._stored, listener.room_freed
        pool.on_unsummed = partial(self._in_background, self._sum)
        pool.on_evicted = partial(self._evicted, disk.table if disk else None)
        if disk:
            pool.share_past_uses(max(self._tables, key=lambda table: table.num_slots))
            disk.table.max_age_s = pool.max_age_s
            pool.on_used, disk.table.on_evicted = disk.touch, partial(self._evicted, pool)

    @property
    def rotten(self) -> int:
        return self._rotten + (self.disk.rotten if self.disk else 0)

    def count(self, model: bytes) -> tuple[int, int]:
        """Its blocks in the pool, and on the disk."""
        return self.pool.by_model[model], self.disk.table.by_model[model] if self.disk else 0

    def is_known_to_lack(self, model: bytes) -> bool:
        return not any(self.count(model)) and (self.disk is None or self.disk.is_read)

    def revalue(self, entries: Sequence[Entry]) -> None:
        """Those that are here were used elsewhere, perhaps more lately or more often."""
        for table in self._tables:
            table.revalue(entries)
        if self.disk:
            self.disk.record([entry.key for entry in entries])

    def with_all_that_extends(self, keys: Sequence[bytes]) -> list[bytes]:
        """Those that are here, heads first. It looks at no other block."""
        here = (
            e.key for t in turns(len(keys)) for own in self._tables for e in own.entries_of(keys[t])
        )
        found, unseen = dict.fromkeys(here), keys
        while unseen:
            parts = (own.extending(unseen[t]) for t in turns(len(unseen)) for own in self._tables)
            unseen = [key for key in dict.fromkeys(chain.from_iterable(parts)) if key not in found]
            found.update(dict.fromkeys(unseen))
        return list(found)

    def of_tenant(self, tenant: int) -> list[bytes]:
        return [key for table in self._tables for key in table.of_tenant(tenant)]

    def expire(self) -> None:
        self.pool.forget(self.pool.too_old())
        if self.disk:
            self.disk.forget(self.disk.table.too_old())

    # Pins

    def keep(self, keys: Sequence[bytes]) -> list[bytes]:
        """Those that are here. Raises `ValueError`, and keeps none, if they exceed the share."""
        table, rows = self._tables[-1], [table.find(keys) for table in self._tables]
        here = [key for key, *slots in zip(keys, *rows, strict=True) if slots != [None] * len(rows)]
        if (count := len(table.kept.union(here))) > table.most_kept:
            raise ValueError(f"it would have {count} pinned blocks, and may have {table.most_kept}")
        self.revalue([Entry(key, None, 0, KEPT) for key in here])
        self._pins = [], []
        return [key for key in here if any(key in table.kept for table in self._tables)]

    def stop_keeping(self, keys: Sequence[bytes]) -> list[bytes]:
        released = {key: None for table in self._tables for key in table.stop_keeping(keys)}
        if self.disk:
            self.disk.record([*released])
        self._pins = [], []
        return [*released]

    def pins(self, model: bytes) -> list[tuple[bytes, int]]:
        """The last key and the length of each kept prefix."""
        counts, pins = [len(table.kept) for table in self._tables], self._pins
        if counts != pins[0]:
            entries = (e for table in self._tables for e in table.entries_of([*table.kept]))
            lengths: dict[bytes | None, int] = {}
            heads = set()
            for entry in ranked(entries):
                lengths[entry.key] = lengths.get(entry.parent, 0) + 1
                heads.add(entry.parent)
            self._pins = pins = counts, [(k, n) for k, n in lengths.items() if k and k not in heads]
        return [(key, length) for key, length in pins[1] if model_of(key) == model]

    # Every block

    def entries(self, with_disk: bool) -> Iterator[Entry]:
        return chain(
            self.disk.table.entries() if self.disk and with_disk else (), self.pool.entries()
        )

    def forget(self, keys: Sequence[bytes]) -> None:
        self.pool.forget(keys)  # First, or the writer could put them back.
        if self.disk:
            self.disk.forget(keys)
        self._pins = [], []

    def clear(self) -> None:
        self.pool.clear()
        if self.disk:
            self.disk.clear()
        self._pins = [], []

    def recheck(self, keys: Sequence[bytes]) -> None:
        """Drop those that no longer match the sums that they were stored with."""
        if len(keys) * self.pool.block_bytes <= QUICK_SUM_BYTES:
            self._recheck(keys)
        else:
            self._in_background(self._recheck, keys)

    def _stored(self, keys: Sequence[bytes]) -> None:
        self._listener.stored(keys)
        if self.disk and keys:
            self.disk.write_behind(keys)

    def _evicted(self, other: SlotTable | None, keys: Sequence[bytes]) -> None:
        if other:
            keys = list(compress(keys, (slot is None for slot in other.find(keys))))
        if keys:
            self._listener.evicted(keys)

    def _in_background(
        self, work: Callable[[Sequence[bytes]], None], keys: Sequence[bytes]
    ) -> None:
        def run() -> None:
            for piece in self.pool.pieces(keys):
                work(piece)

        if len(self._summer) < MAX_SUMMING_JOBS:
            self._summer.put(run)

    def _sum(self, keys: Sequence[bytes]) -> None:
        with self.pool.read_unpinned(keys) as seen:
            self.pool.sum(seen)

    def _recheck(self, keys: Sequence[bytes]) -> None:
        with self.pool.read_unpinned(keys) as seen:
            keys = [entry.key for entry in seen.entries]
            sums = zip(keys, seen.sums, self.pool.sums_now(keys, seen.slots), strict=True)
            bad = [key for key, kept, now in sums if kept not in (now, UNKNOWN)]
            if bad and (count := len(self.pool.forget(bad, unless_changed=seen))):
                self._rotten += count
                logger.warning("dropped %d blocks that had changed in the pool", count)
