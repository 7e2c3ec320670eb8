"""How loads and lookups end."""

from dataclasses import dataclass

from p2p import Reason


@dataclass(frozen=True)
class LoadResult:
    requested: int
    usable: int  # The leading blocks that are here now. The caller recomputes the rest.
    fetched: int  # Blocks that came from peers, whether or not they are in that run.
    seconds: float
    reason: Reason
    detail: str = ""
    failed: bool = False  # A hand-off fell short, and `failure_policy` says not to recompute.


@dataclass(frozen=True)
class LookupResult:
    hits: list[bool]  # One for each key. All false unless the reason is COMPLETE.
    reason: Reason
    detail: str = ""
