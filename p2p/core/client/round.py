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


class ClientState(Enum):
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
    (ClientState.LOOKING, Event.ASKED): ClientState.FETCHING,
    (ClientState.LOOKING, Event.GAVE_UP): ClientState.SETTLED,
    (ClientState.FETCHING, Event.GAVE_UP): ClientState.ABANDONED,
    (ClientState.FETCHING, Event.WRITES_ENDED): ClientState.SETTLED,
    (ClientState.FETCHING, Event.MAY_STILL_LAND): ClientState.DISTRUSTED,
    (ClientState.FETCHING, Event.BAD_BLOCK): ClientState.SUSPECT,
    (ClientState.SUSPECT, Event.GAVE_UP): ClientState.DISTRUSTED,
    (ClientState.SUSPECT, Event.WRITES_ENDED): ClientState.DISTRUSTED,
    (ClientState.SUSPECT, Event.MAY_STILL_LAND): ClientState.DISTRUSTED,
    (ClientState.ABANDONED, Event.WRITES_ENDED): ClientState.SETTLED,
    (ClientState.ABANDONED, Event.MAY_STILL_LAND): ClientState.DISTRUSTED,
    (ClientState.ABANDONED, Event.BAD_BLOCK): ClientState.DISTRUSTED,
    (ClientState.ABANDONED, Event.FENCED): ClientState.SETTLED,
    (ClientState.DISTRUSTED, Event.FENCED): ClientState.SETTLED,
    (ClientState.SETTLED, Event.BAD_BLOCK): ClientState.DISTRUSTED,
}
RECEIVING = (ClientState.FETCHING, ClientState.SUSPECT)
LIVE = (ClientState.LOOKING, *RECEIVING)
QUARANTINED = (ClientState.ABANDONED, ClientState.DISTRUSTED)


@dataclass(eq=False)
class ClientRound:
    id: str
    session: Session
    fetch: Fetch
    indexes: Sequence[int]  # Into the fetch.
    verify: bool
    state: ClientState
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
