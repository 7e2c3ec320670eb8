"""Slots of one size, and the leases that hold them. The pool and the disk each have such tables.

All models whose blocks have that size share one, since each key begins with its model's id.
A slot is in exactly one place:

    elsewhere  its bytes belong to another size's table
    free       nobody's
    taken      one lease's, being filled or in quarantine; not in the index
    pinned     in use by some leases, so it cannot be evicted
    idle       in the index, waiting its turn

Ctrl-C can stop a change at any line. The leases and the index's keys are written in an order that
keeps them true, so the next change derives the rest again.
"""

import math
import threading
import time
import weakref
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from itertools import chain, compress
from operator import eq, itemgetter
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np

from p2p.interface import ID_BYTES, TURN_KEYS, UNKNOWN, Entry
from tiering.store.index import Index, Mask, Parents
from transports.forks import Home

P = ParamSpec("P")
T = TypeVar("T")
Table = TypeVar("Table", bound="SlotTable")
KeysListener = Callable[[Sequence[bytes]], None]

# Python's locks are not fair. Between turns, this is long enough for a waiter to wake and win.
GIVE_WAY_S = 0.0002
_ONE_TURN = (slice(0, TURN_KEYS),)

model_of: Callable[[bytes], bytes] = itemgetter(slice(ID_BYTES))  # A key's.


class Lease:
    """One owner's pins and taken slots. If its owner drops it, they come back by themselves."""

    __slots__ = ("__weakref__", "is_use", "model", "pinned", "taken")

    def __init__(self, is_use: bool, model: bytes) -> None:
        self.model = model  # The one whose share of the pool this counts in.
        self.is_use = is_use  # Whether having pinned a block makes it recent.
        self.pinned = array("i")
        self.taken: set[int] = set()


class UnpinnedRead:
    """Blocks that are read without being pinned, so that background work keeps out no store."""

    def __init__(self, entries: list[Entry], slots: list[int], sums: list[int]) -> None:
        self.entries, self.slots, self.sums = entries, slots, sums
        self.intact = set(slots)  # Those that still hold the same block. Check after reading.


class Counts(NamedTuple):
    stored: int
    pinned: int
    taken: int
    unused: int  # Slots that can be taken without evicting anything.
    available: int  # Slots that can be taken at all.


def atomic(change: Callable[Concatenate[Table, P], T]) -> Callable[Concatenate[Table, P], T]:
    @wraps(change)
    def run(table: Table, /, *arguments: P.args, **options: P.kwargs) -> T:
        table.home.require()  # Before the lock, which a fork may have copied while it was held.
        with table._lock:
            was_interrupted, table._is_changing = table._is_changing, True
            if was_interrupted or table._dropped:
                table._recover(was_interrupted)
            result = change(table, *arguments, **options)
            table._is_changing = False
            return result

    return run


def turns(count: int) -> Iterable[slice]:
    return _ONE_TURN if 0 < count <= TURN_KEYS else _many_turns(count)


def _many_turns(count: int) -> Iterator[slice]:
    for start in range(0, count, TURN_KEYS):
        if start:
            time.sleep(GIVE_WAY_S)
        yield slice(start, start + TURN_KEYS)


