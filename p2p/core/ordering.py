"""Keeping sends and receives paired on an ordered, two-sided transport.

The server announces each slice, numbered, in the order that it sends them. The client posts a
receive for every one: into its round's slots, or into scratch if the round was refused or
abandoned. A slice that nobody wants thus keeps its place, and later ones get their own bytes.
The numbers belong to the link, not to a session, because the order outlives a reconnect.
"""

from collections import Counter, deque
from collections.abc import Callable

from p2p.core.effects import Context
from p2p.core.messages import Announce, Failing, RoundMessage
from p2p.core.reasons import Reason
from p2p.core.recent import Recent
from p2p.core.session.session import Session
from transports import Completion, Outcome
from transports.ordered import Receive

# A server has far fewer writes in flight. Past this, its link is left to fall out of step.
MAX_RECEIVES_PER_LINK = 1024


def _link(session: Session) -> int:
    return session.hello.incarnation if session.hello else 0


class Announcer:
    def __init__(self) -> None:
        self._sent: Counter[int] = Counter()

    def announce(self, session: Session, id: str, start: int, count: int) -> None:
        session.send(Announce(id, self._sent[_link(session)], start, count))
        self._sent[_link(session)] += 1


class ReceiveOrder:
    """A send that has ended may not have been received yet. So what a server says of a round is
    held back until the round's earlier receives have ended, and the client role need not know.
    """

    def __init__(self, context: Context, deliver: Callable[[Session, RoundMessage], None]) -> None:
        self._context = context
        self._deliver = deliver
        self._received: Counter[int] = Counter()
        self._waiting: Counter[int] = Counter()  # Pending receives, by link.
        # For each round: its pending receives, and the messages behind them, in one order.
        self._backlogs: dict[tuple[Session, str], deque[int | RoundMessage]] = {}
        self._pending: dict[int, tuple[Session, str]] = {}
        # By the two tokens, as the peer's stamps have them.
        self._closed: Recent[tuple[int, ...], Session] = Recent(
            context.clock, context.settings.peer_timeout_s
        )

    def __len__(self) -> int:
        return len(self._pending)

    def announced(self, session: Session, slice: Announce, slots: list[int] | None) -> None:
        assert session.theirs is not None
        id = slice.kv_request_id
        if slice.number != self._received[_link(session)]:
            # One was lost, and its size with it. No later receive could be trusted.
            self._fail(session, id, "a slice's announcement was lost, so the link is out of step")
            return
        if self._waiting[_link(session)] >= MAX_RECEIVES_PER_LINK:
            self._fail(session, id, "it has announced too many slices that it has not sent")
            return
        self._received[_link(session)] += 1
        self._waiting[_link(session)] += 1
        receive_id = self._context.serial()
        self._pending[receive_id] = (session, id)
        self._backlogs.setdefault((session, id), deque()).append(receive_id)
        self._context.emit(Receive(receive_id, session.theirs.endpoint, slice.count, slots))

    def announced_late(self, slice: Announce) -> None:
        """It may have crossed our `disconnect`. The slice was sent, so it must keep its place."""
        session = self._closed.get(slice.stamp[:2]) if slice.stamp else None
        if session and session.accepts(slice):
            self.announced(session, slice, None)

    def session_closed(self, session: Session) -> None:
        if self._context.ordered and session.hello:
            self._closed.put((session.hello.token, session.token), session)

    def receive(self, session: Session, message: RoundMessage) -> None:
        backlog = self._backlogs.get((session, message.kv_request_id))
        if not backlog:
            self._deliver(session, message)
        elif len(backlog) < 2 * MAX_RECEIVES_PER_LINK:  # A lost message only stalls its round.
            backlog.append(message)

    def completed(self, completion: Completion) -> None:
        if completion.write_id not in self._pending or not completion.outcome.is_ending:
            return
        session, id = self._pending.pop(completion.write_id)
        self._waiting[_link(session)] -= 1
        if not self._waiting[_link(session)]:
            del self._waiting[_link(session)]
        if completion.outcome is not Outcome.DONE:
            self._fail(session, id, f"a receive failed: {completion.detail}")
        entries = self._backlogs[session, id]
        entries.remove(completion.write_id)
        while entries and isinstance(message := entries[0], RoundMessage):
            entries.popleft()
            self._deliver(session, message)
        if not entries:
            del self._backlogs[session, id]

    def _fail(self, session: Session, id: str, detail: str) -> None:
        self._deliver(session, Failing(id, reason=Reason.TRANSFER_FAILED, detail=detail))
