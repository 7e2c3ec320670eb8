"""Requests to list, fill or evict a node's cache. They travel outside any session."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from p2p.core.clock import Timer
from p2p.core.effects import Context
from p2p.core.messages import AdminReply, AdminRequest
from p2p.core.reasons import Cause, Reason
from p2p.core.session.contacts import Contacts
from p2p.core.status import Status
from transports import Loss, Lost

MAX_SERVING = 32  # Each member of a fleet that is stopping asks for one thing at a time.


@dataclass(frozen=True)
class Caller:
    name: str  # What it calls itself, which proves nothing.
    origin: str  # The IP that its connection came from, if the link knows.


class Host(Protocol):
    """What a node answers outside sessions, on the driver's thread. It never waits."""

    def describe(self) -> Status: ...

    def administer(
        self, request: AdminRequest, caller: Caller, reply: Callable[[AdminReply], None]
    ) -> None:
        """Call `reply` once, on the driver's thread."""


@dataclass(eq=False)
class _Question:
    peer: str
    timer: Timer
    on_reply: Callable[[AdminReply | Cause], None]


class Admin:
    def __init__(self, context: Context, contacts: Contacts) -> None:
        self._context, self._send = context, contacts.send_and_linger
        self._questions: dict[str, _Question] = {}
        self._serving = 0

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

    def receive(self, host: Host, caller: Caller, message: AdminRequest | AdminReply) -> None:
        if isinstance(message, AdminReply):
            self._answer(message.id, message)
        elif self._serving >= MAX_SERVING:
            busy = f"it has {MAX_SERVING} such requests already"
            self._send(caller.name, AdminReply(message.id, Reason.OVERLOADED, busy))
        else:
            self._serving += 1
            self._context.call(
                host.administer, message, caller, partial(self._reply, caller, message.id)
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