class SlotTable:
    """Thread-safe. The lock is held for one turn of keys at a time, and never during a copy."""

    def __init__(self, num_slots: int, owns_all: bool = True) -> None:
        self.num_slots = num_slots
        # A sum belongs to one store of a block, so it is cleared when its slot is taken.
        self.sums = array("Q", [UNKNOWN]) * num_slots
        self.home = Home()
        self.on_stored: KeysListener = lambda keys: None
        self.on_evicted: KeysListener = lambda keys: None
        self.on_used: Callable[[bytes], None] | None = None  # Told the last key of a prompt.
        self.on_room: Callable[[], None] = lambda: None
        self.changes = 0  # Rises whenever there may be more room for some load.
        self._lock = threading.Lock()
        self._is_changing = False
        self._index = Index(num_slots)
        self.owned = np.full(num_slots, owns_all)  # Those that are not elsewhere.
        self.by_model: Counter[bytes] = Counter()  # Stored blocks.
        self._holdings: dict[weakref.ref[Lease], tuple[array[int], set[int]]] = {}
        self._dropped: deque[weakref.ref[Lease]] = deque()
        self._on_drop = self._dropped.append
        self._reads: list[UnpinnedRead] = []
        self._derive_free()

    @atomic
    def count(self) -> Counts:
        index, unused = self._index, len(self._free)
        taken = self.num_owned - unused - index.idle - index.pinned
        return Counts(index.stored, index.pinned, taken, unused, unused + index.idle)

    @atomic
    def least_value(self) -> float:
        """That of the block which would be evicted next. With none, it is infinite."""
        return self._index.least_value

    def keys(self) -> list[bytes]:
        return self._index.keys()

    def entries(self) -> Iterator[Entry]:
        return self._index.entries()

    def find(self, keys: Sequence[bytes]) -> list[int | None]:
        self.home.require()
        return self._index.find(keys)  # It needs no lock, since the answer is only good for now.

    def kept_sums(self, keys: Sequence[bytes]) -> list[int]:
        sums = self.sums
        return [UNKNOWN if slot is None else sums[slot] for slot in self.find(keys)]

    def count_unpinned(self, keys: Sequence[bytes]) -> int:
        """How much room it would take to hold all of these pinned."""
        return sum(slot is None or not self._index.is_pinned(slot) for slot in self.find(keys))

    def lease(self, is_use: bool = True, model: bytes = b"") -> Lease:
        self.home.require()
        lease = Lease(is_use, model)
        # The callback runs no Python, so it can neither be interrupted nor meet the lock.
        self._holdings[weakref.ref(lease, self._on_drop)] = (lease.pinned, lease.taken)
        return lease

    def pin(self, lease: Lease, keys: Sequence[bytes]) -> list[int | None]:
        slots: list[int | None] = []
        for turn in turns(len(keys)):
            slots += self._pin(lease, keys[turn], False)
        return slots

    def pin_leading(self, lease: Lease, keys: Sequence[bytes]) -> list[int]:
        slots: list[int] = []
        for turn in turns(len(keys)):
            slots += self._pin(lease, keys[turn], True)  # type: ignore[arg-type]  # It has no None.
            if len(slots) < turn.stop:
                break
        return slots

    def take(self, lease: Lease, count: int, used_at: Sequence[int] | None = None) -> list[int]:
        """Up to `count` slots to fill, evicting if need be.

        Given when each of their blocks was last used, it evicts only blocks that are older.
        """
        slots: list[int] = []
        for turn in turns(count):
            slots += self._take(lease, len(range(count)[turn]), used_at and used_at[turn])
            if len(slots) < turn.stop:
                break
        return slots

    def commit(
        self,
        lease: Lease,
        keys: Sequence[bytes],
        parents: Parents,
        slots: Sequence[int],
        used_at: Sequence[int] | None = None,
    ) -> None:
        """Index filled slots, and pin them. A key that got here first keeps its own slot."""
        for turn in turns(len(keys)):
            self._commit(lease, keys[turn], parents[turn], slots[turn], used_at and used_at[turn])

    def unpin(self, lease: Lease, most: int | None = None) -> None:
        for _ in turns(min(len(lease.pinned), most or len(lease.pinned))):
            self._unpin(lease)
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

    @contextmanager
    def read_unpinned(self, keys: Sequence[bytes]) -> Iterator[UnpinnedRead]:
        """Those of a turn of keys that are here."""
        read = self._begin_read(keys)
        try:
            yield read
        finally:
            with self._lock:
                self._reads.remove(read)

    @atomic
    def keep_sums(self, read: UnpinnedRead) -> None:
        for slot, sum in zip(read.slots, read.sums, strict=True):
            if slot in read.intact and self.sums[slot] == UNKNOWN:
                self.sums[slot] = sum

    def forget(
        self, keys: Sequence[bytes], unless_changed: UnpinnedRead | None = None
    ) -> list[bytes]:
        """Returns those that were here. One that is pinned keeps its bytes until it is unpinned."""
        gone = [key for t in turns(len(keys)) for key in self._forget(keys[t], unless_changed)]
        self.on_room()
        return gone

    def evict(self, count: int, worth: float = math.inf) -> list[int]:
        """Free up to `count` slots, of blocks that are worth less than that."""
        slots: list[int] = []
        for turn in turns(count):
            slots += self._evict_and_free(len(range(count)[turn]), worth)
        return slots

    @atomic
    def revalue(self, entries: Sequence[Entry]) -> None:
        self._index.revalue(entries)

    @atomic
    def restore(self, entries: Iterable[Entry], slots: Sequence[int], sums: Iterable[int]) -> None:
        """Begin with blocks that are in their slots already."""
        self._index.restore(entries, slots)
        for slot, sum in zip(slots, sums, strict=True):
            self.sums[slot] = sum
        self._recover(was_interrupted=True)

    @atomic
    def clear(self) -> None:
        """Forget every block. One that is pinned keeps its bytes until it is unpinned."""
        keys = self._index.keys()
        self._index.forget_all()
        self.on_evicted(keys)
        for read in self._reads:
            read.intact.clear()
        self._recover(was_interrupted=True)

    @atomic
    def _pin(self, lease: Lease, keys: Sequence[bytes], leading: bool) -> list[int | None]:
        slots = self._index.find(keys)
        found: list[int] = slots  # type: ignore[assignment]
        if None in slots and leading:
            del slots[slots.index(None) :]
        elif None in slots:
            found = [slot for slot in slots if slot is not None]
        lease.pinned.extend(found)
        self._index.pin(found)
        return slots

    @atomic
    def _begin_read(self, keys: Sequence[bytes]) -> UnpinnedRead:
        found = {
            s: key for key, s in zip(keys, self._index.find(keys), strict=True) if s is not None
        }
        entries = list(map(self._index.entry, found.values(), found))
        self._reads.append(read := UnpinnedRead(entries, [*found], [self.sums[s] for s in found]))
        return read

    @atomic
    def _forget(self, keys: Sequence[bytes], unless_changed: UnpinnedRead | None) -> list[bytes]:
        if unless_changed:
            slots = self._index.find(keys)
            keys = [key for key, s in zip(keys, slots, strict=True) if s in unless_changed.intact]
        return self._drop(keys)

    @atomic
    def _evict_and_free(self, count: int, worth: float) -> list[int]:
        slots = self._evict(count, None if worth == math.inf else [int(worth)] * count)
        self._free.extend(slots)
        self.changes += bool(slots)
        return slots

    @atomic
    def _take(self, lease: Lease, count: int, used_at: Sequence[int] | None) -> list[int]:
        kept = max(len(self._free) - count, 0)
        slots = self._free[kept:].tolist()
        del self._free[kept:]
        if len(slots) < count:
            slots += self._evict(count - len(slots), used_at and used_at[len(slots) :])
        sums = self.sums
        for slot in slots:
            sums[slot] = UNKNOWN
        lease.taken.update(slots)
        return sorted(slots)  # NIXL merges runs of slots that ascend on both sides.

    @atomic
    def _commit(
        self,
        lease: Lease,
        keys: Sequence[bytes],
        parents: Parents,
        slots: Sequence[int],
        used_at: Sequence[int] | None,
    ) -> None:
        lease.taken.difference_update(slots)
        homes = self._index.add(keys, parents, slots, used_at)
        lease.pinned.extend(homes)
        is_new = homes == slots
        self.by_model.update(
            map(model_of, keys if is_new else compress(keys, map(eq, slots, homes)))
        )
        if not is_new:
            self._free.extend(slot for slot, home in zip(slots, homes, strict=True) if slot != home)
        self.changes += 1
        self.on_stored(keys)

    @atomic
    def _unpin(self, lease: Lease) -> None:
        slots = lease.pinned[-TURN_KEYS:]
        del lease.pinned[-TURN_KEYS:]
        if self.on_used and lease.is_use and slots and (key := self._index.key_at(slots[-1])):
            self.on_used(key)
        self._free.extend(self._index.unpin(slots, lease.is_use))
        self.changes += 1

    @atomic
    def _give_back(self, taken: set[int]) -> None:
        self._free.extend(sorted(taken))
        taken.clear()
        self.changes += 1

    # Under the lock

    def _evict(self, count: int, used_before: Sequence[int] | None) -> list[int]:
        keys, slots = self._index.evict(count, used_before)
        self._lose(keys, slots)
        return slots

    def _drop(self, keys: Sequence[bytes]) -> list[bytes]:
        slots = self._index.find(keys)
        gone, freed = self._index.forget(keys)
        self._free.extend(freed)
        self.changes += 1
        self._lose(gone, slots)
        return gone

    def _lose(self, keys: list[bytes], slots: Sequence[int | None]) -> None:
        for read in self._reads:
            read.intact.difference_update(slots)
        for model, count in Counter(map(model_of, keys)).items():
            self.by_model[model] -= count
            if not self.by_model[model]:
                del self.by_model[model]
        if keys:
            self.on_evicted(keys)

    def _held(self) -> Mask:
        """The slots that are pinned or taken."""
        held = self._index.pinned_slots()
        for _, taken in list(self._holdings.values()):
            held[list(taken)] = True
        return held

    def _derive_free(self) -> None:
        free = np.flatnonzero(self.owned & ~self._held() & ~self._index.idle_slots())
        self._free = array("i", free[::-1].astype(np.int32).tobytes())  # The lowest goes first.
        self.num_owned = int(np.count_nonzero(self.owned))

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
            self.by_model = Counter(map(model_of, self._index.keys()))
            self._derive_free()
            self.changes += 1
