"""Filling a tier with blocks that follow from their keys, and checking it."""

from collections.abc import Iterable

import numpy as np

from kvpeer.contents import block_for
from tiering import Tier

BLOCK_BYTES = 64 << 10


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
