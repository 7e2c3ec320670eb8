"""What is peculiar to a stock peer: vLLM's built-in `p2p` tier, as of 0.36.0.

It offers no extensions, and the roles make up for that with the rules here.

- It cannot state its weights, and needs UCX's TCP, so it takes `stock_peers`. Its keys say
  nothing of weights either, so its session translates ours.
- It has one session with a node, which is therefore about only one of that node's models.
- It confirms nothing before a round's end, so a pull is cut into rounds, each with a fresh id.
  It serves a pull only from blocks that a lookup has pinned.
- A hand-off is a fetch with no lookup, under the offer's id, and each id is good for one fetch.
- Once acknowledged, its requests can overtake its own acknowledgement, so ours goes second.
- It never says that it is busy, so its silence is not taken for death.
- It frees its slots when a session ends, so it is never disconnected while we write to it.
- It learns a window only from `connect`, so after a fence its session must be renewed.
- Its `transfer_done` may report a failure while writes are live. Its `abort_ack` does not.
"""

from p2p.core.effects import Context
from p2p.core.health import Trouble
from p2p.core.messages import FetchBlocks
from p2p.core.reasons import Cause, Reason
from p2p.core.recent import Recent
from p2p.core.session.session import Session, SessionState
from p2p.core.tenants import plain_id

# Cutting a pull this way costs at most 6% of its speed.
ROUND_BYTES = 32 << 20
ROUNDS_IN_FLIGHT = 4

# It may sit on a reply for 5 s while a slower tier is read.
PATIENCE_S = 6.0

# After a `disconnect`, any message in flight makes it open a session that nobody asked for.
# Both sides' queues are given this long to empty before the next handshake.
REST_S = 0.2

SERVED_ONCE = Cause(Reason.MISS, "a stock producer serves each hand-off only once")


def distrust(session: Session) -> Cause | None:
    """Why nothing may be loaded from this peer, if that is so."""
    if not session.is_stock or session.context.settings.stock_peers:
        return None
    why = "is a stock peer, which cannot state its weights: set stock_peers=true to share with it"
    return Cause(Reason.INCOMPATIBLE, f"{session.address} {why}")


def patience_s(session: Session) -> float:
    """How long this peer may be silent."""
    return PATIENCE_S if _may_be_stock(session) else session.context.settings.stall_timeout_s


def note_silence(session: Session) -> None:
    """Only a peer that would have said that it is busy is taken for frozen."""
    if not _may_be_stock(session):
        session.context.health.mark(session.address, Trouble.SILENT)


def _may_be_stock(session: Session) -> bool:
    return session.is_stock or session.state is SessionState.RESTING


def is_paired(session: Session) -> bool:
    """Whether this is the one session that a stock peer has with us, or the rest after that."""
    return session.state is SessionState.RESTING or (session.is_stock and not session.failure)


def precedence(session: Session) -> tuple[bool, bool]:
    """Among several that a stock peer's message may be for, it goes to the lowest."""
    return not is_paired(session), session.state is SessionState.REFUSED


def paired_elsewhere(peer: str) -> Cause:
    return Cause(Reason.MISS, f"{peer} is a stock peer, and shares with another of our models")


def blocks_per_round(block_bytes: int) -> int:
    return max(1, ROUND_BYTES // block_bytes)


def close_id(session: Session, id: str) -> None:
    """An empty fetch unpins all that a stock peer holds under `id`, even blocks being written."""
    if session.is_stock:
        session.send(FetchBlocks(plain_id(id), [], [], round_seq=0))


class SpentOffers:
    def __init__(self, context: Context) -> None:
        keep_s = context.settings.idle_timeout_s
        self._spent: Recent[tuple[str, str], None] = Recent(context.clock, keep_s)

    def has(self, peer: str, offer: str | None) -> bool:
        return offer is not None and (peer, plain_id(offer)) in self._spent

    def spend(self, session: Session, offer: str) -> bool:
        """Take the one fetch that a stock producer allows for an id, if it is still there."""
        is_fresh = not self.has(session.address, offer)
        self._spent.put((session.address, plain_id(offer)), None)
        return is_fresh

    def release(self, session: Session, offer: str) -> None:
        if self.spend(session, offer):  # Otherwise its round's end releases it.
            close_id(session, offer)
