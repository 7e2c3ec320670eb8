"""A consumer's notices about an offer. They are not receives, so they never have a result."""

from collections.abc import Callable
from functools import partial

from p2p.core import stock
from p2p.core.client.waitlist import Waiter, Waitlist
from p2p.core.clock import Timer
from p2p.core.effects import Context
from p2p.core.messages import Keep, Release
from p2p.core.reasons import Cause
from p2p.core.requests import Claim
from p2p.core.session.session import Session

# An offer is renewed this many times in a hold timeout, so that one lost notice does no harm.
RENEWALS_PER_HOLD = 3


class Notices:
    def __init__(self, context: Context, waitlist: Waitlist, spent: stock.SpentOffers) -> None:
        self._context, self._waitlist, self._spent = context, waitlist, spent
        self._renewals: dict[Claim, Timer] = {}

    def keep(self, claim: Claim) -> None:
        """Stop the offer from expiring until `release`. A stock producer cannot be asked."""
        hold_s = self._context.settings.hold_timeout_s

        def send(session: Session) -> None:
            if not session.is_stock:
                session.send(
                    Keep(claim.offer, max(hold_s, self._context.settings.handoff_timeout_s))
                )

        timer = self._renewals.setdefault(claim, Timer(self._context.clock))
        if not timer.is_set:
            timer.set_in(hold_s / RENEWALS_PER_HOLD, partial(self.keep, claim))
            self._deliver(claim, send)

    def release(self, claim: Claim) -> None:
        """Tell the producer that this reader is finished. It ends no round that is running."""

        def send(session: Session) -> None:
            if session.is_stock:
                self._spent.release(session, claim.offer)
            else:
                session.send(Release(claim.offer, claim.reader, claim.readers))

        if timer := self._renewals.pop(claim, None):
            timer.cancel()
        self._deliver(claim, send)

    def _deliver(self, claim: Claim, send: Callable[[Session], None]) -> None:
        def warn(cause: Cause) -> None:
            self._context.warn("hand-off notice not delivered", f"{claim.offer!r}: {cause}")

        self._waitlist.join(Waiter(claim.space, claim.peer, send, warn, is_patient=True))
