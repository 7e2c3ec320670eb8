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


def checksums(
    pool: memoryview, block_bytes: int, keys: Sequence[bytes], slots: Sequence[int]
) -> bytes:
    """Eight little-endian bytes for each block."""
    blank = memoryview(bytes(block_bytes if BLANK in slots else 0))
    blocks = (blank if s == BLANK else pool[s * block_bytes : (s + 1) * block_bytes] for s in slots)
    seeds = map(xxh3_64_intdigest, keys)
    digest = xxh3_64_intdigest if block_bytes <= KEEPS_GIL_BYTES else _LargeBlocks().digest
    return struct.pack(f"<{len(keys)}Q", *map(digest, blocks, seeds))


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
