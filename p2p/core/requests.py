"""What the pool's owner asks of the client role, and how it hears back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from p2p.core.keyspace import KeySpace
from p2p.core.reasons import Cause

# The keys that one step handles at once, which take it a few milliseconds. Longer work is cut
# into pieces of this size, and so are the lookups and fetches that it sends.
TURN_KEYS = 8192

T = TypeVar("T")


def pick(items: Sequence[T], rising: Sequence[int], shift: int = 0) -> list[T]:
    """The items at these places. They nearly always have no gaps, and then a slice will do."""
    if rising and rising[-1] - rising[0] == len(rising) - 1:
        return list(items[rising[0] + shift : rising[-1] + shift + 1])
    return [items[at + shift] for at in rising]


@dataclass(eq=False)
class Probe:
    """Ask which of `keys` a peer holds. Nothing stays pinned.

    `on_news` hears of each piece of a long answer. Only its last call has a cause.
    """

    space: KeySpace
    peer: str
    keys: Sequence[bytes]
    deadline_at: float
    on_news: Callable[["Probe", Cause | None], None]
    is_patient: bool = False  # Wait out a slow handshake, as a hand-off does.
    hits: bytearray = field(default_factory=bytearray)  # A flag for each key answered so far.


class FetchListener(Protocol):
    """Hears any number of `arrived`, then `ended`, then `released`."""

    def arrived(self, indexes: Sequence[int]) -> None:
        """These, in order, are whole and verified, and nothing will write to them again."""

    def ended(self, cause: Cause) -> None:
        """No more will arrive. The other slots must still be left alone."""

    def released(self) -> None:
        """The other slots can be reused."""


@dataclass(eq=False, slots=True)
class Fetch:
    """Bring distinct `keys` from one peer into `slots`, in order, up to the first miss."""

    space: KeySpace
    peer: str
    keys: list[bytes]
    slots: list[int]
    deadline_at: float
    listener: FetchListener
    offer: str | None = None  # For a hand-off: wait for the producer's blocks under this id.
    is_background: bool = False  # A copy, which no engine is waiting for.


@dataclass(frozen=True)
class Claim:
    """A consumer's share in an offer, which is freed when all its readers have released it."""

    space: KeySpace
    peer: str
    offer: str
    reader: int = 0
    readers: int = 1
