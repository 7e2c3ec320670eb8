"""All that a node holds, in its pool and on its disk, and the upkeep that follows a store."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, compress

from p2p import Layout, Settings
from p2p.interface import UNKNOWN, Entry, Promise, Workers, logger
from tiering.store.disk import Disk
from tiering.store.pool import QUICK_SUM_BYTES, Pool
from tiering.store.ranking import ranked
from tiering.store.shelf import KeysListener, Shelf, turns

MAX_RECHECKS = 64  # Waiting. A peer whose report is dropped makes it again with its next load.


class Storage:
    """Thread-safe. Its listeners hear of a block that comes to, or is gone from, both places."""

    def __init__(self, pool: Pool, layout: Layout, settings: Settings) -> None:
        self.pool, self.disk = pool, _open_disk(pool, layout, settings)
        self.layout = self.disk.layout if self.disk else layout
        self.on_stored: KeysListener = lambda keys: None
        self.on_evicted: KeysListener = lambda keys: None
        self._rotten = 0
        self._summer = Workers("summer")
        pool.keeps_sums = settings.verify
        pool.on_stored, pool.on_unsummed = self._stored, self._sum_later
        pool.on_evicted = partial(self._evicted, self.disk.shelf if self.disk else None)
        if self.disk:
            pool.on_used = self.disk.touch
            self.disk.shelf.on_evicted = partial(self._evicted, pool)

    @property
    def rotten(self) -> int:
        return self._rotten + (self.disk.rotten if self.disk else 0)

    def widen(self, layout: Layout) -> None:
        self.layout = layout
        if self.disk:
            self.disk.layout = layout

    def revalue(self, entries: Sequence[Entry]) -> None:
        """Those that are here were used elsewhere, perhaps more lately."""
        for shelf in [self.pool, *([self.disk.shelf] if self.disk else [])]:
            for turn in turns(len(entries)):
                shelf.revalue(entries[turn])

    def keys(self) -> list[bytes]:
        return [*self.pool.keys(), *(self.disk.shelf.keys() if self.disk else ())]

    def ranked(self, even_if_unreadable: bool = False) -> list[Entry]:
        """This takes about 3 s for a million blocks."""
        disk = self.disk if self.disk and (even_if_unreadable or not self.disk.trouble) else None
        return ranked(chain(disk.shelf.entries() if disk else (), self.pool.entries()))

    def forget(self, keys: Sequence[bytes]) -> None:
        self.pool.forget(keys)  # First, or the writer could put them back.
        if self.disk:
            self.disk.forget(keys)

    def clear(self) -> None:
        self.pool.clear()
        if self.disk:
            self.disk.clear()

    def flush(self, timeout_s: float, is_durable: bool = True, stores: bool = True) -> bool:
        """Whether any disk has caught up with all that was forgotten, and with `stores`."""
        if self.disk is None:
            return True
        done: Promise[bool] = Promise()
        self.disk.flush(done.keep, is_durable, stores)
        with suppress(TimeoutError):
            return done.wait(timeout_s)
        return False

    def recheck(self, keys: Sequence[bytes]) -> None:
        """Drop those that no longer match the sums that they were stored with."""
        if len(keys) * self.pool.block_bytes <= QUICK_SUM_BYTES:
            self._recheck(keys)
        elif len(self._summer) < MAX_RECHECKS:
            self._in_pieces(self._recheck, keys)

    def close(self, is_being_read: bool = False) -> None:
        self._summer.close()
        if self.disk:
            self.disk.close(is_being_read)

    def _stored(self, keys: Sequence[bytes]) -> None:
        self.on_stored(keys)
        if self.disk and keys:
            self.disk.write_behind(keys)

    def _evicted(self, other: Shelf | None, keys: Sequence[bytes]) -> None:
        if other:
            keys = list(compress(keys, (slot is None for slot in other.find(keys))))
        if keys:
            self.on_evicted(keys)

    def _sum_later(self, keys: Sequence[bytes]) -> None:
        self._in_pieces(self._sum, keys)

    def _in_pieces(self, work: Callable[[Sequence[bytes]], None], keys: Sequence[bytes]) -> None:
        def run() -> None:
            for piece in self.pool.pieces(keys):
                work(piece)

        self._summer.put(run)

    def _sum(self, keys: Sequence[bytes]) -> None:
        with self.pool.glimpse(keys) as seen:
            self.pool.sum(seen)

    def _recheck(self, keys: Sequence[bytes]) -> None:
        with self.pool.glimpse(keys) as seen:
            keys = [entry.key for entry in seen.entries]
            sums = zip(keys, seen.sums, self.pool.sums_now(keys, seen.slots), strict=True)
            bad = [key for key, kept, now in sums if kept not in (now, UNKNOWN)]
            if bad and (count := len(self.pool.forget(bad, unless_changed=seen))):
                self._rotten += count
                logger.warning("dropped %d blocks that had changed in the pool", count)


def _open_disk(pool: Pool, layout: Layout, settings: Settings) -> Disk | None:
    if (capacity := disk_capacity(settings)) is None or settings.disk is None:
        return None
    return Disk(settings.disk, capacity, layout, pool)


def disk_capacity(settings: Settings) -> int | None:
    if (settings.disk is None) != (settings.disk_capacity is None):
        raise ValueError("give both disk and disk_capacity, or neither")
    return settings.disk_capacity
