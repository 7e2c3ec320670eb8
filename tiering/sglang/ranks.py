"""Where one scheduler stands among its server's, which port it takes, and whom it asks.

A server's ranks listen on consecutive ports, replica by replica, and `peers` names the first. A
rank's *counterparts* are the ranks, here and in other servers, that store the pages it needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.runtime_context import get_parallel

from p2p.interface import Discovery, open_discovery
from transports.address import Address

LAST_PORT = 65535


@dataclass(frozen=True)
class Rank:
    replica: int
    replicas: int
    position: int  # In its replica.
    width: int  # The ranks in a replica.
    writer: int  # The position that stores this rank's pages. With MLA, one does so for several.

    @classmethod
    def of(cls, config: HiCacheStorageConfig) -> Self:
        if config.attn_cp_size > 1 or config.dcp_size > 1:
            raise ValueError("kvpeer does not support context parallelism, which splits a page")
        parallel, stage = get_parallel(), config.pp_rank * config.tp_size
        return cls(
            replica=config.dp_rank or parallel.dp_rank or 0,
            replicas=parallel.num_dp_ranks,
            position=stage + config.tp_rank,
            width=config.pp_size * config.tp_size,
            writer=stage if config.is_rank_replicated else stage + config.tp_rank,
        )

    @property
    def index(self) -> int:
        return self.replica * self.width + self.position

    @property
    def count(self) -> int:
        return self.replicas * self.width

    @property
    def is_writer(self) -> bool:
        return self.position == self.writer

    def counterpart(self, first: str) -> str:
        """Its counterpart in the replica whose first rank has that address."""
        return str(Address.parse(first).plus(self.writer))

    def open_discovery(self, peers: str | Sequence[str], *, address: str, **rest: Any) -> Discovery:
        """For a list or a DNS name. A directory lists each rank itself."""
        own = Address.parse(address)
        first = own.plus(-self.index)
        offsets = range(self.writer, self.count, self.width)
        return Counterparts(open_discovery(peers, address=str(first), **rest), first, own, offsets)


class Counterparts(Discovery):
    """A `Discovery` of ranks, over one of servers."""

    def __init__(self, servers: Discovery, first: Address, own: Address, offsets: range) -> None:
        self._servers, self._first, self._own, self._offsets = servers, first, own, offsets

    def close(self) -> None:
        self._servers.close()

    def members(self) -> list[str]:
        return self._ranks_of(self._servers.members())

    def roster(self) -> list[str]:
        return self._ranks_of(self._servers.roster())

    def _ranks_of(self, servers: list[str]) -> list[str]:
        firsts = [self._first, *map(Address.parse, servers)]
        ranks = (
            first.plus(offset)
            for first in firsts
            for offset in self._offsets
            if first.port + offset <= LAST_PORT
        )
        return [str(rank) for rank in dict.fromkeys(ranks) if rank != self._own]
