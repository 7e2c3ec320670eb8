"""The production pool, with separate books on who holds each slot and what is in it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import cast

from kvpeer.contents import block_for
from p2p.interface import ID_BYTES
from tiering.store.index import Parents
from tiering.store.memory import Memory
from tiering.store.pool import Pool
from tiering.store.slots import Lease


@lru_cache(maxsize=128)
def _bytes_for(key: bytes, block_bytes: int) -> bytes:
    return block_for(key, block_bytes).tobytes()


@dataclass(eq=False, slots=True)
class Taking:
    """One taking of a slot. Each is a new object, so reuse can be told from keeping."""

    slot: int
    failed_checksum: bool = False


class LedgerPool(Pool):
    def __init__(self, memory: Memory, block_bytes: int, fail: Callable[[str], None]) -> None:
        super().__init__(memory, block_bytes)
        self.fail = fail
        self.takings: dict[int, Taking] = {}
        self.pin_counts: Counter[int] = Counter()
        self.key_in: dict[int, bytes] = {}

    def holds(self, slot: int, key: bytes) -> bool:
        return _bytes_for(key, self.block_bytes).startswith(self.memory[slot].data)  # No copy.

    def uses(self, other: "LedgerPool", slot: int) -> bool:
        """Whether any byte of the other's slot is taken or pinned here."""
        start, stop = slot * other.block_bytes, (slot + 1) * other.block_bytes
        own = range(start // self.block_bytes, -(-stop // self.block_bytes))
        return any(each in self.takings or each in self.pin_counts for each in own)

    def take(self, lease: Lease, count: int, below: Sequence[int] = ()) -> list[int]:
        slots = super().take(lease, count, below)
        for slot in slots:
            if any(cast(LedgerPool, pool).uses(self, slot) for pool in self.shared.pools):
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
        tenant: int = 0,
    ) -> None:
        self._end_takings(slots)
        for key, slot in zip(keys, slots, strict=True):
            if not self.holds(slot, key):
                self.fail(
                    f"slot {slot} was stored as {key[ID_BYTES:].decode()} with the wrong bytes"
                )
            self.key_in[slot] = key
        super().commit(lease, keys, parents, slots, tenant)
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

    def _move(self, source: int, target: int) -> None:
        if self.uses(self, source) or self.uses(self, target):
            self.fail(f"slot {source} was moved to {target} while one of them was in use")
        super()._move(source, target)
        self.key_in[target] = self.key_in.pop(source)

    def _end_takings(self, slots: Sequence[int]) -> None:
        for slot in slots:
            if self.takings.pop(slot, None) is None:
                self.fail(f"slot {slot} was stored or freed without being taken")
