"""A node's one mapping, and which block size has which part of it.

Pinned pages cannot pass from one mapping to another, so there is only one, and each size sees all
of it at its own stride. A `Pool` owns only slots that overlap no other pool's. Room changes hands
an *extent* at a time, which is a run of the taker's slots. The giver evicts its least valuable
blocks, and moves any others out of the way. An extent with a held slot in it stays where it is.
"""

import math
import mmap
import threading

import numpy as np
from numpy.typing import NDArray

from tiering.store.index import Mask
from tiering.store.pool import RESERVED_SHARE, Pool
from tiering.store.worth import Worth
from transports.forks import make_private_in_children

# Up to a block is wasted where two sizes meet, and one held slot keeps a whole extent.
FEWEST_EXTENTS, MAX_EXTENT_BYTES = 128, 32 << 20

Edges = NDArray[np.int64]


class Memory:
    """Thread-safe. Its lock is taken before any pool's."""

    def __init__(self, size: int, mapped_bytes: int, fd: int = -1) -> None:
        # Shared, so that it can be mapped a second time as the window that peers write through.
        self.mapping = mmap.mmap(fd, mapped_bytes, flags=mmap.MAP_SHARED)
        make_private_in_children(self.mapping)
        self.size, self.bytes = size, memoryview(self.mapping)
        self.worth = Worth(size)
        self.pools: tuple[Pool, ...] = ()
        self._lock = threading.Lock()
        self._stuck: tuple[Pool, int] | None = None  # Who last found no extent, and at what change.

    @property
    def changes(self) -> int:
        """Rises whenever there may be more room for some load."""
        return sum(pool.changes for pool in self.pools)

    def add(self, pool: Pool) -> None:
        with self._lock:
            self.pools += (pool,)
            self._share_out(pool)

    def remove(self, pool: Pool) -> bool:
        """False while some of its slots are held."""
        with self._lock:
            pool.give_up(pool.owned)
            if pool.num_owned:
                return False
            self.pools, self._stuck = self._beside(pool), None
            self._share_out(*self.pools)
            return True

    def reserve_for(self, pool: Pool) -> None:
        """Give it the least that a size in use keeps, before others' pins can get in the way."""
        with self._lock:
            self._gain(pool, self._floor(pool) - pool.num_owned, math.inf)

    def make_room(self, pool: Pool, count: int, worth: float | None) -> None:
        """For `count` new blocks. If they have a `worth`, only those that have less make way."""
        if len(self.pools) <= 1:
            return
        with self._lock:
            least = min(pool.least_value(), math.inf if worth is None else worth)
            self._gain(pool, count - pool.count().unused, least)
            if worth is None:
                self._gain(pool, count - pool.count().available, math.inf)

    def spare_for(self, pool: Pool, must_evict: bool) -> int:
        """About how many slots the other sizes could give."""
        return sum(self._spare_bytes(o, must_evict) for o in self._beside(pool)) // pool.block_bytes

    def _beside(self, pool: Pool) -> tuple[Pool, ...]:
        return tuple(other for other in self.pools if other is not pool)

    def _floor(self, pool: Pool) -> int:
        """The slots that a size keeps while it has engines, however little they use it."""
        others = sum(bool(other.models_in_use) for other in self._beside(pool))
        return int(pool.num_slots * RESERVED_SHARE / max(others, 1)) if pool.models_in_use else 0

    def _spare_bytes(self, pool: Pool, must_evict: bool) -> int:
        counts, above_floor = pool.count(), max(pool.num_owned - self._floor(pool), 0)
        return (
            min(counts.available if must_evict else counts.unused, above_floor) * pool.block_bytes
        )

    def _gain(self, pool: Pool, slots: int, worth: float) -> None:
        if slots <= 0 or pool not in self.pools:
            return
        others, size = self._beside(pool), pool.block_bytes
        extent = max(min(pool.num_slots // FEWEST_EXTENTS, MAX_EXTENT_BYTES // size), 1)
        wanted_bytes = -(-slots // extent) * extent * size

        def free_bytes() -> int:
            return sum(self._spare_bytes(other, must_evict=False) for other in others)

        for other in sorted(others, key=Pool.least_value):
            idle_bytes = self._spare_bytes(other, True) - self._spare_bytes(other, False)
            lacking = min(wanted_bytes - free_bytes(), idle_bytes)
            other.evict(max(-(-lacking // other.block_bytes), 0), worth)
        if not (free := free_bytes()):
            return
        is_the_last = free == sum(self._spare_bytes(other, True) for other in others)
        stuck = pool, sum(other.changes for other in others)
        if (free >= extent * size or is_the_last) and stuck != self._stuck:
            before = pool.num_owned
            self._take_extents(pool, extent, max(min(free, wanted_bytes) // size, 1))
            self._stuck = stuck if pool.num_owned == before else None

    def _take_extents(self, pool: Pool, extent: int, slots: int) -> None:
        """Those with the fewest blocks in the way, from the top down among equals."""
        others, starts = self._beside(pool), np.arange(0, pool.num_slots, extent)
        edges = np.append(starts, pool.num_slots) * pool.block_bytes
        gains = np.add.reduceat(~pool.owned, starts, dtype=np.int64)
        spans = {other: _overlapping(other, edges[:-1], edges[1:]) for other in others}
        in_the_way, is_open = np.zeros(len(starts), np.int64), gains > 0
        for other, span in spans.items():
            held, idle = other.occupancy()
            is_open &= _count_within(held, *span) == 0
            in_the_way += _count_within(idle, *span) * other.block_bytes
        candidates = np.flatnonzero(is_open)[::-1]
        leaving = {other: np.zeros(other.num_slots, np.bool_) for other in others}
        may_give = {other: other.num_owned - self._floor(other) for other in others}
        for at in candidates[np.argsort(in_the_way[candidates], kind="stable")]:
            runs = {other: slice(first[at], stop[at]) for other, (first, stop) in spans.items()}
            losses = {o: int((o.owned[run] & ~leaving[o][run]).sum()) for o, run in runs.items()}
            if any(loss and loss > may_give[other] for other, loss in losses.items()):
                continue
            for other, run in runs.items():
                leaving[other][run] = True
                may_give[other] -= losses[other]
            if (slots := slots - gains[at]) <= 0:
                break
        for other in others:
            other.give_up(leaving[other])
        self._share_out(pool, *others)

    def _share_out(self, *pools: Pool) -> None:
        """Give each, in turn, every slot that overlaps no other pool's."""
        for pool in pools:
            is_clear = np.ones(pool.num_slots, np.bool_)
            for other in self._beside(pool):
                turns = np.diff(other.owned, prepend=False, append=False)
                edges = np.flatnonzero(turns) * other.block_bytes
                for first, stop in zip(*_overlapping(pool, edges[::2], edges[1::2]), strict=True):
                    is_clear[first:stop] = False
            pool.adopt(is_clear)


def _overlapping(pool: Pool, starts: Edges, stops: Edges) -> tuple[Edges, Edges]:
    """For each range of bytes, the first of a pool's slots that it touches, and the end."""
    first, stop = starts // pool.block_bytes, -(-stops // pool.block_bytes)
    return np.minimum(first, pool.num_slots), np.minimum(stop, pool.num_slots)


def _count_within(flags: Mask, first: Edges, stop: Edges) -> Edges:
    before = np.append(0, np.cumsum(flags))
    counts: Edges = before[stop] - before[first]
    return counts
