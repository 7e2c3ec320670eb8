"""The block pool: bounded slots, an index by key, pins, and prefix-aware LRU.

A slot is in exactly one place:

    free       nobody's
    taken      being filled, or in quarantine; not in the index
    pinned     in use, so it cannot be evicted
    idle       in the index, waiting its turn in the LRU

A block is useless without those before it, so whenever a block goes idle its ancestors are made
more recent than it. Tails therefore go before heads.
"""

import mmap
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import takewhile

import numpy as np

KeysListener = Callable[[Sequence[bytes]], None]


class Pool:
    """Thread-safe. The lock covers the index alone, and is never held while blocks are copied."""

    def __init__(self, num_slots: int, block_bytes: int) -> None:
        self.num_slots, self.block_bytes = num_slots, block_bytes
        # Shared, so that it can be mapped a second time as the window that peers write through.
        buffer = mmap.mmap(-1, num_slots * block_bytes, flags=mmap.MAP_SHARED)
        self.memory = np.frombuffer(buffer, np.uint8).reshape(num_slots, block_bytes)
        self.on_stored: KeysListener = lambda keys: None
        self.on_evicted: KeysListener = lambda keys: None
        self._lock = threading.Lock()
        self._slot_of: dict[bytes, int] = {}
        self._entry_at: dict[int, tuple[bytes, bytes | None]] = {}  # The key, and its parent.
        self._pins: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # The next to go is first.
        self._free: list[int] = []
        self._never_used = 0  # This slot and all after it are free too.

    @property
    def stored(self) -> int:
        return len(self._slot_of)

    @property
    def pinned(self) -> int:
        return len(self._pins)

    @property
    def unused(self) -> int:
        """Slots that can be taken without evicting anything."""
        return len(self._free) + self.num_slots - self._never_used

    @property
    def taken(self) -> int:
        with self._lock:
            return self.num_slots - self.unused - len(self._idle) - len(self._pins)

    def keys(self) -> list[bytes]:
        with self._lock:
            return list(self._slot_of)

    def find(self, keys: Sequence[bytes]) -> list[int | None]:
        with self._lock:
            return list(map(self._slot_of.get, keys))

    def has_room_for(self, keys: Sequence[bytes]) -> bool:
        """Whether all of these could be held pinned at once."""
        with self._lock:
            needed = sum(self._slot_of.get(key) not in self._pins for key in keys)
            return needed <= self.unused + len(self._idle)

    def pin(self, keys: Sequence[bytes]) -> list[int | None]:
        with self._lock:
            slots = list(map(self._slot_of.get, keys))
            for slot in slots:
                if slot is not None:
                    self._pin(slot)
            return slots

    def pin_leading(self, keys: Sequence[bytes]) -> list[int]:
        with self._lock:
            slots = [self._slot_of[key] for key in takewhile(self._slot_of.__contains__, keys)]
            for slot in slots:
                self._pin(slot)
            return slots

    def unpin(self, slots: Sequence[int | None]) -> None:
        """`slots` are in prefix order, as `pin` gave them."""
        with self._lock:
            head = None
            for slot in reversed(slots):
                if slot is None:
                    continue
                if count := self._pins.pop(slot) - 1:
                    self._pins[slot] = count
                elif slot in self._entry_at:
                    self._idle[slot], head = None, slot
                else:
                    self._free.append(slot)  # The pool was cleared while it was pinned.
            if head is not None:
                self._refresh_ancestors(head)

    def take(self, count: int) -> list[int]:
        """Up to `count` slots to fill, evicting if need be. Commit or give back each one."""
        with self._lock:
            slots = [self._free.pop() for _ in range(min(count, len(self._free)))]
            fresh = min(count - len(slots), self.num_slots - self._never_used)
            slots += range(self._never_used, self._never_used + fresh)
            self._never_used += fresh
            evicted = []
            while len(slots) < count and self._idle:
                slot, _ = self._idle.popitem(last=False)
                key, _ = self._entry_at.pop(slot)
                del self._slot_of[key]
                evicted.append(key)
                slots.append(slot)
            if evicted:
                self.on_evicted(evicted)
        return sorted(slots)  # NIXL merges runs of slots that ascend on both sides.

    def give_back(self, slots: Sequence[int]) -> None:
        with self._lock:
            self._free += slots

    def commit(
        self, keys: Sequence[bytes], parents: Sequence[bytes | None], slots: Sequence[int]
    ) -> list[int]:
        """Index filled slots, and pin them. A key that got here first keeps its own slot."""
        with self._lock:
            homes = []
            for key, parent, slot in zip(keys, parents, slots, strict=True):
                home = self._slot_of.setdefault(key, slot)
                if home == slot:
                    self._entry_at[slot] = (key, parent)
                    self._pins[slot] = 1
                else:
                    self._free.append(slot)
                    self._pin(home)
                homes.append(home)
            self.on_stored(keys)
            return homes

    def clear(self) -> None:
        """Forget every block. One that is pinned keeps its bytes until it is unpinned."""
        with self._lock:
            self.on_evicted(list(self._slot_of))
            self._free += self._idle
            self._idle.clear()
            self._slot_of.clear()
            self._entry_at.clear()

    def _pin(self, slot: int) -> None:
        if slot in self._pins:
            self._pins[slot] += 1
        else:
            self._pins[slot] = 1
            del self._idle[slot]

    def _refresh_ancestors(self, slot: int) -> None:
        for _ in range(len(self._idle)):  # Keys are opaque, so their parents could form a cycle.
            _, parent = self._entry_at[slot]
            above = None if parent is None else self._slot_of.get(parent)
            if above is None or above not in self._idle:
                return  # A pinned ancestor will refresh the rest when it goes idle.
            self._idle.move_to_end(above)
            slot = above
