"""Filling a tier with blocks that follow from their keys, and checking it."""

from collections.abc import Iterable

import numpy as np

from kvpeer.contents import block_for
from tiering import Layout, Tier

BLOCK_BYTES = 64 << 10
LAYOUT = Layout(BLOCK_BYTES, fields={"block_tokens": "16"})


def compare(tier: Tier, keys: Iterable[bytes]) -> dict[bytes, int]:
    """How many bytes are wrong in each of these blocks that the tier holds."""
    compared = {}
    for key in keys:
        with tier.get([key]) as blocks:
            for block in blocks:
                compared[key] = int(np.count_nonzero(block != block_for(key, len(block))))
    return compared


def only_wrong(compared: dict[bytes, int]) -> dict[bytes, int]:
    return {key: count for key, count in compared.items() if count}


def wrong_bytes(tier: Tier, keys: Iterable[bytes]) -> dict[bytes, int]:
    return only_wrong(compare(tier, keys))
