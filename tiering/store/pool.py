"""The pool at one block size: a table whose slots are rows of the node's memory."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from p2p.interface import ID_BYTES, UNKNOWN, completed, sums_of
from tiering.store.index import Mask, Parents
from tiering.store.slots import KeysListener, Lease, SlotTable, UnpinnedRead, atomic

if TYPE_CHECKING:
    from tiering.store.memory import Memory

# This much is summed in about 2 ms. Whoever stores more leaves it to another thread.
QUICK_SUM_BYTES = 16 << 20
MOST_MOVED_BYTES = 64 << 20  # When room changes hands. That holds the lock for about 10 ms.
# Every slot costs 75 bytes, stored or not. Tiny blocks get only part of a large pool or disk.
MAX_SLOTS = 1 << 26
RESERVED_SHARE = 1 / 16  # Of the room. One model's pins cannot keep it from others that are in use.


class Pool(SlotTable):
    def __init__(self, memory: "Memory", block_bytes: int) -> None:
        num_slots = min(memory.size // block_bytes, MAX_SLOTS)
        super().__init__(num_slots, block_bytes, memory.worth, owns_all=False)
        self.bytes, self.shared = memory.bytes, memory
        size = self.num_slots * block_bytes
        self.memory = np.frombuffer(memory.mapping, np.uint8, size).reshape(-1, block_bytes)
        self.models_in_use = 0  # Those that have engines.
        self.keeps_sums = False
        self.on_unsummed: KeysListener = lambda keys: None

    # Each model's share

    def available_to(self, model: bytes) -> int:
        """How many more slots it could pin or take, counting those that other sizes can spare."""
        return self._share_left(model) + self.shared.spare_for(self, must_evict=True)

    def unused(self) -> int:
        return self.count().unused + self.shared.spare_for(self, must_evict=False)

    def pin(self, lease: Lease, keys: Sequence[bytes]) -> list[int | None]:
        if self.models_in_use <= 1:
            return super().pin(lease, keys)
        allowed = self._within_share(lease, keys)
        return super().pin(lease, allowed) + [None] * (len(keys) - len(allowed))

    def pin_leading(self, lease: Lease, keys: Sequence[bytes]) -> list[int]:
        is_shared = self.models_in_use > 1
        return super().pin_leading(lease, self._within_share(lease, keys) if is_shared else keys)

    def take(self, lease: Lease, count: int, below: Sequence[int] = ()) -> list[int]:
        if len(self._free) < count:
            self.shared.make_room(self, count, min(below, default=None))
        if self.models_in_use > 1:
            count = min(count, self._share_left(lease.model, count))
        return super().take(lease, count, below[:count])

    def _share_left(self, model: bytes, enough: float = math.inf) -> int:
        """The last slots are kept for those models that hold few, so that none is starved."""
        available = self.count().available
        if self.models_in_use <= 1:
            return available
        reserve = int(self.num_owned * RESERVED_SHARE)
        if available - reserve >= enough:
            return available - reserve
        leases = filter(None, (reference() for reference in list(self._holdings)))
        held = sum(len(each.pinned) + len(each.taken) for each in leases if each.model == model)
        own_part = -(-reserve // (self.models_in_use - 1))
        return max(available - reserve, min(own_part - held, available), 0)

    def _within_share(self, lease: Lease, keys: Sequence[bytes]) -> Sequence[bytes]:
        if (left := self._share_left(lease.model, len(keys))) < len(keys):
            for at, slot in enumerate(self.find(keys)):
                left -= slot is not None and not self._index.is_pinned(slot)
                if left < 0:
                    return keys[:at]
        return keys

    # Room that changes hands. Only `Memory` calls these.

    @atomic
    def occupancy(self) -> tuple[Mask, Mask]:
        """The slots that are held, and those that have idle blocks."""
        return self._held(), self._index.idle_slots()

    @atomic
    def adopt(self, slots: Mask) -> None:
        if (slots & ~self.owned).any():
            self.owned |= slots
            self._derive_free()
            self.changes += 1

    @atomic
    def give_up(self, slots: Mask) -> None:
        """All but those that are held. Their blocks move to other slots, as far as time allows."""
        leaving, index = slots & self.owned & ~self._held(), self._index
        blocks = int(np.count_nonzero(leaving & index.idle_slots()))
        free_elsewhere = len(self._free) - (int(np.count_nonzero(leaving)) - blocks)
        self._evict(max(blocks - free_elsewhere, 0))
        self.owned &= ~leaving
        self._derive_free()
        staying = np.flatnonzero(leaving & index.idle_slots()).tolist()
        movable = min(MOST_MOVED_BYTES // self.block_bytes, len(self._free))
        for source in staying[:movable]:
            self._move(source, self._free.pop())
        self._drop(index.keys_at(staying[movable:]))
        self._derive_free()

    def _move(self, source: int, target: int) -> None:
        for read in self._reads:
            read.intact.discard(source)
        self.memory[target], self.sums[target] = self.memory[source], self.sums[source]
        self._index.move(source, target)

    # Checksums

    def commit(
        self,
        lease: Lease,
        keys: Sequence[bytes],
        parents: Parents,
        slots: Sequence[int],
        tenant: int = 0,
    ) -> None:
        self.process.require_current()
        kept = self.sums
        is_unsummed = self.keeps_sums and UNKNOWN in map(kept.__getitem__, slots)
        if is_unsummed and len(slots) * self.block_bytes <= QUICK_SUM_BYTES:
            for slot, sum in zip(slots, self.sums_now(keys, slots), strict=True):
                kept[slot] = kept[slot] or sum
            is_unsummed = False
        super().commit(lease, keys, parents, slots, tenant)
        if is_unsummed:
            self.on_unsummed(keys)

    def sums_now(self, keys: Sequence[bytes], slots: Sequence[int]) -> list[int]:
        return sums_of(self.bytes, self.block_bytes, [key[ID_BYTES:] for key in keys], slots)

    def sum(self, read: UnpinnedRead) -> None:
        """Give the read the sums that it lacks, and keep them."""
        if UNKNOWN in read.sums:
            keys = [entry.key[ID_BYTES:] for entry in read.entries]
            read.sums = completed(read.sums, self.bytes, self.block_bytes, keys, read.slots)
            self.keep_sums(read)

    def pieces(self, keys: Sequence[bytes]) -> list[Sequence[bytes]]:
        """Runs of keys that are each a few milliseconds of work."""
        size = max(1, min(QUICK_SUM_BYTES // self.block_bytes, 2048))
        return [keys[start : start + size] for start in range(0, len(keys), size)]
