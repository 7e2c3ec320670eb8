"""The requests that each server has yet to answer, and whether it still works on them.

Busy is not dead: a kvpeer server keeps naming the rounds that it has. Times here are on the clock
that stops while this node is paused, so that no peer is blamed for our own absence.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from p2p.core import stock
from p2p.core.clock import Timer
from p2p.core.effects import Context
from p2p.core.messages import MAX_KEYS_PER_PEER, MAX_ROUNDS_PER_PEER, Working
from p2p.core.reasons import Cause, Reason
from p2p.core.session.session import Session

# A server forgets an abandoned round a moment after we do, so we stay this far under its limit.
SPARE_ROUNDS = 64
# Waking this often in a stall timeout lets the driver notice when this node has been paused.
CHECKS_PER_STALL = 4


@dataclass(eq=False)
class _Line:
    timer: Timer
    requests: dict[str, tuple[int, Callable[[Cause], None]]] = field(default_factory=dict)
    keys: int = 0
    # A server reads in order, so a request that it has not mentioned is alive for as long as it
    # is still getting to earlier ones.
    unread: OrderedDict[str, float] = field(default_factory=OrderedDict)  # When each was sent.
    reading_at: float = -math.inf
    heard_at: dict[str, float] = field(default_factory=dict)
    noticed_at: float = -math.inf
    writing: dict[str, float] = field(default_factory=dict)  # Rounds being written, and since when.


class Liveness:
    def __init__(self, context: Context, on_change: Callable[[Session], None]) -> None:
        """`on_change` is told when a session has room again, or has gone silent."""
        self._context, self._clock = context, context.awake
        self._on_change = on_change
        self._lines: dict[Session, _Line] = {}

    def has_room(self, session: Session, keys: int) -> bool:
        line = self._lines.get(session)
        return line is None or (
            len(line.requests) < MAX_ROUNDS_PER_PEER - SPARE_ROUNDS
            and line.keys + keys <= MAX_KEYS_PER_PEER
        )

    def watch(
        self, session: Session, id: str, keys: int, on_lost: Callable[[Cause], None], timed: bool
    ) -> None:
        line = self._lines.get(session)
        if line is None:
            line = self._lines[session] = _Line(Timer(self._clock))
        line.requests[id] = (keys, on_lost)
        line.keys += keys
        if timed:
            line.unread[id] = self._clock.now
            if not line.timer.is_set:
                self._check_by(session, line, math.inf)

    def forget(self, session: Session, id: str) -> None:
        line = self._lines.get(session)
        if line is None or id not in line.requests:
            return
        line.keys -= line.requests.pop(id)[0]
        line.unread.pop(id, None)
        line.heard_at.pop(id, None)
        if not line.requests:
            line.timer.cancel()
            del self._lines[session]
        self._on_change(session)

    def heard(self, session: Session, id: str) -> None:
        if line := self._lines.get(session):
            self._heard(line, id)

    def noticed(self, session: Session, notice: Working) -> None:
        if line := self._lines.get(session):
            now = self._clock.now
            line.heard_at.update(dict.fromkeys(line.heard_at.keys() & notice.ids, now))
            for id in list(filter(line.unread.__contains__, notice.ids)):
                self._heard(line, id)
            line.writing = {id: line.writing.get(id, line.noticed_at) for id in notice.writing}
            line.noticed_at = now

    def busy_at(self, session: Session, id: str = "") -> float:
        """When the server last said that it was alive, and was not yet writing this round."""
        line = self._lines.get(session)
        return line.writing.get(id, line.noticed_at) if line else -math.inf

    def session_closed(self, session: Session) -> None:
        if line := self._lines.get(session):
            cause = Cause(Reason.UNREACHABLE, f"the session with {session.address} ended")
            self._lose(session, line, list(line.requests), cause)

    def _heard(self, line: _Line, id: str) -> None:
        if id in line.unread:
            if id == next(iter(line.unread)):
                line.reading_at = self._clock.now
            del line.unread[id]
        elif id not in line.heard_at:
            return
        line.heard_at[id] = self._clock.now

    def _check_by(self, session: Session, line: _Line, at: float) -> None:
        next_at = self._clock.now + stock.patience_s(session) / CHECKS_PER_STALL
        line.timer.set(min(at, next_at), partial(self._check, session, line))

    def _check(self, session: Session, line: _Line) -> None:
        now, patience_s = self._clock.now, stock.patience_s(session)
        first_sent_at = next(iter(line.unread.values()), math.inf)
        oldest_at = min([max(first_sent_at, line.reading_at), *line.heard_at.values()])
        is_mute = session.heard_at < now - patience_s / 2
        if now < oldest_at + patience_s:
            self._check_by(session, line, oldest_at + patience_s)
            return
        self._check_by(session, line, math.inf)
        if self._context.is_behind and not is_mute:
            return  # The word that we are missing may be in our own inbox.
        if is_mute:
            stock.note_silence(session)
        since = {id: max(at, line.reading_at) for id, at in line.unread.items()} | line.heard_at
        stalled = [id for id, at in since.items() if now >= at + patience_s]
        self._lose(session, line, stalled, Cause(Reason.STALLED, f"{session.address} went silent"))

    def _lose(self, session: Session, line: _Line, ids: list[str], cause: Cause) -> None:
        for id in ids:
            self._context.soon(line.requests[id][1], cause)
            self.forget(session, id)
