"""The production pool, with separate books on who holds each slot and what is in it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from kvpeer.contents import block_for
from tiering.store.index import Parents
from tiering.store.pool import Pool
from tiering.store.shelf import Lease


@lru_cache(maxsize=128)
def _bytes_for(key: bytes, block_bytes: int) -> bytes:
    return block_for(key, block_bytes).tobytes()


@dataclass(eq=False, slots=True)
class Taking:
    """One taking of a slot. Each is a new object, so reuse can be told from keeping."""

    slot: int
    failed_checksum: bool = False


class LedgerPool(Pool):
    def __init__(self, num_slots: int, block_bytes: int, fail: Callable[[str], None]) -> None:
        super().__init__(num_slots, block_bytes)
        self.fail = fail
        self.takings: dict[int, Taking] = {}
        self.pin_counts: Counter[int] = Counter()
        self.key_in: dict[int, bytes] = {}

    def holds(self, slot: int, key: bytes) -> bool:
        return _bytes_for(key, self.block_bytes).startswith(self.memory[slot].data)  # No copy.

    def take(self, lease: Lease, count: int, used_at: Sequence[int] | None = None) -> list[int]:
        slots = super().take(lease, count, used_at)
        for slot in slots:
            if slot in self.takings or slot in self.pin_counts:
                self.fail(f"slot {slot} was taken while it was in use")
            self.takings[slot] = Taking(slot)
            self.key_in.pop(slot, None)
            self.memory[slot, :8] = 0  # Or a block evicted from here could pass for new.
        return slots

    def give_back(self, lease: Lease) -> None:
        self._end_takings(list(lease.taken))
        super().give_back(lease)

    def commit(
        self,
        lease: Lease,
        keys: Sequence[bytes],
        parents: Parents,
        slots: Sequence[int],
        used_at: Sequence[int] | None = None,
    ) -> None:
        self._end_takings(slots)
        for key, slot in zip(keys, slots, strict=True):
            if not self.holds(slot, key):
                self.fail(f"slot {slot} was stored as {key.decode()} with the wrong bytes")
            self.key_in[slot] = key
        super().commit(lease, keys, parents, slots, used_at)
        self.pin_counts.update(slot for slot in self.find(keys) if slot is not None)

    def pin(self, lease: Lease, keys: Sequence[bytes]) -> list[int | None]:
        slots = super().pin(lease, keys)
        self.pin_counts.update(slot for slot in slots if slot is not None)
        return slots

    def pin_leading(self, lease: Lease, keys: Sequence[bytes]) -> list[int]:
        slots = super().pin_leading(lease, keys)
        self.pin_counts.update(slots)
        return slots

    def unpin(self, lease: Lease, most: int | None = None) -> None:
        before = lease.pinned[:]
        super().unpin(lease, most)
        for slot in before[len(lease.pinned) :]:
            if slot not in self.pin_counts:
                self.fail(f"slot {slot} was unpinned more often than it was pinned")
            if (count := self.pin_counts.pop(slot, 0) - 1) > 0:
                self.pin_counts[slot] = count

    def _end_takings(self, slots: Sequence[int]) -> None:
        for slot in slots:
            if self.takings.pop(slot, None) is None:
                self.fail(f"slot {slot} was stored or freed without being taken")
