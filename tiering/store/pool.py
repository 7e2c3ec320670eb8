"""The block pool: bounded slots, and the leases that hold them.

A slot is in exactly one place:

    free       nobody's
    taken      one lease's, being filled or in quarantine; not in the index
    pinned     in use by some leases, so it cannot be evicted
    idle       in the index, waiting its turn

Ctrl-C can stop a change at any line. The leases and the index's keys are written in an order that
keeps them true, so the next change derives the rest again.
"""

import mmap
import threading
import time
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import wraps
from itertools import chain
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np

from p2p.interface import TURN_KEYS
from tiering.store.index import Index, Parents
from transports.forks import Home, make_private_in_children

P = ParamSpec("P")
T = TypeVar("T")
KeysListener = Callable[[Sequence[bytes]], None]

# Python's locks are not fair. Between turns, this is long enough for a waiter to wake and win.
GIVE_WAY_S = 0.0002
_ONE_TURN = (slice(0, TURN_KEYS),)


class Lease:
    """One owner's pins and taken slots. If its owner drops it, they come back by themselves."""

    __slots__ = ("__weakref__", "pinned", "taken")

    def __init__(self) -> None:
        self.pinned = array("i")
        self.taken: set[int] = set()


class Counts(NamedTuple):
    stored: int
    pinned: int
    taken: int
    unused: int  # Slots that can be taken without evicting anything.
    available: int  # Slots that can be taken at all.


def _atomic(change: Callable[Concatenate["Pool", P], T]) -> Callable[Concatenate["Pool", P], T]:
    @wraps(change)
    def run(pool: "Pool", /, *arguments: P.args, **options: P.kwargs) -> T:
        pool.home.require()  # Before the lock, which a fork may have copied while it was held.
        with pool._lock:
            was_interrupted, pool._is_changing = pool._is_changing, True
            if was_interrupted or pool._dropped:
                pool._recover(was_interrupted)
            result = change(pool, *arguments, **options)
            pool._is_changing = False
            return result

    return run


def turns(count: int) -> Iterable[slice]:
    return _ONE_TURN if 0 < count <= TURN_KEYS else _many_turns(count)


def _many_turns(count: int) -> Iterator[slice]:
    for start in range(0, count, TURN_KEYS):
        if start:
            time.sleep(GIVE_WAY_S)
        yield slice(start, start + TURN_KEYS)


