"""Requests to list, fill or evict a node's cache. They travel outside any session."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from p2p.core.clock import Timer
from p2p.core.effects import Context, HangUp, Send
from p2p.core.messages import AdminReply, AdminRequest
from p2p.core.reasons import Cause, Reason
from p2p.core.session.table import Sessions
from transports import Loss, Lost

MAX_SERVING = 32  # Each member of a fleet that is stopping asks for one thing at a time.
MAX_CALLERS = 256  # Those that have a connection for this alone.
HANG_UP_S = 5.0  # Longer than the rest between two pieces of a copy.


@dataclass(frozen=True)
class Caller:
    name: str  # What it calls itself, which proves nothing.
    origin: str  # The IP that its connection came from, if the link knows.


# It must not wait, and gives its reply to the last argument once, on the driver's thread.
Serve = Callable[[AdminRequest, Caller, Callable[[AdminReply], None]], None]


@dataclass(eq=False)
class _Question:
    peer: str
    timer: Timer
    on_reply: Callable[[AdminReply | Cause], None]


class Admin:
    def __init__(self, context: Context, sessions: Sessions) -> None:
        self._context, self._sessions = context, sessions
        self.serve: Serve = _refuse  # The pool's owner may replace it.
        self._questions: dict[str, _Question] = {}
        self._serving = 0
        self._hang_ups: dict[str, Timer] = {}

    def __len__(self) -> int:
        return len(self._questions) + self._serving

    def ask(
        self,
        peer: str,
        request: AdminRequest,
        timeout_s: float,
        on_reply: Callable[[AdminReply | Cause], None],
    ) -> None:
        """The peer must be known not to be stock, which would take this for a broken session."""
        request.id = id = self._context.new_id()
        question = self._questions[id] = _Question(peer, Timer(self._context.clock), on_reply)
        late = Cause(Reason.STALLED, f"{peer} did not answer in {timeout_s:.3g} s")
        question.timer.set_in(timeout_s, partial(self._answer, id, late))
        self._send(peer, request)

    def end_all(self, cause: Cause) -> None:
        for id in list(self._questions):
            self._answer(id, cause)

    def receive(self, caller: Caller, message: AdminRequest | AdminReply) -> None:
        if isinstance(message, AdminReply):
            self._answer(message.id, message)
        elif self._serving >= MAX_SERVING:
            busy = f"it has {MAX_SERVING} such requests already"
            self._send(caller.name, AdminReply(message.id, Reason.OVERLOADED, busy))
        else:
            self._serving += 1
            self._context.call(
                self.serve, message, caller, partial(self._reply, caller, message.id)
            )

    def lost(self, event: Lost) -> None:
        reason = Reason.DENIED if event.loss is Loss.DENIED else Reason.UNREACHABLE
        for id in [id for id, asked in self._questions.items() if asked.peer == event.peer]:
            self._answer(id, Cause(reason, f"{event.peer}: {event.detail}"))

    def _answer(self, id: str, reply: AdminReply | Cause) -> None:
        if question := self._questions.pop(id, None):
            question.timer.cancel()
            self._context.call(question.on_reply, reply)

    def _reply(self, caller: Caller, id: str, reply: AdminReply) -> None:
        self._serving -= 1
        reply.id, reply.detail = id, reply.detail[:1000]
        if reply.reason == Reason.DENIED:
            self._context.counts["requests_refused"] += 1
            self._context.warn("request refused", f"{caller.name}: {reply.detail}")
        self._send(caller.name, reply)

    def _send(self, peer: str, message: AdminRequest | AdminReply) -> None:
        self._context.emit(Send(peer, message))
        timer = self._hang_ups.pop(peer, None) or Timer(self._context.clock)
        self._hang_ups[peer] = timer
        timer.set_in(HANG_UP_S, partial(self._hang_up, peer))
        if len(self._hang_ups) > MAX_CALLERS:
            self._hang_up(next(iter(self._hang_ups)))

    def _hang_up(self, peer: str) -> None:
        self._hang_ups.pop(peer).cancel()
        session = self._sessions.get(peer)
        if session is None or session.address != peer:
            self._context.emit(HangUp(peer))


def _refuse(request: AdminRequest, caller: Caller, reply: Callable[[AdminReply], None]) -> None:
    reply(AdminReply("", Reason.INCOMPATIBLE, "its pool cannot be listed, filled or evicted"))
