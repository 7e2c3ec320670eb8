"""What the cache has been worth to its engines."""

from collections import Counter, defaultdict

from p2p.interface import Gain
from tiering.loading.policy import PrefillRate
from tiering.results import LoadResult


class Tally:
    """Only blocks in a prompt's usable prefix count as found, since the rest are recomputed."""

    def __init__(self, rate: PrefillRate) -> None:
        self._rate = rate
        self._blocks: Counter[str] = Counter()
        self._tokens: dict[str, float] = defaultdict(float)
        self._seconds_saved = 0.0

    def add(self, load: LoadResult, tokens_per_key: float | None) -> None:
        fetched = min(load.fetched, load.usable)
        from_disk = min(load.from_disk, fetched)
        counts = {"asked": load.requested, "pool": load.usable - fetched}
        counts |= {"disk": from_disk, "peer": fetched - from_disk}
        for name, count in counts.items():
            self._blocks[name] += count
            self._tokens[name] += count * (tokens_per_key or 0)
        if recompute_s := self._rate.recompute_s(load.usable * (tokens_per_key or 0)):
            self._seconds_saved += max(recompute_s - load.seconds, 0)  # A counter may not fall.

    def gain(self) -> Gain:
        blocks, tokens = dict(self._blocks), dict(self._tokens)
        asked = blocks.pop("asked", 0), tokens.pop("asked", 0.0)
        return Gain(*asked, blocks, tokens, self._seconds_saved)
