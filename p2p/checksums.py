"""XXH3 for each block, seeded by its key, so that the right bytes in the wrong slot fail too."""

import struct
import time
from collections.abc import Sequence

from xxhash import xxh3_64, xxh3_64_intdigest

from transports.data import BLANK

# xxhash lets go of the GIL for any input longer than this. Beside an engine that is busy in Python,
# getting it back takes 5 ms, which is far longer than the hashing.
KEEPS_GIL_BYTES = 64 << 10
GIL_WAIT_S = 0.003


UNKNOWN = 0  # In a table of kept sums. A block whose sum is truly 0 is only summed again.


def sums_of(
    pool: memoryview, block_bytes: int, keys: Sequence[bytes], slots: Sequence[int]
) -> list[int]:
    blank = memoryview(bytes(block_bytes if BLANK in slots else 0))
    blocks = [blank if s == BLANK else pool[s * block_bytes : (s + 1) * block_bytes] for s in slots]
    digest = xxh3_64_intdigest if block_bytes <= KEEPS_GIL_BYTES else _LargeBlocks().digest
    return list(map(digest, blocks, map(xxh3_64_intdigest, keys)))


def completed(
    known: list[int],
    pool: memoryview,
    block_bytes: int,
    keys: Sequence[bytes],
    slots: Sequence[int],
) -> list[int]:
    """`known` with its gaps filled. A kept sum is never replaced, or rot would pass for good."""
    if UNKNOWN not in known:
        return known
    if not any(known):
        return sums_of(pool, block_bytes, keys, slots)
    gaps = [at for at, sum in enumerate(known) if sum == UNKNOWN]
    fresh = iter(sums_of(pool, block_bytes, [keys[at] for at in gaps], [slots[at] for at in gaps]))
    return [sum or next(fresh) for sum in known]


def on_the_wire(sums: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(sums)}Q", *sums)


class _LargeBlocks:
    """Lets other threads run while it hashes, until that has once cost it a long wait."""

    def __init__(self) -> None:
        self._keeps_gil = False

    def digest(self, block: memoryview, seed: int) -> int:
        if not self._keeps_gil:
            started_at, used_s = time.perf_counter(), time.thread_time()
            digest = xxh3_64_intdigest(block, seed)
            waited_s = time.perf_counter() - started_at - (time.thread_time() - used_s)
            self._keeps_gil = waited_s > GIL_WAIT_S
            return digest
        state = xxh3_64(seed=seed)
        for at in range(0, len(block), KEEPS_GIL_BYTES):
            state.update(block[at : at + KEEPS_GIL_BYTES])
        return state.intdigest()
