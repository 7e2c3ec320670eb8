"""Checks on the slots that an operation names. Each returns what is wrong, or None."""

from collections.abc import Sequence

from transports.data import Endpoint, Write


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


def objection_to_write(write: Write, num_blocks: int, block_len: int) -> str | None:
    target = write.target
    return (
        objection_to_peer(target, block_len)
        or objection_to_sources(write.sources, num_blocks)
        or objection_to_destinations(write.destinations, len(write.sources), target.num_blocks)
    )


def _objection_to_range(slots: Sequence[int], num_blocks: int, role: str) -> str | None:
    if len(slots) and not 0 <= min(slots) <= max(slots) < num_blocks:
        return f"a {role} is outside the pool's {num_blocks} slots"
    return None
