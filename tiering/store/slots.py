"""Slots of one size, and the leases that hold them. The pool and the disk each have such tables.

All models whose blocks have that size share one, since each key begins with its model's id.
A slot is in exactly one place:

    elsewhere  its bytes belong to another size's table
    free       nobody's
    taken      one lease's, being filled or in quarantine; not in the index
    pinned     in use by some leases, or *kept* by `kvpeer pin`, so it cannot be evicted
    idle       in the index, waiting its turn

Ctrl-C can stop a change at any line. The leases and the index's keys are written in an order that
keeps them true, so the next change derives the rest again.
"""

import math
import struct
import threading
import time
import weakref
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from itertools import chain, compress
from operator import eq, itemgetter, ne
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np

from p2p.interface import ID_BYTES, TURN_KEYS, UNKNOWN, Entry
from tiering.store.index import NEW, Index, Mask, Parents
from tiering.store.worth import Worth
from transports.forks import OwningProcess

P = ParamSpec("P")
T = TypeVar("T")
Table = TypeVar("Table", bound="SlotTable")
KeysListener = Callable[[Sequence[bytes]], None]

# Python's locks are not fair. Between turns, this is long enough for a waiter to wake and win.
GIVE_WAY_S = 0.0002
KEPT_SHARE = 1 / 4  # Of the room. The rest is always there for engines.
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
    pinned: int  # Apart from those that are kept.
    taken: int
    unused: int  # Slots that can be taken without evicting anything.
    available: int  # Slots that can be taken at all.


