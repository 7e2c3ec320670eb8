"""The pool's index: where each key is, and which block goes next.

A block is useless without those before it, so only *leaves* wait their turn in the LRU. A block
with children is never touched when they are used. It becomes a leaf when the last of them goes,
and is then the oldest unless it has been used for its own sake. Tails therefore go before heads.
"""

import math
import time
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray
from sortedcontainers import SortedList

from p2p.interface import Entry

# A dict grows by copying itself whole, which would stall a large pool. One of this many keys does
# it in a third of a millisecond.
KEYS_PER_DICT = 8192
# A dict of that size has 10,922 entries, and never reuses one. Copying it before they run out keeps
# Python from doubling it, which would add 20 bytes a key.
EVICTIONS_PER_COPY = 2048

Parents = Sequence[bytes | None]
Mask = NDArray[np.bool_]  # A flag for each slot.


class Index:
    """Not thread-safe. It loops over arrays, since numpy would give up the GIL at every step."""

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._dicts: list[dict[bytes, int]] = [
            {} for _ in range(-(-num_slots // KEYS_PER_DICT) or 1)
        ]
        self._parent_of = np.empty(num_slots, object)  # The garbage collector does not walk these.
        self._last_used = array("q", [0]) * num_slots
        self._evictions = 0
        self._now = 0  # In microseconds. It rises with every use, whatever the clock does.
        self.rebuild([])

    def rebuild(self, pinned: Iterable[int]) -> None:
        """Derive all else from the dicts, which an interrupted change leaves sound."""
        self._key_at = np.empty(self._num_slots, object)
        self._children = array("i", [0]) * self._num_slots
        self._orphans: Counter[bytes] = Counter()  # Children, by a parent that is not here.
        self._pins = array("i", [0]) * self._num_slots
        self._is_idle = bytearray(self._num_slots)
        self.stored = self.pinned = self.idle = 0
        for slot in pinned:
            self.pinned += not self._pins[slot]
            self._pins[slot] += 1
        pins, children, is_idle = self._pins, self._children, self._is_idle
        for slots in filter(None, self._dicts):
            places = list(slots.values())
            self._key_at[places] = np.fromiter(slots, object, len(slots))
            self.stored += len(places)
            for slot in places:
                is_idle[slot] = not pins[slot]
            parents = [parent for parent in self._parent_of[places].tolist() if parent is not None]
            for parent, above in zip(parents, self.find(parents), strict=True):
                if above is None:
                    self._orphans[parent] += 1
                else:
                    children[above] += 1
        self.idle = is_idle.count(1)
        idle = compress(range(is_idle.rfind(1) + 1), is_idle)
        leaves = (slot for slot in idle if not children[slot])
        self._leaves: SortedList[int] = SortedList(map(self._rank, leaves))

    def forget_all(self) -> None:
        """`rebuild` must follow."""
        self._dicts = [{} for _ in self._dicts]

    def restore(self, entries: Iterable[Entry], slots: Iterable[int]) -> None:
        """`rebuild` must follow. Of two entries for one key, the later wins."""
        dicts, parent_of, last_used = self._dicts, self._parent_of, self._last_used
        for entry, slot in zip(entries, slots, strict=True):
            dicts[hash(entry.key) % len(dicts)][entry.key] = slot
            parent_of[slot], last_used[slot] = entry.parent, entry.used_at

    def entries(self) -> Iterator[Entry]:
        """Safe beside a change, though a block that comes or goes meanwhile may be wrong in it."""
        for slots in self._dicts:
            copied = slots.copy()
            yield from map(self.entry, copied, copied.values())

    def entry(self, key: bytes, slot: int) -> Entry:
        return Entry(key, self._parent_of[slot], self._last_used[slot])

    def key_at(self, slot: int) -> bytes | None:
        key: bytes | None = self._key_at[slot]
        return key

    def keys(self) -> list[bytes]:
        """Safe beside a change, since copying one dict does not let go of the GIL."""
        return [key for slots in self._dicts for key in list(slots)]

    def find(self, keys: Iterable[bytes]) -> list[int | None]:
        dicts, count = self._dicts, len(self._dicts)
        if count == 1:
            return list(map(dicts[0].get, keys))
        return [dicts[hash(key) % count].get(key) for key in keys]

    def is_pinned(self, slot: int) -> bool:
        return self._pins[slot] > 0

    def idle_slots(self) -> Mask:
        return np.frombuffer(self._is_idle, np.bool_).copy()

    def pinned_slots(self) -> Mask:
        return np.frombuffer(self._pins, np.int32) > 0

    @property
    def least_value(self) -> float:
        """That of the block which would go next."""
        return self._leaves[0] // self._num_slots if self._leaves else math.inf

    def move(self, source: int, target: int) -> None:
        """An idle block's bytes have been copied to a free slot."""
        key = self._key_at[source]
        for column in (self._key_at, self._parent_of, self._last_used, self._children):
            column[target] = column[source]
        self._dicts[hash(key) % len(self._dicts)][key] = target
        self._key_at[source] = self._parent_of[source] = None
        self._is_idle[source], self._is_idle[target] = False, True
        if not self._children[target]:
            self._leaves.remove(self._rank(source))
            self._leaves.add(self._rank(target))

    def pin(self, slots: Iterable[int]) -> None:
        pins, is_idle, children, woken = self._pins, self._is_idle, self._children, 0
        for slot in slots:
            pins[slot] += 1
            if is_idle[slot]:
                is_idle[slot] = False
                woken += 1
                if not children[slot]:
                    self._leaves.remove(self._rank(slot))
        self.pinned, self.idle = self.pinned + woken, self.idle - woken

    def unpin(self, slots: Iterable[int], is_use: bool = True) -> list[int]:
        """Returns the slots that this frees, whose blocks were forgotten while they were pinned."""
        pins, is_idle, children, key_at = self._pins, self._is_idle, self._children, self._key_at
        last_used, now, rested, freed = self._last_used, self._tick(), 0, []
        for slot in slots:
            pins[slot] = count = pins[slot] - 1
            if is_use:
                last_used[slot] = now
            if count:
                continue
            if key_at[slot] is None:
                freed.append(slot)
                continue
            is_idle[slot] = True
            rested += 1
            if not children[slot]:
                self._leaves.add(self._rank(slot))
        self.pinned, self.idle = self.pinned - rested - len(freed), self.idle + rested
        return freed

    def revalue(self, entries: Sequence[Entry]) -> None:
        """Raise the last use of those that are here to their entries'."""
        now = self._tick()
        for entry, slot in zip(entries, self.find(entry.key for entry in entries), strict=True):
            if slot is not None and self._last_used[slot] < (used_at := min(entry.used_at, now)):
                if is_leaf := self._is_idle[slot] and not self._children[slot]:
                    self._leaves.remove(self._rank(slot))
                self._last_used[slot] = used_at
                if is_leaf:
                    self._leaves.add(self._rank(slot))

    def add(
        self,
        keys: Sequence[bytes],
        parents: Parents,
        slots: Sequence[int],
        used_at: Sequence[int] | None = None,
    ) -> list[int]:
        """Pin each key in its slot, or in the one that it already has. Returns where."""
        now, homes = self._tick(), list(slots)
        times = [min(at, now) for at in used_at] if used_at else [now] * len(keys)
        if self._is_new_chain(keys, parents):
            self._add_chain(keys, parents[0], slots, times)
            return homes
        for at, key in enumerate(keys):
            if (home := self._find(key)) is None:
                self._add_chain([key], parents[at], [slots[at]], [times[at]])
            else:
                self.pin([home])
                homes[at] = home
        return homes

    def _is_new_chain(self, keys: Sequence[bytes], parents: Parents) -> bool:
        """Nearly every store is one: a run of one prompt, none of which is here."""
        is_run = len(keys) > 1 and parents[1:] == keys[:-1] and len(set(keys)) == len(keys)
        return is_run and parents[0] not in keys and self.find(keys).count(None) == len(keys)

    def _add_chain(
        self, keys: Sequence[bytes], parent: bytes | None, slots: Sequence[int], times: list[int]
    ) -> None:
        dicts, children, pins, last_used = self._dicts, self._children, self._pins, self._last_used
        parent, above = self._adopt(parent)
        if above is not None:
            children[above] += 1
        if len(keys) == 1:
            self._parent_of[slots[0]], self._key_at[slots[0]] = parent, keys[0]
        else:  # Numpy keeps the GIL for an array of objects.
            chain, places = np.fromiter((parent, *keys), object), np.array(slots)
            self._parent_of[places], self._key_at[places] = chain[:-1], chain[1:]
        count = len(dicts)
        for key, slot, at in zip(keys, slots, times, strict=True):
            last_used[slot], children[slot], pins[slot] = at, 1, 1
            dicts[hash(key) % count][key] = slot
        children[slots[-1]] = 0
        if self._orphans:
            for key, slot in zip(keys, slots, strict=True):
                children[slot] += self._orphans.pop(key, 0)
        self.stored, self.pinned = self.stored + len(keys), self.pinned + len(keys)

    def evict(
        self, count: int, used_before: Sequence[int] | None = None
    ) -> tuple[list[bytes], list[int]]:
        """Forget up to `count` idle blocks. Returns their keys and their slots.

        With `used_before`, each must be a leaf that was last used before its own time there.
        """
        keys, slots, leaves, children = [], [], self._leaves, self._children
        slot, scanned = None, 0
        for number in range(min(count, self.idle)):
            if slot is None and leaves:
                slot = leaves.pop(0) % self._num_slots
            if used_before and (slot is None or self._last_used[slot] >= used_before[number]):
                break
            if slot is None:  # All that is left is above a pinned block.
                slot = scanned = self._is_idle.index(True, scanned)
                self._orphans[self._key_at[slot]] = children[slot]
            key, parent, rank = self._key_at[slot], self._parent_of[slot], self._last_used[slot]
            del self._dicts[hash(key) % len(self._dicts)][key]
            self._key_at[slot] = self._parent_of[slot] = None
            self._is_idle[slot] = False
            keys.append(key)
            slots.append(slot)
            slot = self._disown(parent)
            if slot is not None and self._last_used[slot] > rank:
                leaves.add(self._rank(slot))
                slot = None
        if slot is not None:
            leaves.add(self._rank(slot))
        self.stored, self.idle = self.stored - len(keys), self.idle - len(keys)
        before, self._evictions = self._evictions, self._evictions + len(keys)
        for turn in range(before // EVICTIONS_PER_COPY, self._evictions // EVICTIONS_PER_COPY):
            self._dicts[turn % len(self._dicts)] = dict(self._dicts[turn % len(self._dicts)])
        return keys, slots

    def forget(self, keys: Iterable[bytes]) -> tuple[list[bytes], list[int]]:
        """Returns those that were here, and the slots that are free now and not when unpinned."""
        gone, freed, children = [], [], self._children
        for key in keys:
            if (slot := self._dicts[hash(key) % len(self._dicts)].pop(key, None)) is None:
                continue
            gone.append(key)
            if children[slot]:
                self._orphans[key], children[slot] = children[slot], 0
            elif self._is_idle[slot]:
                self._leaves.remove(self._rank(slot))
            if self._is_idle[slot]:
                freed.append(slot)
            parent = self._parent_of[slot]
            self._key_at[slot], self._parent_of[slot], self._is_idle[slot] = None, None, False
            if (above := self._disown(parent)) is not None:
                self._leaves.add(self._rank(above))
        self.stored, self.idle = self.stored - len(gone), self.idle - len(freed)
        return gone, freed

    def _tick(self) -> int:
        self._now = now = max(self._now + 1, time.time_ns() // 1000)
        return now

    def _find(self, key: bytes) -> int | None:
        return self._dicts[hash(key) % len(self._dicts)].get(key)

    def _rank(self, slot: int) -> int:
        return self._last_used[slot] * self._num_slots + slot

    def _adopt(self, parent: bytes | None) -> tuple[bytes | None, int | None]:
        """A parent is about to gain a child. Returns our own copy of its key, and its slot."""
        if parent is None:
            return None, None
        if (slot := self._find(parent)) is None:
            self._orphans[parent] += 1
            return parent, None
        if self._is_idle[slot] and not self._children[slot]:
            self._leaves.remove(self._rank(slot))
        return self._key_at[slot], slot

    def _disown(self, parent: bytes | None) -> int | None:
        """A parent has lost a child. Returns its slot, if that makes it an idle leaf."""
        if parent is None:
            return None
        if (slot := self._find(parent)) is None:
            if (left := self._orphans.pop(parent) - 1) > 0:
                self._orphans[parent] = left
            return None
        self._children[slot] -= 1
        return slot if self._is_idle[slot] and not self._children[slot] else None
