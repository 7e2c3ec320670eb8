"""The rounds whose slots a late write may still reach, and when to fence them."""

import math
from collections import OrderedDict
from collections.abc import Callable

from p2p.core.client.round import ClientRound, ClientState
from p2p.core.clock import Timer
from p2p.core.effects import Context, ReuseWindow
from p2p.core.recent import Recent
from p2p.core.session.session import Session
from transports import Endpoint

# A quarantine that holds this share of the pool is fenced after a stall timeout, not a drain one.
LARGE_SHARE = 0.25

_Name = tuple[Session, str]


class Quarantine:
    def __init__(self, context: Context, fence: Callable[[], None]) -> None:
        self._context, self._fence = context, fence
        self._timer = Timer(context.clock)
        self.rounds: OrderedDict[ClientRound, float] = OrderedDict()  # With when each came.
        self.slots = self._bytes = 0
        # Rounds that a fence ended, each with its window and all the rounds that may write there.
        self._fenced: Recent[_Name, tuple[Endpoint, set[_Name]]] = Recent(
            context.clock, context.settings.idle_timeout_s
        )

    def add(self, round: ClientRound) -> None:
        self.rounds[round] = self._context.now
        self._count(round, +1)

    def remove(self, round: ClientRound) -> None:
        del self.rounds[round]
        self._count(round, -1)

    def _count(self, round: ClientRound, sign: int) -> None:
        slots = sign * round.confirmed.count(0)
        self.slots += slots
        self._bytes += slots * round.fetch.space.block_bytes
        self.review()

    def review(self) -> None:
        context, settings = self._context, self._context.settings
        patience_s = settings.drain_timeout_s
        if self._bytes > LARGE_SHARE * context.endpoint.num_blocks * context.endpoint.block_len:
            patience_s = min(patience_s, settings.stall_timeout_s)
        due_at = next(iter(self.rounds.values()), math.inf) + patience_s
        self._timer.set(min(due_at, context.fence_by) if self.rounds else math.inf, self._fence)

    def window_fenced(self, window: Endpoint) -> None:
        """Its addresses stay out of use until the server of each of these rounds has stopped."""
        if all(round.state is ClientState.ABANDONED for round in self.rounds):
            writers = {(round.session, round.id) for round in self.rounds}
            for name in writers:
                self._fenced.put(name, (window, writers))
            if not writers:
                self._context.emit(ReuseWindow(window))

    def writes_ended(self, name: _Name) -> None:
        if entry := self._fenced.get(name):
            window, writers = entry
            self._fenced.forget(name)
            writers.remove(name)
            if not writers:
                self._context.emit(ReuseWindow(window))
