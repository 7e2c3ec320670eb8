"""Checks on the slots that an operation names. Each returns what is wrong, or None."""

from collections.abc import Sequence

from transports.data import BLANK, Endpoint, Write


def count_slots(pool: memoryview, block_len: int) -> int:
    if block_len <= 0 or pool.nbytes % block_len:
        raise ValueError(f"a pool of {pool.nbytes} bytes is not made of {block_len}-byte blocks")
    return pool.nbytes // block_len


def objection_to_sources(slots: Sequence[int], num_blocks: int) -> str | None:
    return _objection_to_range(slots, num_blocks, "source")


def objection_to_destinations(slots: Sequence[int], count: int, num_blocks: int) -> str | None:
    if len(slots) != count:
        return f"there are {len(slots)} destinations for {count} blocks"
    if len(set(slots)) != count:
        return "a destination is repeated"
    return _objection_to_range(slots, num_blocks, "destination")


def objection_to_peer(peer: Endpoint, block_len: int) -> str | None:
    if peer.block_len != block_len:
        return f"the peer's blocks have {peer.block_len} bytes, not {block_len}"
    return None


def objection_to_write(write: Write, pool_len: int) -> str | None:
    target, count = write.target, len(write.sources)
    if not 0 < target.block_len <= pool_len:
        return f"a pool of {pool_len} bytes holds no blocks of {target.block_len}"
    if objection := objection_to_destinations(write.destinations, count, target.num_blocks):
        return objection
    if all(source == BLANK for source in write.sources):
        return None
    return objection_to_sources(write.sources, pool_len // target.block_len)


def _objection_to_range(slots: Sequence[int], num_blocks: int, role: str) -> str | None:
    if len(slots) and not 0 <= min(slots) <= max(slots) < num_blocks:
        return f"a {role} is outside the pool's {num_blocks} slots"
    return None
