"""Blocks whose bytes follow from their keys, so that any process can check any block."""

import mmap
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kvpeer.console import Failure
from tiering import Tier

Memory = NDArray[np.uint8]


def keys_of(count: int) -> list[bytes]:
    return [number.to_bytes(36, "big") for number in range(count)]


def scattered(count: int, seed: int = 0) -> list[int]:
    """Slots in an order that NIXL cannot merge into larger copies."""
    return [int(slot) for slot in np.random.default_rng(seed).permutation(count)]


def shared_memory(count: int, block_bytes: int) -> Memory:
    buffer = mmap.mmap(-1, count * block_bytes, flags=mmap.MAP_SHARED)
    return np.frombuffer(buffer, np.uint8).reshape(count, block_bytes)


def block_for(key: bytes, block_bytes: int) -> Memory:
    """Every word differs from that of any other key's block, so a torn copy shows too."""
    return (_noise(block_bytes) ^ np.uint64(xxh3_64_intdigest(key))).view(np.uint8)[:block_bytes]


def put(tier: Tier, keys: Sequence[bytes]) -> int:
    return tier.put(keys, (block_for(key, tier.layout.block_bytes) for key in keys))


def fill(memory: Memory, slots: Sequence[int]) -> None:
    """With the blocks of `keys_of`."""
    for key, slot in zip(keys_of(len(slots)), slots, strict=True):
        memory[slot] = block_for(key, memory.shape[1])


def check_and_spoil(memory: Memory, slots: Sequence[int]) -> None:
    """Spoiling them means that the next run cannot pass on this one's bytes."""
    for number, (key, slot) in enumerate(zip(keys_of(len(slots)), slots, strict=True)):
        if not np.array_equal(memory[slot], block_for(key, memory.shape[1])):
            raise Failure(f"block {number} arrived with the wrong bytes")
        memory[slot, :8] = memory[slot, -8:] = 0


@cache
def _noise(block_bytes: int) -> NDArray[np.uint64]:
    return np.random.default_rng(0).integers(2**64, size=-(-block_bytes // 8), dtype=np.uint64)
