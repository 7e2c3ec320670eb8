"""One client's rounds on this server: their running totals, and whose turn it is to be written."""

import math
from collections import OrderedDict
from dataclasses import dataclass

from sortedcontainers import SortedDict

from p2p.core import stock
from p2p.core.clock import Timer
from p2p.core.effects import Context
from p2p.core.messages import MAX_NUMBER, Working
from p2p.core.server.pace import MAX_WRITES_IN_FLIGHT, Pace
from p2p.core.server.round import ServerRound, ServerState, Slice
from p2p.core.session.session import Session
from transports import Endpoint

NOTICES_PER_STALL = 4  # So three can be late before the client gives up.
SHORTEST_STALL_S = 0.05  # Or a client could have us do nothing but send notices.


@dataclass(slots=True)
class _Entry:
    """What the totals include of one round."""

    turn: int  # The lowest goes next. A new round goes before all that have had a turn.
    keys: int = 0
    unsent_blocks: int = 0


class Account:
    def __init__(self, context: Context, session: Session) -> None:
        self._context, self.session = context, session
        self.block_bytes = session.space.block_bytes
        stall_s = session.hello.stall_timeout_s if session.hello else stock.PATIENCE_S
        self._stall_s = max(stall_s, SHORTEST_STALL_S)
        self.pace = Pace(self._stall_s)
        self.crawled_at = -math.inf  # When a slow write to it was last seen to move.
        self.target: Endpoint | None = None
        self.rounds: dict[tuple[str, int], ServerRound] = {}
        self.holding: dict[str, dict[ServerRound, None]] = {}  # By id, which stock rounds share.
        self.keys = self.unsent_blocks = 0
        self._entries: dict[ServerRound, _Entry] = {}
        self._ready: SortedDict[int, ServerRound] = SortedDict()  # By turn.
        self._tiny: OrderedDict[ServerRound, None] = OrderedDict()  # Ready, and needing no room.
        self._slices: list[Slice] = []
        self._notice = Timer(context.clock)

    def add(self, round: ServerRound) -> None:
        self.rounds[round.id, round.seq] = round
        self._entries[round] = _Entry(turn=self._context.serial() - MAX_NUMBER)
        self.session.users += 1
        if self.session.hello and not self._notice.is_set:
            self._notify_later()

    def update(self, round: ServerRound, budget_bytes: int) -> None:
        """Bring the totals and the queues up to date with one round."""
        entry = self._entries.get(round)
        if entry is None:
            return
        keys = 0 if round.state is ServerState.ENDED else round.size
        self.keys += keys - entry.keys
        self.unsent_blocks += round.unsent_blocks - entry.unsent_blocks
        entry.keys, entry.unsent_blocks = keys, round.unsent_blocks
        if round.ready_blocks > 0:
            self._ready[entry.turn] = round
            if round.size * self.block_bytes * MAX_WRITES_IN_FLIGHT <= budget_bytes:
                self._tiny[round] = None
        else:
            self._ready.pop(entry.turn, None)
            self._tiny.pop(round, None)
        if round.state is ServerState.HOLDING:
            self.holding.setdefault(round.id, {})[round] = None
        elif round in self.holding.get(round.id, ()):
            del self.holding[round.id][round]
            if not self.holding[round.id]:
                del self.holding[round.id]
        if round.state is ServerState.ENDED:
            del self.rounds[round.id, round.seq], self._entries[round]
            self.session.users -= 1
            if not self.rounds:
                self._notice.cancel()
                self._slices.clear()

    def post_next(self, budget_bytes: int) -> Slice | None:
        if not self._ready:
            return None
        # Slices still being summed count too, or hashing could fall ever further behind.
        self._slices = [s for s in self._slices if s.is_sending]
        block_bytes = self.block_bytes
        ahead_bytes = sum(slice.count for slice in self._slices) * block_bytes
        is_full = ahead_bytes >= budget_bytes
        if len(self._slices) >= MAX_WRITES_IN_FLIGHT or (is_full and not self._tiny):
            return None
        round = next(iter(self._tiny)) if is_full else self._ready.peekitem(0)[1]
        most_blocks = self.pace.slice_blocks(budget_bytes, round.size, block_bytes)
        self._slices.append(slice := round.post(most_blocks, ahead_bytes))
        entry = self._entries[round]
        del self._ready[entry.turn]
        self._tiny.pop(round, None)
        entry.turn = slice.write_id
        self.update(round, budget_bytes)
        return slice

    def _notify_later(self) -> None:
        self._notice.set_in(self._stall_s / NOTICES_PER_STALL, self._notify)

    def _notify(self) -> None:
        self._notify_later()
        # Naming each round is how a client finds a lost one.
        if ids := [round.id for round in self._entries if round.state is not ServerState.DRAINING]:
            writing = dict.fromkeys(s.round.id for s in self._slices if s.is_sending)
            self.session.send(Working(ids, list(writing)))
