"""Prompts whose bytes follow from their keys, in real tiers."""

from kvpeer.contents import block_for
from kvpeer.contents import put as put
from p2p import Settings
from tiering import Layout
from tiering.host.server import HostServer
from tiering.store.memory import Memory
from tiering.store.pool import Pool

BLOCK_BYTES = 4096
LAYOUT = Layout(BLOCK_BYTES, "a model", fields={"model": "a", "block_tokens": "16"})


def host(path, capacity, **settings):
    (server := HostServer(path, capacity, Settings.parse(settings))).start()
    return server


def bare_pool(slots, block_bytes):
    memory = Memory(slots * block_bytes, slots * block_bytes)
    memory.add(pool := Pool(memory, block_bytes))
    return pool


def listed(tier):
    """Each block's key and parent as its engine knows them, the most valuable first."""
    return [(e.key[8:], e.parent and e.parent[8:]) for e in tier.client.node.ranked()]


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
