"""What the cache has been worth to its engines."""

from collections import Counter, defaultdict
from typing import Annotated

from msgspec import Meta, Struct

from p2p.interface import LONGEST_S, Gain
from tiering.loading.policy import PrefillRate
from tiering.results import LoadResult

Count = Annotated[int, Meta(ge=0, le=1 << 40)]  # The bounds check what an attached engine says.


class Reuse(Struct, array_like=True):
    """The blocks that one request asked for, and where those that it could use were found."""

    asked: Count
    pool: Count
    disk: Count
    peer: Count
    tokens_per_key: Annotated[float, Meta(ge=0, le=1 << 40)]
    load_s: Annotated[float, Meta(ge=0, le=LONGEST_S)]
    # Whether the prompt began with cached KV. A chat's turn does, though its last blocks are new.
    # An engine that reports a prompt in pieces says so in only one of them.
    is_hit: bool | None = None


class Tally:
    """Only blocks in a prompt's usable prefix count as found, since the rest are recomputed."""

    def __init__(self, rate: PrefillRate | None = None, total: "Tally | None" = None) -> None:
        """A model's counts go to its node's `total` too, which outlives the model."""
        self._rate, self._total = rate, total
        self._blocks: Counter[str] = Counter()
        self._tokens: dict[str, float] = defaultdict(float)
        self._seconds_saved = 0.0
        self._prompts: Counter[str] = Counter()

    def add_load(self, load: LoadResult, tokens_per_key: float | None) -> None:
        fetched = min(load.fetched, load.usable)
        from_disk = min(load.from_disk, fetched)
        found = load.usable - fetched, from_disk, fetched - from_disk
        is_hit = load.usable > 0 if load.requested else None
        self.add(Reuse(load.requested, *found, tokens_per_key or 0, load.seconds, is_hit))

    def add(self, reuse: Reuse) -> None:
        tokens = (reuse.pool + reuse.disk + reuse.peer) * reuse.tokens_per_key
        recompute_s = (self._rate and self._rate.recompute_s(tokens)) or 0.0
        for tally in filter(None, (self, self._total)):
            tally._count(reuse, max(recompute_s - reuse.load_s, 0))  # A counter may not fall.

    def _count(self, reuse: Reuse, saved_s: float) -> None:
        self._seconds_saved += saved_s
        if reuse.is_hit is not None:
            self._prompts["hit" if reuse.is_hit else "miss"] += 1
        found = {"pool": reuse.pool, "disk": reuse.disk, "peer": reuse.peer}
        for name, count in {"asked": reuse.asked, **found}.items():
            self._blocks[name] += count
            self._tokens[name] += count * reuse.tokens_per_key

    def gain(self) -> Gain:
        blocks, tokens = dict(self._blocks), dict(self._tokens)
        asked = blocks.pop("asked", 0), tokens.pop("asked", 0.0)
        return Gain(*asked, blocks, tokens, self._seconds_saved, dict(self._prompts))
