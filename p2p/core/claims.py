"""A consumer's notices about an offer. They are not receives, so they never have a result."""

from functools import partial

from p2p.core import stock
from p2p.core.effects import Context
from p2p.core.lobby import Lobby, Visit
from p2p.core.messages import Keep, Release
from p2p.core.reasons import Reason
from p2p.core.recent import Recent
from p2p.core.requests import Claim
from p2p.core.session import Session


class Claims:
    def __init__(self, context: Context, lobby: Lobby) -> None:
        self._context = context
        self._lobby = lobby
        keep_s = context.settings.idle_timeout_s
        self._spent: Recent[tuple[str, str], None] = Recent(context.clock, keep_s)

    def keep(self, claim: Claim, for_s: float) -> None:
        """Ask the producer not to let the offer expire yet. A stock producer cannot be asked."""

        def send(session: Session) -> None:
            if not session.is_stock:
                session.send(Keep(claim.offer, min(for_s, 86_400.0)))

        self._lobby.enter(Visit(claim.peer, send, partial(self._undelivered, claim), patient=True))

    def release(self, claim: Claim) -> None:
        """Tell the producer that this reader is finished. It ends no round that is running."""

        def send(session: Session) -> None:
            if not session.is_stock:
                session.send(Release(claim.offer, claim.reader, claim.readers))
            elif self.spend(session, claim.offer):  # Otherwise its round's end releases it.
                session.send(stock.closing_fetch(claim.offer))

        self._lobby.enter(Visit(claim.peer, send, partial(self._undelivered, claim), patient=True))

    def spend(self, session: Session, offer: str) -> bool:
        """Take the one fetch that a stock producer allows for an id, if it is still there."""
        fresh = (session.address, offer) not in self._spent
        self._spent.put((session.address, offer), None)
        return fresh

    def sweep(self) -> None:
        self._spent.sweep()

    def _undelivered(self, claim: Claim, reason: Reason, detail: str) -> None:
        self._context.warn("hand-off notice not delivered", f"{claim.offer!r}: {reason}: {detail}")
