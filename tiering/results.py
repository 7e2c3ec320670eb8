"""How loads and lookups end."""

from dataclasses import dataclass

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


@dataclass(frozen=True)
class LookupResult:
    hits: list[bool]  # One for each key. All false unless the reason is COMPLETE.
    reason: Reason
    detail: str = ""
