"""A write whose slots have been checked, in the form that NIXL takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from transports.data import BLANK, Endpoint, Write
from transports.nixl.agent import Slots, agent_name

MAX_BLOCKS = 2**31 - 1  # NIXL narrows slots to int32 unchecked: slot 2**32 + 3 would write slot 3.


@dataclass(frozen=True, slots=True, eq=False)
class Job:
    id: int
    target: Endpoint
    target_name: bytes
    sources: Slots
    destinations: Slots

    @classmethod
    def check(cls, write: Write, num_blocks: int, block_len: int) -> Self:
        """Raises if the write must be refused. It avoids numpy's sorts, which release the GIL."""
        target = write.target
        if target.block_len != block_len:
            raise ValueError(f"the target's blocks are {target.block_len} bytes, not {block_len}")
        if not 0 < target.num_blocks <= MAX_BLOCKS:
            raise ValueError(f"the target claims {target.num_blocks} slots")
        if not 0 <= target.base_addr < 2**64 - target.num_blocks * block_len:
            raise ValueError(f"the target's address {target.base_addr:#x} is out of range")
        if len(write.sources) != len(write.destinations):
            raise ValueError(
                f"{len(write.sources)} sources for {len(write.destinations)} destinations"
            )
        if len(set(write.destinations)) != len(write.destinations):
            raise ValueError("a destination is repeated")
        if all(source == BLANK for source in write.sources):
            # An agent lists the blank block after its pool.
            sources = np.full(len(write.sources), num_blocks, dtype=np.int32)
        else:
            sources = _narrow(write.sources, num_blocks, "source")
        destinations = _narrow(write.destinations, target.num_blocks, "destination")
        return cls(write.id, target, agent_name(target.metadata), sources, destinations)


def _narrow(slots: Sequence[int], num_blocks: int, role: str) -> Slots:
    if min(slots, default=0) < 0 or max(slots, default=0) >= num_blocks:
        raise ValueError(f"a {role} is outside the pool's {num_blocks} slots")
    return np.array(slots, dtype=np.int32)