class Pool:
    """Thread-safe. The lock is held for one turn of keys at a time, and never during a copy."""

    def __init__(self, num_slots: int, block_bytes: int, fd: int = -1) -> None:
        self.num_slots, self.block_bytes = num_slots, block_bytes
        # Shared, so that it can be mapped a second time as the window that peers write through.
        buffer = mmap.mmap(fd, num_slots * block_bytes, flags=mmap.MAP_SHARED)
        make_private_in_children(buffer)
        self.memory = np.frombuffer(buffer, np.uint8).reshape(num_slots, block_bytes)
        self.home = Home()
        self.on_stored: KeysListener = lambda keys: None
        self.on_evicted: KeysListener = lambda keys: None
        self.on_room: Callable[[], None] = lambda: None
        self.changes = 0  # Rises whenever there may be more room for some load.
        self._lock = threading.Lock()
        self._is_changing = False
        self._index = Index(num_slots)
        self._free = array("i")
        self._never_used = 0  # This slot and all after it are free too.
        self._holdings: dict[weakref.ref[Lease], tuple[array[int], set[int]]] = {}
        self._dropped: deque[weakref.ref[Lease]] = deque()

    @_atomic
    def count(self) -> Counts:
        index, unused = self._index, len(self._free) + self.num_slots - self._never_used
        taken = self.num_slots - unused - index.idle - index.pinned
        return Counts(index.stored, index.pinned, taken, unused, unused + index.idle)

    def keys(self) -> list[bytes]:
        return self._index.keys()

    def find(self, keys: Sequence[bytes]) -> list[int | None]:
        self.home.require()
        return self._index.find(keys)  # It needs no lock, since the answer is only good for now.

    def count_unpinned(self, keys: Sequence[bytes]) -> int:
        """How much room it would take to hold all of these pinned."""
        return sum(slot is None or not self._index.is_pinned(slot) for slot in self.find(keys))

    @_atomic
    def lease(self) -> Lease:
        lease = Lease()
        # The callback runs no Python, so it can neither be interrupted nor meet the lock.
        self._holdings[weakref.ref(lease, self._dropped.append)] = (lease.pinned, lease.taken)
        return lease

    def pin(self, lease: Lease, keys: Sequence[bytes]) -> list[int | None]:
        return [s for turn in turns(len(keys)) for s in self._pin(lease, keys[turn], False)]

    def pin_leading(self, lease: Lease, keys: Sequence[bytes]) -> list[int]:
        slots: list[int] = []
        for turn in turns(len(keys)):
            slots += [slot for slot in self._pin(lease, keys[turn], True) if slot is not None]
            if len(slots) < turn.stop:
                break
        return slots

    def take(self, lease: Lease, count: int) -> list[int]:
        """Up to `count` slots to fill, evicting if need be."""
        sizes = (min(turn.stop, count) - turn.start for turn in turns(count))
        return [slot for size in sizes for slot in self._take(lease, size)]

    def commit(
        self, lease: Lease, keys: Sequence[bytes], parents: Parents, slots: Sequence[int]
    ) -> None:
        """Index filled slots, and pin them. A key that got here first keeps its own slot."""
        for turn in turns(len(keys)):
            self._commit(lease, keys[turn], parents[turn], slots[turn])

    def unpin(self, lease: Lease, most: int | None = None) -> None:
        for _ in turns(min(len(lease.pinned), most or len(lease.pinned))):
            self._unpin(lease.pinned)
            self.on_room()

    def give_back(self, lease: Lease) -> None:
        if lease.taken:
            self._give_back(lease.taken)
            self.on_room()

    def release(self, lease: Lease) -> None:
        """Does nothing in a forked child, where a `with` may end as the child exits."""
        if self.home.is_here:
            self.give_back(lease)
            self.unpin(lease)

    @_atomic
    def clear(self) -> None:
        """Forget every block. One that is pinned keeps its bytes until it is unpinned."""
        self.on_evicted(self._index.keys())
        self._index.forget_all()
        self._recover(was_interrupted=True)

    @_atomic
    def _pin(self, lease: Lease, keys: Sequence[bytes], leading: bool) -> list[int | None]:
        slots = self._index.find(keys)
        if leading and None in slots:
            del slots[slots.index(None) :]
        found = [slot for slot in slots if slot is not None]
        lease.pinned.extend(found)
        self._index.pin(found)
        return slots

    @_atomic
    def _take(self, lease: Lease, count: int) -> list[int]:
        kept = max(len(self._free) - count, 0)
        slots = self._free[kept:].tolist()
        del self._free[kept:]
        fresh = min(count - len(slots), self.num_slots - self._never_used)
        slots += range(self._never_used, self._never_used + fresh)
        self._never_used += fresh
        if len(slots) < count:
            keys, evicted = self._index.evict(count - len(slots))
            slots += evicted
            if keys:
                self.on_evicted(keys)
        lease.taken.update(slots)
        return sorted(slots)  # NIXL merges runs of slots that ascend on both sides.

    @_atomic
    def _commit(
        self, lease: Lease, keys: Sequence[bytes], parents: Parents, slots: Sequence[int]
    ) -> None:
        lease.taken.difference_update(slots)
        homes = self._index.add(keys, parents, slots)
        lease.pinned.extend(homes)
        if homes != slots:
            self._free.extend(slot for slot, home in zip(slots, homes, strict=True) if slot != home)
        self.changes += 1
        self.on_stored(keys)

    @_atomic
    def _unpin(self, pinned: "array[int]") -> None:
        slots = pinned[-TURN_KEYS:]
        del pinned[-TURN_KEYS:]
        self._free.extend(self._index.unpin(slots))
        self.changes += 1

    @_atomic
    def _give_back(self, taken: set[int]) -> None:
        self._free.extend(sorted(taken))
        taken.clear()
        self.changes += 1

    def _recover(self, was_interrupted: bool) -> None:
        while self._dropped:
            pinned, taken = self._holdings.pop(self._dropped[0], ((), ()))
            self._dropped.popleft()
            if not was_interrupted and (pinned or taken):
                self._free.extend([*self._index.unpin(pinned), *taken])
                self.changes += 1
        if was_interrupted:
            holdings = list(self._holdings.values())
            self._index.rebuild(chain.from_iterable(pinned for pinned, _ in holdings))
            held = {slot for _, taken in holdings for slot in taken}
            unheld = (slot for slot in range(self._never_used) if slot not in held)
            self._free = array("i", (slot for slot in unheld if not self._index.is_in_use(slot)))
            self.changes += 1
