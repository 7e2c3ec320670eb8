"""What the pool's owner asks of the client role, and how it hears back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from p2p.core.reasons import Reason


@dataclass(eq=False)
class Probe:
    """Ask which of `keys` a peer holds. Nothing stays pinned. `on_end` is called once."""

    peer: str
    keys: list[bytes]
    deadline_at: float
    on_end: Callable[["Probe"], None]
    hits: Sequence[bool] = ()  # One for each key, if the reason is COMPLETE.
    reason: Reason | None = None
    detail: str = ""


class FetchListener(Protocol):
    """Hears any number of `arrived`, then `ended`, then `released`."""

    def arrived(self, fetch: "Fetch", indexes: Sequence[int]) -> None:
        """These blocks are whole and verified, and nothing will write to their slots again."""

    def ended(self, fetch: "Fetch") -> None:
        """No more will arrive. The other slots must still be left alone."""

    def released(self, fetch: "Fetch") -> None:
        """The other slots can be reused."""


@dataclass(eq=False)
class Fetch:
    """Bring distinct `keys` from one peer into `slots`, in order, up to the first miss."""

    peer: str
    keys: list[bytes]
    slots: list[int]
    deadline_at: float
    listener: FetchListener
    offer: str | None = None  # For a hand-off: wait for the producer's blocks under this id.
    reason: Reason | None = None
    detail: str = ""
    is_released: bool = field(default=False, init=False)  # May be true by the time of `ended`.


@dataclass(frozen=True)
class Claim:
    """A consumer's share in an offer, which is freed when all its readers have released it."""

    peer: str
    offer: str
    reader: int = 0
    readers: int = 1