def atomic(change: Callable[Concatenate[Table, P], T]) -> Callable[Concatenate[Table, P], T]:
    @wraps(change)
    def run(table: Table, /, *arguments: P.args, **options: P.kwargs) -> T:
        table.process.require_current()  # First, since a fork may have copied the lock held.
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

    def __init__(self, num_slots: int, block_bytes: int, worth: Worth, owns_all: bool) -> None:
        self.num_slots, self.block_bytes, self.worth = num_slots, block_bytes, worth
        self.max_age_s: float | None = None  # Older blocks are not found.
        # A sum belongs to one store of a block, so it is cleared when its slot is taken.
        self.sums = array("Q", [UNKNOWN]) * num_slots
        self.process = OwningProcess()
        self.on_stored: KeysListener = lambda keys: None
        self.on_evicted: KeysListener = lambda keys: None
        self.on_used: Callable[[list[Entry]], None] | None = None
        self.on_freed: Callable[[Sequence[int]], None] = lambda slots: None  # Their bytes remain.
        self.on_room: Callable[[], None] = lambda: None
        self.changes = 0  # Rises whenever there may be more room for some load.
        self._lock = threading.Lock()
        self._is_changing = False
        self._index = Index(num_slots, worth, block_bytes)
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
        return Counts(
            index.stored, index.pinned - len(index.kept), taken, unused, unused + index.idle
        )

    @atomic
    def least_value(self) -> float:
        """That of the block which would be evicted next. With none, it is infinite."""
        return self._index.least_value

    @atomic
    def free_slots(self) -> list[int]:
        return sorted(self._free)

    def keys(self) -> list[bytes]:
        return self._index.keys()

    def entries(self) -> Iterator[Entry]:
        return self._index.entries()

    def find(self, keys: Sequence[bytes]) -> list[int | None]:
        self.process.require_current()
        return self._find(keys)  # It needs no lock, since the answer is only good for now.

    @atomic
    def entries_of(self, keys: Sequence[bytes]) -> list[Entry]:
        """Those of a turn of keys that are here."""
        return self._index.entries_at(slot for slot in self._index.find(keys) if slot is not None)

    @atomic
    def extending(self, keys: Sequence[bytes]) -> list[bytes]:
        """Blocks that follow these in a prompt. It goes on to theirs, for about a turn."""
        found = [child for key in keys for child in self._index.children(key)]
        for key in found:
            if len(found) >= TURN_KEYS:
                break
            found += self._index.children(key)
        return found

    def of_tenant(self, tenant: int) -> list[bytes]:
        return self._keys_where(lambda: np.asarray(self._index.tenants) == tenant)

    def too_old(self) -> list[bytes]:
        return self._keys_where(lambda: np.asarray(self._index.computed_at) < self.oldest)

    def kept_sums(self, keys: Sequence[bytes]) -> list[int]:
        sums = self.sums
        return [UNKNOWN if slot is None else sums[slot] for slot in self.find(keys)]

    def count_unpinned(self, keys: Sequence[bytes]) -> int:
        """How much room it would take to hold all of these pinned."""
        return sum(slot is None or not self._index.is_pinned(slot) for slot in self.find(keys))

    def lease(self, is_use: bool = True, model: bytes = b"") -> Lease:
        self.process.require_current()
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

    def take(self, lease: Lease, count: int, below: Sequence[int] = ()) -> list[int]:
        """Up to `count` slots to fill, evicting if need be.

        Given the value of each of their blocks, it evicts only blocks that are worth less.
        """
        slots: list[int] = []
        for turn in turns(count):
            slots += self._take(lease, len(range(count)[turn]), below[turn])
            if len(slots) < turn.stop:
                break
        return slots

    def commit(
        self,
        lease: Lease,
        keys: Sequence[bytes],
        parents: Parents,
        slots: Sequence[int],
        tenant: int = 0,
    ) -> None:
        """Index filled slots, and pin them. A key that got here first keeps its own slot.

        With no `tenant`, a block has its parent's.
        """
        for turn in turns(len(keys)):
            self._commit(lease, keys[turn], parents[turn], slots[turn], tenant)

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
        if self.process.is_current:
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

    def revalue(self, entries: Sequence[Entry]) -> None:
        """Those that are here were used elsewhere, perhaps more lately or more often."""
        for turn in turns(len(entries)):
            self._revalue(entries[turn])

    @property
    def kept(self) -> set[bytes]:
        return self._index.kept

    @property
    def most_kept(self) -> int:
        return int(min(self.num_owned, self.worth.capacity // self.block_bytes) * KEPT_SHARE)

    @atomic
    def stop_keeping(self, keys: Sequence[bytes]) -> list[bytes]:
        """These and the blocks before them, but for those that a longer kept prefix needs."""
        index, released = self._index, []
        for last in reversed(keys):
            key: bytes | None = last
            while key in index.kept and index.kept.isdisjoint(index.children(key)):
                index.stop_keeping([key])
                released.append(key)
                key = index.parent_of(key)
        self.changes += 1
        return released

    def share_past_uses(self, larger: "SlotTable") -> None:
        self._index.past_uses = larger._index.past_uses

    # What a block brings with it to a taken slot. Without either, it has just been computed.

    @atomic
    def describe(self, slots: Sequence[int], entries: Sequence[Entry]) -> None:
        self._index.describe(slots, entries)

    def origins(self, slots: Sequence[int]) -> bytes:
        """When these pinned blocks were computed, and for whom."""
        columns = self._index.computed_at, self._index.tenants
        numbers = [column[slot] for column in columns for slot in slots]
        return struct.pack(f"<{len(numbers)}q", *numbers)

    @atomic
    def set_origins(self, slots: Sequence[int], origins: bytes | None) -> None:
        """For those that have none yet. With None, nobody knows how old they are."""
        count = len(slots)
        numbers = [0] * 2 * count if origins is None else struct.unpack(f"<{2 * count}q", origins)
        self._index.set_origins(slots, numbers[:count], numbers[count:])

    def are_young(self, slots: Sequence[int]) -> list[bool]:
        oldest, computed_at = self.oldest, self._index.computed_at
        return [computed_at[slot] >= oldest for slot in slots]

    @property
    def oldest(self) -> int:
        """The earliest time of computing that a block may have."""
        return int((time.time() - self.max_age_s) * 1e6) if self.max_age_s else 0

    @atomic
    def restore(self, entries: Sequence[Entry], slots: Sequence[int], sums: Iterable[int]) -> None:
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
        slots = self._find(keys)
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
    def _revalue(self, entries: Sequence[Entry]) -> None:
        self._index.revalue(entries, self.most_kept)

    @atomic
    def _forget(self, keys: Sequence[bytes], unless_changed: UnpinnedRead | None) -> list[bytes]:
        if unless_changed:
            slots = self._index.find(keys)
            keys = [key for key, s in zip(keys, slots, strict=True) if s in unless_changed.intact]
        return self._drop(keys)

    @atomic
    def _evict_and_free(self, count: int, worth: float) -> list[int]:
        slots = self._evict(count, () if worth == math.inf else [worth] * count)
        self._free.extend(slots)
        self.on_freed(slots)
        self.changes += bool(slots)
        return slots

    @atomic
    def _take(self, lease: Lease, count: int, below: Sequence[int]) -> list[int]:
        kept = max(len(self._free) - count, 0)
        slots = self._free[kept:].tolist()
        del self._free[kept:]
        if len(slots) < count:
            slots += self._evict(count - len(slots), below[len(slots) :])
        sums, computed_at = self.sums, self._index.computed_at
        for slot in slots:
            sums[slot], computed_at[slot] = UNKNOWN, NEW
        lease.taken.update(slots)
        return sorted(slots)  # NIXL merges runs of slots that ascend on both sides.

    @atomic
    def _commit(
        self,
        lease: Lease,
        keys: Sequence[bytes],
        parents: Parents,
        slots: Sequence[int],
        tenant: int,
    ) -> None:
        lease.taken.difference_update(slots)
        homes = self._index.add(keys, parents, slots, tenant, self.most_kept)
        lease.pinned.extend(homes)
        is_new = homes == slots
        self.by_model.update(
            map(model_of, keys if is_new else compress(keys, map(eq, slots, homes)))
        )
        if not is_new:
            self._free.extend(spare := list(compress(slots, map(ne, slots, homes))))
            self.on_freed(spare)
        self.changes += 1
        self.on_stored(keys)

    @atomic
    def _unpin(self, lease: Lease) -> None:
        slots = lease.pinned[-TURN_KEYS:]
        del lease.pinned[-TURN_KEYS:]
        self._free.extend(self._index.unpin(slots, lease.is_use))
        if self.on_used and lease.is_use:
            self.on_used(self._index.entries_at(slots))
        self.changes += 1

    @atomic
    def _give_back(self, taken: set[int]) -> None:
        self._free.extend(sorted(taken))
        taken.clear()
        self.changes += 1

    def _find(self, keys: Sequence[bytes]) -> list[int | None]:
        slots, computed_at = self._index.find(keys), self._index.computed_at
        if not (oldest := self.oldest):
            return slots
        return [None if slot is None or computed_at[slot] < oldest else slot for slot in slots]

    @atomic
    def _keys_where(self, choose: Callable[[], Mask]) -> list[bytes]:
        """This looks at every slot, but takes only milliseconds for a million."""
        index = self._index
        slots = np.flatnonzero(choose() & (index.idle_slots() | index.pinned_slots()))
        return index.keys_at(slots.tolist())

    # Under the lock

    def _evict(self, count: int, below: Sequence[float] = ()) -> list[int]:
        keys, slots = self._index.evict(count, below)
        self._lose(keys, slots)
        return slots

    def _drop(self, keys: Sequence[bytes]) -> list[bytes]:
        slots = [slot for slot in self._index.find(keys) if slot is not None]
        gone, freed = self._index.forget(keys)
        self.on_freed(slots)
        self._free.extend(freed)
        self.changes += 1
        self._lose(gone, slots)
        return gone

    def _lose(self, keys: list[bytes], slots: Sequence[int]) -> None:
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
