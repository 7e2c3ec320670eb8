"""How the client reads what a server says, and what it does not say."""

from p2p.core import stock
from p2p.core.effects import Context
from p2p.core.log import printable
from p2p.core.messages import Ending
from p2p.core.reasons import Reason
from p2p.core.session import Session
from p2p.core.sessions import Sessions

_FAILURES = {reason.value: reason for reason in Reason if reason is not Reason.COMPLETE}


def reason_in(session: Session, ending: Ending) -> tuple[Reason, str]:
    """Why a server says that a round failed. A stock server gives no reason."""
    reason = _FAILURES.get(ending.reason, Reason.TRANSFER_FAILED)
    return reason, f"{session.address}: {printable(ending.detail) or reason}"


class Silence:
    """Busy is not dead: a kvpeer server keeps naming the rounds that it is working on."""

    def __init__(self, context: Context, sessions: Sessions) -> None:
        self._context = context
        self._sessions = sessions

    def too_long(self, session: Session, heard_at: float) -> bool:
        """Whether a round last heard of at `heard_at` has stalled."""
        clock = self._context.clock
        if session.is_stock:
            return clock.passed(heard_at + stock.PATIENCE_S)
        stall_timeout_s = self._context.settings.stall_timeout_s
        if not clock.passed(heard_at + stall_timeout_s):
            # Waking often lets the driver notice when this node is the one that was paused.
            clock.sweep_by(clock.now + stall_timeout_s / 4)
            return False
        if session.heard_at < clock.now - stall_timeout_s / 2:
            self._sessions.mark_silent(session)
        return True
