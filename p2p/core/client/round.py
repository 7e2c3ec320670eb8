"""One round of the client role. It owns its slots until nothing more can land in them.

A write cannot be cancelled, so giving up only ever *abandons* a round. Its slots then stay in
quarantine until there is evidence: the server's word that its writes have ended, or a fence.
A broken session is not evidence. Over TCP, revoking the round's ticket is the fence, so a round
that may use nothing else skips the quarantine.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from p2p.core.requests import Fetch, pick
from p2p.core.session.session import Session


class State(Enum):
    LOOKING = auto()  # A stock server is pinning the blocks. It does not know the slots yet.
    FETCHING = auto()
    SUSPECT = auto()  # Still fetching, but a block that was said to have landed had not.
    ABANDONED = auto()  # In quarantine, until the server's word or a fence.
    DISTRUSTED = auto()  # In quarantine, until a fence.
    SETTLED = auto()  # Nothing more can land.


class Event(Enum):
    ASKED = auto()
    GAVE_UP = auto()
    WRITES_ENDED = auto()  # By the server's word.
    MAY_STILL_LAND = auto()  # The server has ended the round, and cannot vouch for its bytes.
    BAD_BLOCK = auto()
    FENCED = auto()


# An event that a state does not list leaves it as it is.
TRANSITIONS = {
    (State.LOOKING, Event.ASKED): State.FETCHING,
    (State.LOOKING, Event.GAVE_UP): State.SETTLED,
    (State.FETCHING, Event.GAVE_UP): State.ABANDONED,
    (State.FETCHING, Event.WRITES_ENDED): State.SETTLED,
    (State.FETCHING, Event.MAY_STILL_LAND): State.DISTRUSTED,
    (State.FETCHING, Event.BAD_BLOCK): State.SUSPECT,
    (State.SUSPECT, Event.GAVE_UP): State.DISTRUSTED,
    (State.SUSPECT, Event.WRITES_ENDED): State.DISTRUSTED,
    (State.SUSPECT, Event.MAY_STILL_LAND): State.DISTRUSTED,
    (State.ABANDONED, Event.WRITES_ENDED): State.SETTLED,
    (State.ABANDONED, Event.MAY_STILL_LAND): State.DISTRUSTED,
    (State.ABANDONED, Event.BAD_BLOCK): State.DISTRUSTED,
    (State.ABANDONED, Event.FENCED): State.SETTLED,
    (State.DISTRUSTED, Event.FENCED): State.SETTLED,
    (State.SETTLED, Event.BAD_BLOCK): State.DISTRUSTED,
}
RECEIVING = (State.FETCHING, State.SUSPECT)
LIVE = (State.LOOKING, *RECEIVING)
QUARANTINED = (State.ABANDONED, State.DISTRUSTED)


@dataclass(eq=False)
class ClientRound:
    id: str
    session: Session
    fetch: Fetch
    indexes: Sequence[int]  # Into the fetch.
    verify: bool
    state: State
    confirmed: bytearray  # A flag for each of `indexes`.
    announced: dict[int, int] = field(default_factory=dict)  # On an ordered link: counts by start.
    checks: int = 0  # Confirmed slices that are being verified.
    tcp_only: bool = False
    sums: list[int] | None = None  # For `IssueTicket`.

    def unconfirmed(self) -> list[int]:
        return [i for i, done in zip(self.indexes, self.confirmed, strict=True) if not done]

    def awaits(self, start: int, count: int) -> bool:
        is_new = 1 not in self.confirmed[start : start + count]
        return self.state in RECEIVING and start + count <= len(self.indexes) and is_new

    def keys_and_slots(self, start: int, count: int) -> tuple[list[bytes], list[int]]:
        fetch, indexes = self.fetch, self.indexes[start : start + count]
        return pick(fetch.keys, indexes), pick(fetch.slots, indexes)
