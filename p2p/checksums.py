"""XXH3 for each block, seeded by its key, so that the right bytes in the wrong slot fail too."""

import struct
from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

from transports.data import BLANK


def checksums(
    pool: memoryview, block_bytes: int, keys: Sequence[bytes], slots: Sequence[int]
) -> bytes:
    """Eight little-endian bytes for each block."""
    digests = [
        xxh3_64_intdigest(
            bytes(block_bytes) if slot == BLANK else pool[slot * block_bytes :][:block_bytes],
            xxh3_64_intdigest(key),
        )
        for key, slot in zip(keys, slots, strict=True)
    ]
    return struct.pack(f"<{len(digests)}Q", *digests)
