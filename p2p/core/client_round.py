"""What the client role knows of one fetch and its rounds. `client.py` has their transitions."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto

from p2p.core.lobby import Visit
from p2p.core.requests import Fetch
from p2p.core.session import Session


class State(Enum):
    LOOKING = auto()  # A stock server is pinning the blocks. It does not know the slots yet.
    FETCHING = auto()
    ABANDONED = auto()


@dataclass(eq=False)
class Progress:
    fetch: Fetch
    unsent: list[int]  # Indexes into the fetch that no round has asked for.
    rounds: list["Round"] = field(default_factory=list)
    visit: Visit | None = None
    told: bool = False


@dataclass(eq=False)
class Round:
    id: str
    session: Session
    progress: Progress
    indexes: list[int]
    verify: bool
    heard_at: float
    state: State = State.FETCHING
    confirmed: bytearray = field(default_factory=bytearray)  # A flag for each of `indexes`.
    announced: set[tuple[int, int]] = field(default_factory=set)  # On an ordered transport.
    checks: int = 0  # Confirmed slices that are being verified.
    writes_ended: bool = False
    needs_fence: bool = False  # The server's word is not enough.
    abandoned_at: float = math.inf

    @property
    def is_live(self) -> bool:
        """More blocks may yet be confirmed."""
        return self.state is not State.ABANDONED and not self.writes_ended

    def unconfirmed(self) -> list[int]:
        return [i for i, done in zip(self.indexes, self.confirmed, strict=True) if not done]

    def awaits(self, start: int, count: int) -> bool:
        return start + count <= len(self.indexes) and 1 not in self.confirmed[start : start + count]
