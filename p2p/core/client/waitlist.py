"""Where a request waits for its peer's session to be ready, and for room under the peer's limit."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from p2p.core import stock
from p2p.core.clock import Timer
from p2p.core.effects import Context
from p2p.core.keyspace import KeySpace
from p2p.core.messages import Lookup
from p2p.core.reasons import Cause, Reason
from p2p.core.session.session import Session, SessionState
from p2p.core.session.table import Sessions

# Each of a node's loads may be asking sixteen peers at once.
MAX_WAITERS = 65_536

# A peer that has already gone silent gets this share of a stall timeout to show that it is back.
SILENT_PEER_SHARE = 0.1


@dataclass(eq=False)
class Waiter:
    """Exactly one of the callbacks is called, perhaps before `join` returns, unless it leaves."""

    space: KeySpace
    peer: str
    admit: Callable[[Session], None]
    refuse: Callable[[Cause], None]
    keys: int = 0
    is_patient: bool = False  # Hand-offs and notices wait out a slow handshake. Pulls do not.
    since: float = 0.0


@dataclass(eq=False)
class _Queue:
    """Its waiters are equally patient, so the first is always the next to be due."""

    session: Session
    is_patient: bool
    timer: Timer
    waiters: OrderedDict[Waiter, None] = field(default_factory=OrderedDict)
    is_due: bool = False


class Waitlist:
    def __init__(
        self, context: Context, sessions: Sessions, has_room: Callable[[Session, int], bool]
    ) -> None:
        self._context, self._sessions, self._has_room = context, sessions, has_room
        self._queues: dict[tuple[Session, bool], _Queue] = {}
        self._queue_of: dict[Waiter, _Queue] = {}

    def __len__(self) -> int:
        return len(self._queue_of)

    def join(self, waiter: Waiter) -> None:
        waiter.since = self._context.awake.now
        self._place(waiter)

    def leave(self, waiter: Waiter) -> None:
        if queue := self._queue_of.pop(waiter, None):
            del queue.waiters[waiter]
            if not queue.waiters:
                queue.timer.cancel()
                queue.session.users -= 1
                del self._queues[queue.session, queue.is_patient]

    def session_changed(self, session: Session) -> None:
        for is_patient in (False, True):
            if queue := self._queues.get((session, is_patient)):
                self._review_soon(queue)

    def _place(self, waiter: Waiter) -> None:
        session = self._sessions.reach(waiter.space, waiter.peer)
        if isinstance(session, Cause):
            waiter.refuse(session)
            return
        queue = self._queues.get((session, waiter.is_patient))
        if session.failure:
            waiter.refuse(session.failure)
        elif queue is None and self._is_open(session) and self._has_room(session, waiter.keys):
            waiter.admit(session)
        elif len(self) >= MAX_WAITERS:
            waiter.refuse(Cause(Reason.OVERLOADED, "too many requests are waiting for peers"))
        else:
            queue = queue or self._new_queue(session, waiter.is_patient)
            queue.waiters[waiter], self._queue_of[waiter] = None, queue

    def _new_queue(self, session: Session, is_patient: bool) -> _Queue:
        if session.state is SessionState.READY and not self._is_open(session):
            session.send(Lookup(self._context.new_id(), [], 0, pin=False))  # Are you back?
        session.users += 1
        queue = _Queue(session, is_patient, Timer(self._context.awake))
        self._queues[session, is_patient] = queue
        self._review_soon(queue)
        return queue

    def _is_open(self, session: Session) -> bool:
        return session.state is SessionState.READY and not self._context.health.is_silent(
            session.address
        )

    def _review_soon(self, queue: _Queue) -> None:
        if not queue.is_due:
            queue.is_due = True
            self._context.soon(self._review, queue)

    def _review(self, queue: _Queue) -> None:
        """One waiter at a time, since there may be thousands."""
        queue.is_due = False
        waiter = next(iter(queue.waiters), None)
        if waiter and (outcome := self._outcome(queue, waiter)):
            self.leave(waiter)
            self._review_soon(queue)
            outcome()

    def _outcome(self, queue: _Queue, waiter: Waiter) -> Callable[[], None] | None:
        session, health, peer = queue.session, self._context.health, waiter.peer
        if session.failure:
            return partial(waiter.refuse, session.failure)
        if session.state is SessionState.CLOSED:
            return partial(self._place, waiter)
        if self._is_open(session):
            queue.timer.cancel()
            return partial(waiter.admit, session) if self._has_room(session, waiter.keys) else None
        give_up_at = waiter.since + self._patience_s(session, waiter)
        if self._context.awake.now < give_up_at:
            queue.timer.set(give_up_at, partial(self._review_soon, queue))
            return None
        if health.is_silent(session.address):
            cause = Cause(Reason.PEER_DOWN, f"{peer} has been silent since it stalled")
        else:
            cause = Cause(Reason.STALLED, f"{peer} did not answer the handshake")
            stock.note_silence(session)
        return partial(waiter.refuse, cause)

    def _patience_s(self, session: Session, waiter: Waiter) -> float:
        settings = self._context.settings
        if self._context.health.is_silent(session.address):
            return settings.stall_timeout_s * (1 if waiter.is_patient else SILENT_PEER_SHARE)
        return settings.peer_timeout_s if waiter.is_patient else stock.patience_s(session)
