"""A table's index: where each key is, what is known of its block, and which block goes next.

A block is useless without those before it, so only *leaves* wait their turn, in one queue for each
level of use. A block becomes a leaf when the last of its children goes, so tails go before heads.
"""

import math
import time
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray
from sortedcontainers import SortedList

from p2p.interface import KEPT, Entry
from tiering.store.learner import LEVELS
from tiering.store.worth import LEVEL_OF, MAX_USES, PastUses, Worth

# A dict grows by copying itself whole, which would stall a large pool. One of this many keys does
# it in a sixth of a millisecond.
KEYS_PER_DICT = 4096
# A dict of that size has 5,461 entries, and never reuses one. Copying it before they run out keeps
# Python from doubling it, which would add 20 bytes a key.
EVICTIONS_PER_COPY = 1024
NEW = -1  # As a taken slot's time of computing: that will be when it is stored.

Parents = Sequence[bytes | None]
Mask = NDArray[np.bool_]  # A flag for each slot.
Children = bytes | set[bytes] | None  # Most blocks have one, and a set would take 216 bytes.


class Index:
    """Not thread-safe. It loops over arrays, since numpy would give up the GIL at every step."""

    def __init__(self, num_slots: int, worth: Worth, block_bytes: int) -> None:
        self._num_slots, self._worth, self._block_bytes = num_slots, worth, block_bytes
        self._dicts: list[dict[bytes, int]] = [{} for _ in range(0, num_slots or 1, KEYS_PER_DICT)]
        self._parent_of = np.empty(num_slots, object)  # The garbage collector does not walk these.
        self._last_used, self._uses = array("q", [0]) * num_slots, bytearray(num_slots)
        self.computed_at, self.tenants = array("q", [NEW]) * num_slots, array("q", [0]) * num_slots
        self.past_uses = PastUses(num_slots)
        self._evictions = 0
        self._now = 0  # In microseconds. It rises with every use, whatever the clock does.
        self.rebuild([])

    def rebuild(self, pinned: Iterable[int]) -> None:
        """Derive all else from the dicts, which an interrupted change leaves sound."""
        self._key_at = np.empty(self._num_slots, object)
        self._children = np.empty(self._num_slots, object)
        self._orphans: dict[bytes, Children] = {}  # By a parent that is not here.
        self._pins = array("i", [0]) * self._num_slots
        self._is_idle = bytearray(self._num_slots)
        self.kept: set[bytes] = set()  # Each has a pin that is no lease's.
        pins, children, is_idle, uses = self._pins, self._children, self._is_idle, self._uses
        for slot in pinned:
            pins[slot] += 1
        for slots in filter(None, self._dicts):
            places = list(slots.values())
            self._key_at[places] = np.fromiter(slots, object, len(slots))
            for key, slot, parent in zip(slots, places, self._parent_of[places], strict=True):
                if uses[slot] == KEPT:
                    self.kept.add(key)
                    pins[slot] += 1
                is_idle[slot] = not pins[slot]
                if parent is not None and (above := self._find(parent)) is not None:
                    children[above] = _with(children[above], key)
                elif parent is not None:
                    self._orphans[parent] = _with(self._orphans.get(parent), key)
        self.stored, self.idle = sum(map(len, self._dicts)), is_idle.count(1)
        self.pinned = int(np.count_nonzero(self.pinned_slots()))
        self._leaves: list[SortedList[int]] = [SortedList() for _ in range(LEVELS)]
        for slot in compress(range(is_idle.rfind(1) + 1), is_idle):
            if not children[slot]:
                self._enqueue(slot)

    def forget_all(self) -> None:
        """`rebuild` must follow."""
        self._dicts = [{} for _ in self._dicts]

    def restore(self, entries: Sequence[Entry], slots: Sequence[int]) -> None:
        """`rebuild` must follow. Of two entries for one key, the later wins."""
        dicts, parent_of = self._dicts, self._parent_of
        self.describe(slots, entries)
        for entry, slot in zip(entries, slots, strict=True):
            dicts[hash(entry.key) % len(dicts)][entry.key] = slot
            parent_of[slot] = entry.parent
        self._worth.restored([entry.used_at for entry in entries], self._block_bytes)

    def describe(self, slots: Sequence[int], entries: Iterable[Entry]) -> None:
        """These taken slots are for blocks that have a past."""
        now, last_used, computed_at = self._tick(), self._last_used, self.computed_at
        for slot, entry in zip(slots, entries, strict=False):
            last_used[slot] = entry.used_at if entry.used_at < now else now
            computed_at[slot] = entry.computed_at if entry.computed_at < now else now
            self._uses[slot], self.tenants[slot] = entry.uses, entry.tenant

    def set_origins(
        self, slots: Iterable[int], times: Iterable[int], tenants: Iterable[int]
    ) -> None:
        """A peer has filled these taken slots. One that has been described stays so."""
        now, computed_at = self._tick(), self.computed_at
        for slot, at, tenant in zip(slots, times, tenants, strict=True):
            if computed_at[slot] == NEW:
                self._last_used[slot], self._uses[slot] = now, 0
                computed_at[slot] = at if 0 <= at < now else now
                self.tenants[slot] = tenant if tenant > 0 else 0

    def entries(self) -> Iterator[Entry]:
        """Safe beside a change, though a block that comes or goes meanwhile may be wrong in it."""
        for slots in self._dicts:
            copied = slots.copy()
            yield from map(self.entry, copied, copied.values())

    def entry(self, key: bytes, slot: int) -> Entry:
        return Entry(
            key,
            self._parent_of[slot],
            self._last_used[slot],
            self._uses[slot],
            max(self.computed_at[slot], 0),
            self.tenants[slot],
        )

    def entries_at(self, slots: Iterable[int]) -> list[Entry]:
        """Of those that hold a block."""
        return [self.entry(key, slot) for slot in slots if (key := self._key_at[slot]) is not None]

    def keys_at(self, slots: Iterable[int]) -> list[bytes]:
        """Of those that hold a block."""
        return [key for key in map(self._key_at.__getitem__, slots) if key is not None]

    def keys(self) -> list[bytes]:
        """Safe beside a change, since copying one dict does not let go of the GIL."""
        return [key for slots in self._dicts for key in list(slots)]

    def find(self, keys: Iterable[bytes]) -> list[int | None]:
        dicts, count = self._dicts, len(self._dicts)
        if count == 1:
            return list(map(dicts[0].get, keys))
        return [dicts[hash(key) % count].get(key) for key in keys]

    def parent_of(self, key: bytes) -> bytes | None:
        return None if (slot := self._find(key)) is None else self._parent_of[slot]

    def children(self, key: bytes) -> Iterable[bytes]:
        """Those that are here, whether or not it is."""
        slot = self._find(key)
        children = self._orphans.get(key) if slot is None else self._children[slot]
        return [children] if isinstance(children, bytes) else children or ()

    def is_pinned(self, slot: int) -> bool:
        return self._pins[slot] > 0

    def idle_slots(self) -> Mask:
        return np.frombuffer(self._is_idle, np.bool_).copy()

    def pinned_slots(self) -> Mask:
        return np.frombuffer(self._pins, np.int32) > 0

    @property
    def least_value(self) -> float:
        """That of the block which would go next."""
        return math.inf if (slot := self._least()) is None else self._value(slot)

    def move(self, source: int, target: int) -> None:
        """An idle block's bytes have been copied to a free slot."""
        key = self._key_at[source]
        self.describe([target], [self.entry(key, source)])
        for column in (self._key_at, self._parent_of, self._children):
            column[target] = column[source]
        self._dicts[hash(key) % len(self._dicts)][key] = target
        self._key_at[source] = self._parent_of[source] = self._children[source] = None
        self._is_idle[source], self._is_idle[target] = False, True
        if not self._children[target]:
            self._dequeue(source)
            self._enqueue(target)

    def pin(self, slots: Iterable[int]) -> None:
        pins, is_idle, children, woken = self._pins, self._is_idle, self._children, 0
        for slot in slots:
            pins[slot] += 1
            if is_idle[slot]:
                is_idle[slot] = False
                woken += 1
                if not children[slot]:
                    self._dequeue(slot)
        self.pinned, self.idle = self.pinned + woken, self.idle - woken

    def unpin(self, slots: Iterable[int], is_use: bool = True) -> list[int]:
        """Returns the slots that this frees, whose blocks were forgotten while they were pinned.

        Pins that overlap count as one use, since one request takes several.
        """
        pins, is_idle, children, key_at = self._pins, self._is_idle, self._children, self._key_at
        last_used, uses, now, rested, freed = self._last_used, self._uses, self._tick(), [], []
        for slot in slots:
            pins[slot] = count = pins[slot] - 1
            if is_use:
                last_used[slot] = now
            if count:
                continue
            if key_at[slot] is None:
                freed.append(slot)
                continue
            if is_use and uses[slot] < MAX_USES:
                uses[slot] += 1
            is_idle[slot] = True
            rested.append(slot)
            if not children[slot]:
                self._enqueue(slot)
        self.pinned, self.idle = self.pinned - len(rested) - len(freed), self.idle + len(rested)
        if is_use:
            keys, counts = map(key_at.__getitem__, rested), map(uses.__getitem__, rested)
            self._worth.used(keys, counts, self._block_bytes)
        return freed

    def revalue(self, entries: Sequence[Entry], most_kept: int) -> None:
        """Raise the last use and the uses of those that are here to their entries'."""
        found = zip(entries, self.find(entry.key for entry in entries), strict=True)
        here = {slot: entry for entry, slot in found if slot is not None}
        now = self._tick()
        self.pin(here)
        for slot, entry in here.items():
            self._last_used[slot] = max(self._last_used[slot], min(entry.used_at, now))
            if self._uses[slot] < entry.uses:
                self._uses[slot] = entry.uses
                self._keep_if_marked(slot, most_kept)
        self.unpin(here, is_use=False)

    def stop_keeping(self, keys: Iterable[bytes]) -> list[int]:
        """Returns the slots that this frees."""
        kept = self.kept.intersection(keys)
        slots = [slot for slot in self.find(kept) if slot is not None]
        self.kept -= kept
        for slot in slots:
            self._uses[slot] = MAX_USES
        return self.unpin(slots, is_use=False)

    def add(
        self,
        keys: Sequence[bytes],
        parents: Parents,
        slots: Sequence[int],
        tenant: int,
        most_kept: int,
    ) -> list[int]:
        """Pin each key in its slot, or in the one that it already has. Returns where."""
        now, homes, stored = self._tick(), list(slots), self.stored
        last_used, uses, computed_at = self._last_used, self._uses, self.computed_at
        for slot, past_uses in zip(slots, self.past_uses.recall(keys), strict=True):
            if computed_at[slot] == NEW:
                last_used[slot], uses[slot], computed_at[slot] = now, past_uses, now
                self.tenants[slot] = 0
            elif uses[slot] < past_uses:
                uses[slot] = past_uses
        if self._is_new_chain(keys, parents):
            self._add_chain(keys, parents[0], slots, tenant, most_kept)
        else:
            for at, key in enumerate(keys):
                if (home := self._find(key)) is None:
                    self._add_chain([key], parents[at], [slots[at]], tenant, most_kept)
                else:
                    self.pin([home])
                    homes[at] = home
        self._worth.stored((self.stored - stored) * self._block_bytes, now)
        return homes

    def _is_new_chain(self, keys: Sequence[bytes], parents: Parents) -> bool:
        """Nearly every store is one: a run of one prompt, none of which is here."""
        is_run = len(keys) > 1 and parents[1:] == keys[:-1] and len(set(keys)) == len(keys)
        return is_run and parents[0] not in keys and self.find(keys).count(None) == len(keys)

    def _add_chain(
        self,
        keys: Sequence[bytes],
        parent: bytes | None,
        slots: Sequence[int],
        tenant: int,
        most_kept: int,
    ) -> None:
        dicts, children, pins, uses = self._dicts, self._children, self._pins, self._uses
        parent, above = self._adopt(parent, keys[0])
        if len(keys) == 1:
            self._parent_of[slots[0]], self._key_at[slots[0]] = parent, keys[0]
        else:  # Numpy keeps the GIL for an array of objects.
            chain, places = np.fromiter((parent, *keys, None), object), np.array(slots)
            self._parent_of[places], self._key_at[places] = chain[:-2], chain[1:-1]
            children[places] = chain[2:]
        count, tenants = len(dicts), self.tenants
        tenant = tenant or (0 if above is None else tenants[above])
        for key, slot in zip(keys, slots, strict=True):
            pins[slot] = 1
            dicts[hash(key) % count][key] = slot
            if tenant and not tenants[slot]:
                tenants[slot] = tenant
            if uses[slot] == KEPT:
                self._keep_if_marked(slot, most_kept)
        if self._orphans:
            for key, slot in zip(keys, slots, strict=True):
                if orphans := self._orphans.pop(key, None):
                    children[slot] = _with(orphans, children[slot]) if children[slot] else orphans
        self.stored, self.pinned = self.stored + len(keys), self.pinned + len(keys)

    def evict(self, count: int, below: Sequence[float] = ()) -> tuple[list[bytes], list[int]]:
        """Forget up to `count` idle blocks. Returns their keys and their slots.

        With `below`, each must be a leaf that is worth less than its own value there.
        """
        last_used, uses, keys, slots = self._last_used, self._uses, [], []
        slot, scanned = None, 0
        for number in range(min(count, self.idle)):
            if slot is None and (slot := self._least()) is not None:
                self._dequeue(slot)
            if below and (slot is None or self._value(slot) >= below[number]):
                break
            if slot is None:  # All that is left is above a pinned block.
                slot = scanned = self._is_idle.index(True, scanned)
            key, gone = self._key_at[slot], slot
            keys.append(key)
            slots.append(slot)
            slot = self._remove(key, slot)
            if slot is not None and (last_used[slot] > last_used[gone] or uses[slot] > uses[gone]):
                self._enqueue(slot)
                slot = None
        if slot is not None:
            self._enqueue(slot)
        self.past_uses.remember(keys, map(uses.__getitem__, slots))
        self._worth.evicted(map(last_used.__getitem__, slots), self._tick())
        self.stored, self.idle = self.stored - len(keys), self.idle - len(keys)
        before, self._evictions = self._evictions, self._evictions + len(keys)
        for turn in range(before // EVICTIONS_PER_COPY, self._evictions // EVICTIONS_PER_COPY):
            self._dicts[turn % len(self._dicts)] = dict(self._dicts[turn % len(self._dicts)])
        return keys, slots

    def forget(self, keys: Sequence[bytes]) -> tuple[list[bytes], list[int]]:
        """Returns those that were here, and the slots that are free now and not when unpinned."""
        gone, freed = [], self.stop_keeping(keys)
        for key in keys:
            if (slot := self._find(key)) is None:
                continue
            gone.append(key)
            if self._is_idle[slot]:
                freed.append(slot)
                if not self._children[slot]:
                    self._dequeue(slot)
            if (above := self._remove(key, slot)) is not None:
                self._enqueue(above)
        self.stored, self.idle = self.stored - len(gone), self.idle - len(freed)
        return gone, freed

    def _tick(self) -> int:
        self._now = now = max(self._now + 1, time.time_ns() // 1000)
        return now

    def _find(self, key: bytes) -> int | None:
        return self._dicts[hash(key) % len(self._dicts)].get(key)

    def _keep_if_marked(self, slot: int, most_kept: int) -> None:
        """For a slot that is pinned just now."""
        if self._uses[slot] == KEPT and len(self.kept) < most_kept:
            self.kept.add(self._key_at[slot])
            self._pins[slot] += 1
        else:
            self._uses[slot] = min(self._uses[slot], MAX_USES)

    # The leaves

    def _value(self, slot: int) -> int:
        return self._worth.value(self._last_used[slot], self._uses[slot])

    def _least(self) -> int | None:
        firsts = [queue[0] % self._num_slots for queue in self._leaves if queue]
        return firsts[0] if len(firsts) == 1 else min(firsts, key=self._value, default=None)

    def _enqueue(self, slot: int) -> None:
        self._leaves[LEVEL_OF[self._uses[slot]]].add(self._rank(slot))

    def _dequeue(self, slot: int) -> None:
        self._leaves[LEVEL_OF[self._uses[slot]]].remove(self._rank(slot))

    def _rank(self, slot: int) -> int:
        return self._last_used[slot] * self._num_slots + slot

    # Parents and children

    def _adopt(self, parent: bytes | None, child: bytes) -> tuple[bytes | None, int | None]:
        """Returns our own copy of the parent's key, and its slot."""
        if parent is None:
            return None, None
        if (slot := self._find(parent)) is None:
            self._orphans[parent] = _with(self._orphans.get(parent), child)
            return parent, None
        if self._is_idle[slot] and not self._children[slot]:
            self._dequeue(slot)
        self._children[slot] = _with(self._children[slot], child)
        return self._key_at[slot], slot

    def _remove(self, key: bytes, slot: int) -> int | None:
        """For a block that is in no queue. Returns its parent's slot, if now an idle leaf."""
        dicts, children, parent = self._dicts, self._children, self._parent_of[slot]
        del dicts[hash(key) % len(dicts)][key]
        self._key_at[slot] = self._parent_of[slot] = None
        self._is_idle[slot] = False
        if children[slot]:
            self._orphans[key], children[slot] = children[slot], None
        if parent is None:
            return None
        if (above := dicts[hash(parent) % len(dicts)].get(parent)) is None:
            if others := _without(self._orphans.pop(parent), key):
                self._orphans[parent] = others
            return None
        others = children[above]
        children[above] = others = None if others is key else _without(others, key)
        return above if self._is_idle[above] and not others else None


def _with(children: Children, key: bytes) -> Children:
    if isinstance(children, set):
        children.add(key)
        return children
    return key if children is None else {children, key}


def _without(children: Children, key: bytes) -> Children:
    if not isinstance(children, set):
        return None
    children.remove(key)
    return children if len(children) > 1 else children.pop()
