"""The production pool, with separate books on who holds each slot and what is in it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from tiering.pool import Pool

_PATTERN_BYTES = 16


@lru_cache(maxsize=128)
def block_for(key: bytes, block_bytes: int) -> bytes:
    """The only bytes that are ever stored under `key`."""
    return key.ljust(_PATTERN_BYTES) * (block_bytes // _PATTERN_BYTES)


@dataclass(eq=False, slots=True)
class Lease:
    """One spell of a slot being taken. Each is a new object, so reuse can be told from keeping."""

    slot: int
    failed_checksum: bool = False


class LedgerPool(Pool):
    def __init__(self, num_slots: int, block_bytes: int, fail: Callable[[str], None]) -> None:
        super().__init__(num_slots, block_bytes)
        self.fail = fail
        self.leases: dict[int, Lease] = {}
        self.pin_counts: Counter[int] = Counter()
        self.key_in: dict[int, bytes] = {}

    def holds(self, slot: int, key: bytes) -> bool:
        return block_for(key, self.block_bytes).startswith(self.memory[slot].data)  # No copy.

    def take(self, count: int) -> list[int]:
        slots = super().take(count)
        for slot in slots:
            if slot in self.leases or slot in self.pin_counts:
                self.fail(f"slot {slot} was taken while it was in use")
            self.leases[slot] = Lease(slot)
            self.key_in.pop(slot, None)
            self.memory[slot, 0] = 0  # Or a block that was evicted from here could pass for new.
        return slots

    def give_back(self, slots: Sequence[int]) -> None:
        self._end_leases(slots)
        super().give_back(slots)

    def commit(
        self, keys: Sequence[bytes], parents: Sequence[bytes | None], slots: Sequence[int]
    ) -> list[int]:
        self._end_leases(slots)
        for key, slot in zip(keys, slots, strict=True):
            if not self.holds(slot, key):
                self.fail(f"slot {slot} was stored as {key.decode()} with the wrong bytes")
            self.key_in[slot] = key
        homes = super().commit(keys, parents, slots)
        self.pin_counts.update(homes)
        return homes

    def pin(self, keys: Sequence[bytes]) -> list[int | None]:
        slots = super().pin(keys)
        self.pin_counts.update(slot for slot in slots if slot is not None)
        return slots

    def pin_leading(self, keys: Sequence[bytes]) -> list[int]:
        slots = super().pin_leading(keys)
        self.pin_counts.update(slots)
        return slots

    def unpin(self, slots: Sequence[int | None]) -> None:
        for slot in slots:
            if slot is None:
                continue
            if slot not in self.pin_counts:
                self.fail(f"slot {slot} was unpinned more often than it was pinned")
            if (count := self.pin_counts.pop(slot, 0) - 1) > 0:
                self.pin_counts[slot] = count
        super().unpin(slots)

    def _end_leases(self, slots: Sequence[int]) -> None:
        for slot in slots:
            if self.leases.pop(slot, None) is None:
                self.fail(f"slot {slot} was stored or freed without being taken")
