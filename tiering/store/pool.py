"""The block pool: a shelf whose slots are rows of shared memory."""

import mmap
from collections.abc import Sequence

import numpy as np

from p2p.interface import UNKNOWN, completed, sums_of
from tiering.store.index import Parents
from tiering.store.shelf import Glimpse, KeysListener, Lease, Shelf
from transports.forks import make_private_in_children

# This much is summed in about 2 ms. Whoever stores more leaves it to another thread.
QUICK_SUM_BYTES = 16 << 20


class Pool(Shelf):
    def __init__(self, num_slots: int, block_bytes: int, fd: int = -1) -> None:
        super().__init__(num_slots)
        self.block_bytes = block_bytes
        # Shared, so that it can be mapped a second time as the window that peers write through.
        buffer = mmap.mmap(fd, num_slots * block_bytes, flags=mmap.MAP_SHARED)
        make_private_in_children(buffer)
        self.memory = np.frombuffer(buffer, np.uint8).reshape(num_slots, block_bytes)
        self.bytes = memoryview(buffer)
        self.keeps_sums = False
        self.on_unsummed: KeysListener = lambda keys: None

    def commit(
        self,
        lease: Lease,
        keys: Sequence[bytes],
        parents: Parents,
        slots: Sequence[int],
        used_at: Sequence[int] | None = None,
    ) -> None:
        self.home.require()
        kept = self.sums
        is_unsummed = self.keeps_sums and UNKNOWN in map(kept.__getitem__, slots)
        if is_unsummed and len(slots) * self.block_bytes <= QUICK_SUM_BYTES:
            for slot, sum in zip(slots, self.sums_now(keys, slots), strict=True):
                kept[slot] = kept[slot] or sum
            is_unsummed = False
        super().commit(lease, keys, parents, slots, used_at)
        if is_unsummed:
            self.on_unsummed(keys)

    def sums_now(self, keys: Sequence[bytes], slots: Sequence[int]) -> list[int]:
        return sums_of(self.bytes, self.block_bytes, keys, slots)

    def sum(self, glimpse: Glimpse) -> None:
        """Give the glimpse the sums that it lacks, and keep them."""
        if UNKNOWN in glimpse.sums:
            keys = [entry.key for entry in glimpse.entries]
            glimpse.sums = completed(
                glimpse.sums, self.bytes, self.block_bytes, keys, glimpse.slots
            )
            self.keep_sums(glimpse)

    def pieces(self, keys: Sequence[bytes]) -> list[Sequence[bytes]]:
        """Runs of keys that are each a few milliseconds of work."""
        size = max(1, min(QUICK_SUM_BYTES // self.block_bytes, 2048))
        return [keys[start : start + size] for start in range(0, len(keys), size)]
