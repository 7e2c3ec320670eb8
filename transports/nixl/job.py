"""A write whose slots have been checked, in the form that NIXL takes."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from transports.data import Endpoint, Write
from transports.nixl.agent import PORTLESS, Slots, agent_name
from transports.slots import objection_to_write

MAX_BLOCKS = 2**31 - 1  # NIXL narrows slots to int32 unchecked: slot 2**32 + 3 would write slot 3.


@dataclass(frozen=True, slots=True, eq=False)
class WriteJob:
    id: int
    target: Endpoint
    target_name: bytes
    sources: Slots
    destinations: Slots
    may_wait: bool  # For a new agent. One that has a ticket can go over TCP instead.

    @property
    def is_portless(self) -> bool:
        return self.target_name.startswith(PORTLESS.encode())

    @classmethod
    def check(cls, write: Write, pool_len: int) -> Self:
        """Raises if the write must be refused. It avoids numpy's sorts, which release the GIL."""
        target = write.target
        if not 0 < target.num_blocks <= MAX_BLOCKS:
            raise ValueError(f"the target claims {target.num_blocks} slots")
        if not 0 <= target.base_addr < 2**64 - target.num_blocks * target.block_len:
            raise ValueError(f"the target's address {target.base_addr:#x} is out of range")
        if objection := objection_to_write(write, pool_len):
            raise ValueError(objection)
        if pool_len // target.block_len > MAX_BLOCKS:
            raise ValueError(f"the pool has too many slots of {target.block_len} bytes")
        sources = np.array(write.sources, np.int32)
        destinations = np.array(write.destinations, np.int32)
        name = agent_name(target.metadata)
        return cls(write.id, target, name, sources, destinations, write.ticket is None)
