"""Checks on the slots that an operation names. Each returns what is wrong, or None."""

from collections.abc import Sequence

from transports.data import Write


def count_slots(pool: memoryview, block_len: int) -> int:
    if block_len <= 0 or pool.nbytes % block_len:
        raise ValueError(f"a pool of {pool.nbytes} bytes is not made of {block_len}-byte blocks")
    return pool.nbytes // block_len


def objection_to_sources(slots: Sequence[int], num_blocks: int) -> str | None:
    if len(slots) and not 0 <= min(slots) <= max(slots) < num_blocks:
        return f"a slot is outside the pool of {num_blocks}"
    return None


def objection_to_destinations(slots: Sequence[int], count: int, num_blocks: int) -> str | None:
    if len(slots) != count:
        return f"there are {len(slots)} destinations for {count} blocks"
    if len(set(slots)) != count:
        return "a destination is repeated"
    return objection_to_sources(slots, num_blocks)


def objection_to_write(write: Write, num_blocks: int, block_len: int) -> str | None:
    if write.target.block_len != block_len:
        return f"the target's blocks have {write.target.block_len} bytes, and ours {block_len}"
    return objection_to_sources(write.sources, num_blocks) or objection_to_destinations(
        write.destinations, len(write.sources), write.target.num_blocks
    )
