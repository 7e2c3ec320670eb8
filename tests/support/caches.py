"""Prompts whose bytes follow from their keys, in real tiers."""

from kvpeer.contents import block_for
from tiering import Layout

BLOCK_BYTES = 4096
LAYOUT = Layout(BLOCK_BYTES, "a model", fields={"model": "a", "block_tokens": "16"})


def put(tier, keys):
    return tier.put(keys, (block_for(key, tier.layout.block_bytes) for key in keys))


def intact(tier, keys):
    """How many leading blocks are in the pool, once each has been checked."""
    with tier.get(keys) as held:
        for key, block in zip(keys, held, strict=False):
            assert (block == block_for(key, len(block))).all(), key
        return len(held)


def load(tier, keys, peer=None, **options):
    with tier.load(keys, peer, **options) as loading:
        result = loading.result()
        assert intact(tier, keys) == result.usable
        return result
