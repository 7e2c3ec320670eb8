"""Blocks whose contents can be checked anywhere, without sending them."""

import mmap
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from kvpeer.console import Failure

Memory = NDArray[np.uint8]


def keys_of(count: int) -> list[bytes]:
    return [number.to_bytes(36, "big") for number in range(count)]


def scattered(count: int, seed: int = 0) -> list[int]:
    """Slots in an order that NIXL cannot merge into larger copies."""
    return [int(slot) for slot in np.random.default_rng(seed).permutation(count)]


def shared_memory(count: int, block_bytes: int) -> Memory:
    buffer = mmap.mmap(-1, count * block_bytes, flags=mmap.MAP_SHARED)
    return np.frombuffer(buffer, np.uint8).reshape(count, block_bytes)


def block(number: int, block_bytes: int) -> Memory:
    return (_noise(block_bytes) + np.uint64(number)).view(np.uint8)


def fill(memory: Memory, slots: Sequence[int]) -> None:
    for number, slot in enumerate(slots):
        memory[slot] = block(number, memory.shape[1])


def check_and_spoil(memory: Memory, slots: Sequence[int]) -> None:
    """Spoiling them means that the next run cannot pass on this one's bytes."""
    for number, slot in enumerate(slots):
        words = memory[slot].view(np.uint64)
        if not np.array_equal(words - np.uint64(number), _noise(memory.shape[1])):
            raise Failure(f"block {number} arrived with the wrong bytes")
        words[0] = words[-1] = 0


@cache
def _noise(block_bytes: int) -> NDArray[np.uint64]:
    return np.random.default_rng(0).integers(1 << 62, size=block_bytes // 8, dtype=np.uint64)
