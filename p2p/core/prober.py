"""The client role's lookups: who holds what, with nothing left pinned."""

from dataclasses import dataclass
from functools import partial

from p2p.core import stock
from p2p.core.effects import Context
from p2p.core.lobby import Lobby, Visit
from p2p.core.messages import Ending, Lookup, LookupResp, too_long_for_a_frame
from p2p.core.reasons import Reason
from p2p.core.requests import Probe
from p2p.core.session import Session, State
from p2p.core.silence import Silence, reason_in


@dataclass(eq=False)
class _Asking:
    probe: Probe
    visit: Visit | None = None
    session: Session | None = None
    heard_at: float = 0.0


class Prober:
    def __init__(self, context: Context, lobby: Lobby, silence: Silence) -> None:
        self._context = context
        self._lobby = lobby
        self._silence = silence
        self._asking: dict[str, _Asking] = {}

    def __len__(self) -> int:
        return len(self._asking)

    def uses(self, session: Session) -> bool:
        return any(asking.session is session for asking in self._asking.values())

    def start(self, probe: Probe) -> None:
        id = self._context.new_id()
        asking = self._asking[id] = _Asking(probe)
        if problem := too_long_for_a_frame(probe.keys):
            self._end(id, Reason.TOO_LARGE, problem)
            return
        asking.visit = Visit(probe.peer, partial(self._ask, id), partial(self._end, id))
        self._lobby.enter(asking.visit)

    def cancel_all(self) -> None:
        for id in list(self._asking):
            self._end(id, Reason.CANCELLED)

    def _ask(self, id: str, session: Session) -> None:
        asking = self._asking[id]
        asking.session, asking.heard_at = session, self._context.now
        if asking.probe.keys:
            session.send(Lookup(id, asking.probe.keys, round_seq=0, pin=session.is_stock))
        else:
            self._end(id, Reason.COMPLETE)  # A stock peer would never answer.

    def receive(self, session: Session, message: LookupResp | Ending) -> None:
        id = message.kv_request_id
        asking = self._asking.get(id)
        if asking is None or asking.session is not session:
            return
        if isinstance(message, Ending):
            self._end(id, *reason_in(session, message))
        elif len(message.hits) != len(asking.probe.keys):
            self._end(id, Reason.TRANSFER_FAILED, f"{session.address} answered for other keys")
        else:
            asking.probe.hits = message.hits
            self._end(id, Reason.COMPLETE)

    def still_working(self, session: Session, id: str) -> None:
        if (asking := self._asking.get(id)) and asking.session is session:
            asking.heard_at = self._context.now

    def session_changed(self, session: Session) -> None:
        if session.state is State.CLOSED:
            for id in [id for id, asking in self._asking.items() if asking.session is session]:
                self._end(id, Reason.UNREACHABLE, f"the session with {session.address} ended")

    def sweep(self) -> None:
        for id, asking in list(self._asking.items()):
            if self._context.clock.passed(asking.probe.deadline_at):
                self._end(id, Reason.TIMEOUT, f"{asking.probe.peer} did not answer in time")
            elif asking.session and self._silence.too_long(asking.session, asking.heard_at):
                self._end(id, Reason.STALLED, f"{asking.probe.peer} went silent")

    def _end(self, id: str, reason: Reason, detail: str = "") -> None:
        asking = self._asking.pop(id)
        if asking.visit:
            self._lobby.leave(asking.visit)
        if asking.session and asking.session.is_stock and asking.probe.keys:
            asking.session.send(stock.closing_fetch(id))
        asking.probe.reason, asking.probe.detail = reason, detail
        self._context.call(asking.probe.on_end, asking.probe)
