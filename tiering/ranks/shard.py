"""Which KV heads a tensor-parallel rank holds, and which of a producer's ranks it reads them from.

What a sharded engine keeps in a slot is one *head group* of one block, under a key that names
both. No key depends on how many ranks there are, so re-sharding moves no bytes about: it only
decides whom to ask. With fewer heads than ranks, neighbouring ranks hold the same head. Replicated
KV, such as MLA's, is the case of one head.
"""

import struct
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from p2p import Layout
from tiering.keys import KEY_BYTES, TenantKeys, tenant_of
from tiering.node.blocks import checked_keys
from tiering.node.offer import Remote

MAX_HEADS = 0xFFFF
_SUFFIX = struct.Struct(">HH")  # A group's first head, and its size.
_STAGING_FIELDS = {"kv_planes", "kv_heads", "heads_per_group"}


@dataclass(frozen=True)
class Shard:
    """One rank's share of a model's `kv_heads`. Both sides must use the same `heads_per_group`."""

    kv_heads: int = 1
    rank: int = 0
    ranks: int = 1
    heads_per_group: int = 1

    def __post_init__(self) -> None:
        for name in ("kv_heads", "ranks", "heads_per_group"):
            count = getattr(self, name)
            if type(count) is not int or not 0 < count <= MAX_HEADS:
                raise ValueError(f"{name} must be an int from 1 to {MAX_HEADS}, not {count!r}")
        if self.rank not in range(self.ranks):
            raise ValueError(f"there is no rank {self.rank!r} of {self.ranks}")
        if self.kv_heads % self.ranks and self.ranks % self.kv_heads:
            raise ValueError(f"{self.ranks} ranks cannot share {self.kv_heads} KV heads evenly")
        if len(self.heads) % self.heads_per_group:
            raise ValueError(
                f"each of {self.ranks} ranks holds {len(self.heads)} KV heads, "
                f"which do not make groups of {self.heads_per_group}"
            )

    @property
    def heads(self) -> range:
        first = self.rank * self.kv_heads // self.ranks
        return range(first, first + max(self.kv_heads // self.ranks, 1))

    @property
    def groups(self) -> range:
        """The first head of each of this rank's groups."""
        return self.heads[:: self.heads_per_group]

    def keys(self, keys: Iterable[bytes], groups: Iterable[int] | None = None) -> list[bytes]:
        """This rank's keys for these blocks: every group of the first block, then of the next."""
        groups = self.groups if groups is None else groups
        suffixes = [_SUFFIX.pack(first, self.heads_per_group) for first in groups]
        own = (key + suffix for key in checked_keys(keys) for suffix in suffixes)
        return TenantKeys(own, tenant_of(keys))


@dataclass(frozen=True)
class Route:
    """What one consumer rank does about a hand-off."""

    reads: dict[Remote, list[int]]  # The groups to claim from each producer rank.
    unread: list[Remote]  # Producer ranks that nobody reads, and that this rank releases.


def route(shard: Shard, producers: Sequence[Remote]) -> Route:
    """Every rank works out the same plan for all of them, and keeps its own part."""
    holders = _holders(replace(shard, rank=0, ranks=len(producers)))
    # The id turns the choice among replicas, so that each of them serves some requests.
    turn = zlib.crc32(producers[0].id.encode())
    readers: list[dict[int, list[int]]] = [defaultdict(list) for _ in producers]
    for group, consumers in _holders(shard).items():
        replicas = holders[group]
        for position, consumer in enumerate(consumers):
            readers[replicas[(turn + position) % len(replicas)]][consumer].append(group)

    mine = Route({}, [])
    for rank, (producer, groups_of) in enumerate(zip(producers, readers, strict=True)):
        if shard.rank in groups_of:
            reader = sorted(groups_of).index(shard.rank)
            share = replace(producer, reader=reader, readers=len(groups_of))
            mine.reads.setdefault(share, []).extend(groups_of[shard.rank])
        elif not groups_of and rank * shard.ranks // len(producers) == shard.rank:
            mine.unread.append(producer)
    return mine


def _holders(shard: Shard) -> dict[int, list[int]]:
    """The ranks that hold each group, on this shard's side."""
    holders = defaultdict(list)
    for rank in range(shard.ranks):
        for group in replace(shard, rank=rank).groups:
            holders[group].append(rank)
    return holders


def slot_keys(layout: Layout, keys: Iterable[bytes]) -> tuple[list[bytes], int]:
    """The keys that these blocks are stored under, and how many of those each block has.

    They differ only where a model's own keys are given to a tier that `Staging` fills.
    """
    keys, fields = checked_keys(keys), layout.fields
    if not (keys and len(keys[0]) == KEY_BYTES and fields.keys() >= _STAGING_FIELDS):
        return keys, 1
    whole = Shard(int(fields["kv_heads"]), heads_per_group=int(fields["heads_per_group"]))
    return whole.keys(keys), len(whole.groups)


def groups_per_block(keys: Sequence[bytes]) -> int:
    """How many of these keys make one block: more than one, if they came from `Shard.keys`."""
    if len(keys) < 2 or len(keys[0]) <= _SUFFIX.size:
        return 1
    block = keys[0][: -_SUFFIX.size]
    first, step = _SUFFIX.unpack(keys[0][-_SUFFIX.size :])
    heads = range(first, MAX_HEADS, step or MAX_HEADS)
    same = (key == block + _SUFFIX.pack(head, step) for key, head in zip(keys, heads, strict=False))
    return max(sum(takewhile(bool, same)), 1)
