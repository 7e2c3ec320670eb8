"""A `ControlLink` that mistreats the frames it sends. Wrap both ends to spoil both directions."""

import time
from collections import Counter, deque
from collections.abc import Callable
from functools import partial

from transports.control import ControlLink, Loss, Lost, Received
from transports.faults.agenda import Agenda, Clock, Timer, real_timer
from transports.faults.plan import FRAME_FAULTS, Dice, Fault, Plan

# Calls on the inner link that wait their turn, each with the earliest time at which it may go.
_Line = deque[tuple[float, Callable[[], None]]]


class FaultyLink:
    """Held frames leave during `receive`, so call that after each `wait` or simulated timer."""

    def __init__(
        self,
        inner: ControlLink,
        plan: Plan,
        *,
        clock: Clock = time.monotonic,
        timer: Timer = real_timer,
    ) -> None:
        self.fired: Counter[Fault] = Counter()
        self._inner = inner
        self.admission = inner.admission
        self._agenda = Agenda(clock, timer, inner.wake)
        self._lines: dict[str, _Line] = {}
        self._losses: dict[str, Lost] = {}
        self.set_plan(plan)

    def set_plan(self, plan: Plan) -> None:
        """Follow another plan from its start. Any thread may call this."""
        self._dice = Dice(plan, self.fired)

    @property
    def address(self) -> str:
        return self._inner.address

    def send(self, peer: str, frame: bytes) -> None:
        if peer in self._losses:
            return
        send = partial(self._inner.send, peer, frame)
        rule = self._dice.roll(FRAME_FAULTS, frame)
        if rule is None:
            self._in_turn(peer, send)
            return
        due_at = self._agenda.now() + rule.delay_s
        match rule.fault:
            case Fault.DELAY:
                self._hold(peer, due_at, send)
            case Fault.REORDER:
                self._agenda.add(due_at, partial(self._in_turn, peer, send))
            case Fault.DUPLICATE:
                self._in_turn(peer, send)
                self._agenda.add(due_at, partial(self._in_turn, peer, send))
            case Fault.DROP_LINK:
                self._lines.pop(peer, None)
                self._inner.hang_up(peer)
                self._losses[peer] = Lost(peer, Loss.DROPPED, "injected fault: drop_link")
                self._inner.wake()

    def hang_up(self, peer: str) -> None:
        self._losses.pop(peer, None)
        self._in_turn(peer, partial(self._inner.hang_up, peer))

    def receive(self) -> list[Received | Lost]:
        self._agenda.run_due()
        batch = [*self._inner.receive(), *self._losses.values()]
        self._losses.clear()
        for news in batch:
            if isinstance(news, Lost):
                self._lines.pop(news.peer, None)
        return batch

    def wait(self, timeout_s: float | None) -> None:
        if not self._losses:
            self._inner.wait(timeout_s)

    def wake(self) -> None:
        self._inner.wake()

    def close(self) -> None:
        self._agenda.clear()
        self._lines.clear()
        self._inner.close()

    def _in_turn(self, peer: str, call: Callable[[], None]) -> None:
        if peer in self._lines:
            self._hold(peer, self._lines[peer][-1][0], call)
        else:
            call()

    def _hold(self, peer: str, due_at: float, call: Callable[[], None]) -> None:
        line = self._lines.setdefault(peer, deque())
        due_at = max(due_at, line[-1][0]) if line else due_at
        line.append((due_at, call))
        self._agenda.add(due_at, partial(self._let_one_go, peer, line))

    def _let_one_go(self, peer: str, line: _Line) -> None:
        if self._lines.get(peer) is line:  # Otherwise it was lost with its connection.
            _, call = line.popleft()
            if not line:
                del self._lines[peer]
            call()
