"""Where a request waits for its peer's session to be ready."""

from collections.abc import Callable
from dataclasses import dataclass

from p2p.core import stock
from p2p.core.effects import Context
from p2p.core.messages import Lookup
from p2p.core.reasons import Reason
from p2p.core.session import Session, State
from p2p.core.sessions import Sessions

MAX_VISITS = 16_384

# A peer that has already gone silent gets this share of a stall timeout to show that it is back.
SILENT_PEER_SHARE = 0.1


@dataclass(eq=False)
class Visit:
    """Exactly one of the callbacks is called, perhaps before `enter` returns, unless it leaves."""

    peer: str
    admit: Callable[[Session], None]
    refuse: Callable[[Reason, str], None]
    patient: bool = False  # Hand-offs and notices wait out a slow handshake. Pulls do not.
    since: float = 0.0


class Lobby:
    def __init__(self, context: Context, sessions: Sessions) -> None:
        self._context = context
        self._sessions = sessions
        self._waiting: dict[Visit, Session] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def enter(self, visit: Visit) -> None:
        visit.since = self._context.now
        self._seat(visit)

    def leave(self, visit: Visit) -> None:
        self._waiting.pop(visit, None)

    def waits_for(self, session: Session) -> bool:
        return session in self._waiting.values()

    def session_changed(self, session: Session) -> None:
        for visit in [v for v, awaited in self._waiting.items() if awaited is session]:
            if self._waiting.pop(visit, None) is None:
                continue  # An earlier visit's callback made it leave.
            if session.failure:
                visit.refuse(*session.failure)
            else:
                self._seat(visit)

    def _seat(self, visit: Visit) -> None:
        session = self._sessions.reach(visit.peer)
        if session is None:
            visit.refuse(Reason.OVERLOADED, "this node has reached its max_peers")
        elif session.failure:
            visit.refuse(*session.failure)
        elif session.state is State.READY and not self._sessions.is_silent(visit.peer):
            visit.admit(session)
        elif len(self._waiting) >= MAX_VISITS:
            visit.refuse(Reason.OVERLOADED, "too many requests are waiting for a handshake")
        else:
            if session.state is State.READY and not self.waits_for(session):
                session.send(Lookup(self._context.new_id(), [], 0, pin=False))  # Are you back?
            self._waiting[visit] = session

    def sweep(self) -> None:
        for visit, session in list(self._waiting.items()):
            give_up_at = visit.since + self._patience_s(visit, session)
            if visit not in self._waiting or not self._context.clock.passed(give_up_at):
                continue
            del self._waiting[visit]
            if self._sessions.is_silent(visit.peer):
                visit.refuse(Reason.PEER_DOWN, f"{visit.peer} has been silent since it stalled")
                continue
            if not session.is_stock and session.state is not State.RESTING:
                self._sessions.mark_silent(session)
            visit.refuse(Reason.STALLED, f"{visit.peer} did not answer the handshake")

    def _patience_s(self, visit: Visit, session: Session) -> float:
        settings = self._context.settings
        if self._sessions.is_silent(visit.peer):
            return settings.stall_timeout_s * (1 if visit.patient else SILENT_PEER_SHARE)
        if visit.patient:
            return settings.peer_timeout_s
        if session.is_stock or session.state is State.RESTING:
            return stock.PATIENCE_S
        return settings.stall_timeout_s
