"""Blocks whose bytes follow from their keys, so that any process can check any block."""

import hashlib
from collections.abc import Iterable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tiering import Tier

BLOCK_BYTES = 64 << 10


def block_for(key: bytes, size: int = BLOCK_BYTES) -> NDArray[np.uint8]:
    mask = int.from_bytes(hashlib.blake2b(key, digest_size=8).digest())
    return (_noise(size) ^ np.uint64(mask)).view(np.uint8)


def store(tier: Tier, keys: list[bytes]) -> int:
    return tier.put(keys, (block_for(key, tier.layout.block_bytes) for key in keys))


def wrong_bytes(tier: Tier, keys: Iterable[bytes]) -> dict[bytes, int]:
    """How many bytes are wrong in each of these blocks that the tier holds, where any are."""
    wrong = {}
    for key in keys:
        with tier.get([key]) as blocks:
            for block in blocks:
                if count := np.count_nonzero(block != block_for(key, len(block))):
                    wrong[key] = int(count)
    return wrong


@cache
def _noise(size: int) -> NDArray[np.uint64]:
    return np.random.default_rng(0).integers(2**64, size=size // 8, dtype=np.uint64)
