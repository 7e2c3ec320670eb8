"""How loads and lookups end."""

from dataclasses import dataclass, replace
from typing import Self

from p2p import Reason


@dataclass(frozen=True)
class LoadResult:
    requested: int
    usable: int  # The leading blocks that are here now. The caller recomputes the rest.
    fetched: int  # Blocks that came from peers or the disk, even if they are not in that run.
    seconds: float
    reason: Reason
    detail: str = ""
    failed: bool = False  # A hand-off fell short, and `failure_policy` says not to recompute.
    from_disk: int = 0  # Those of `fetched` that came from this node's disk.

    def in_blocks(self, groups: int) -> Self:
        """The same, for a caller whose blocks each take so many slots."""
        if groups == 1:
            return self
        counts = ("requested", "usable", "fetched", "from_disk")
        return replace(self, **{name: getattr(self, name) // groups for name in counts})


@dataclass(frozen=True)
class LookupResult:
    hits: list[bool]  # One for each key. All false unless the reason is COMPLETE.
    reason: Reason
    detail: str = ""

    def in_blocks(self, groups: int) -> Self:
        if groups == 1:
            return self
        starts = range(0, len(self.hits), groups)
        return replace(self, hits=[all(self.hits[start : start + groups]) for start in starts])
