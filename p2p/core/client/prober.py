"""The client role's lookups: who holds what, with nothing left pinned."""

import math
from dataclasses import dataclass
from functools import partial

from p2p.core import stock
from p2p.core.client.liveness import Liveness
from p2p.core.client.waitlist import Waiter, Waitlist
from p2p.core.clock import Timer
from p2p.core.effects import Context
from p2p.core.messages import Ending, Lookup, LookupResp
from p2p.core.reasons import COMPLETE, Cause, Reason
from p2p.core.requests import TURN_KEYS, Probe
from p2p.core.session.session import Session


@dataclass(eq=False)
class _Asking:
    timer: Timer
    waiter: Waiter | None = None
    lookup: tuple[Session, str] | None = None  # For the piece that is being asked about.


class Prober:
    def __init__(self, context: Context, waitlist: Waitlist, liveness: Liveness) -> None:
        self._context, self._waitlist, self._liveness = context, waitlist, liveness
        self._asking: dict[Probe, _Asking] = {}
        self._lookups: dict[tuple[Session, str], Probe] = {}

    def __len__(self) -> int:
        return len(self._asking)

    def start(self, probe: Probe) -> None:
        asking = self._asking[probe] = _Asking(Timer(self._context.clock))
        late = Cause(Reason.TIMEOUT, f"{probe.peer} did not answer in time")
        asking.timer.set(probe.deadline_at, partial(self.end, probe, late))
        self._wait_to_ask(probe)

    def end(self, probe: Probe, cause: Cause) -> None:
        if asking := self._asking.pop(probe, None):
            asking.timer.cancel()
            self._close_piece(asking)
            self._context.call(probe.on_news, probe, cause)

    def end_all(self, cause: Cause) -> None:
        for probe in list(self._asking):
            self.end(probe, cause)

    def busy_at(self, probe: Probe) -> float:
        asking = self._asking.get(probe)
        return self._liveness.busy_at(*asking.lookup) if asking and asking.lookup else -math.inf

    def receive(self, session: Session, message: LookupResp | Ending) -> None:
        probe = self._lookups.get((session, message.kv_request_id))
        if probe is None:
            return
        if isinstance(message, Ending):
            self.end(probe, message.cause(session.address))
        elif len(message.hits) != _next_piece_size(probe):
            problem = f"{session.address} answered for other keys"
            self.end(probe, Cause(Reason.TRANSFER_FAILED, problem))
        else:
            probe.hits.extend(message.hits)
            if not _next_piece_size(probe):
                self.end(probe, COMPLETE)
                return
            self._close_piece(self._asking[probe])
            self._context.call(probe.on_news, probe, None)
            self._wait_to_ask(probe)

    def _wait_to_ask(self, probe: Probe) -> None:
        admit, refuse = partial(self._ask, probe), partial(self.end, probe)
        size = _next_piece_size(probe)
        waiter = Waiter(probe.space, probe.peer, admit, refuse, size, probe.is_patient)
        self._asking[probe].waiter = waiter
        self._waitlist.join(waiter)

    def _ask(self, probe: Probe, session: Session) -> None:
        keys = list(probe.keys[len(probe.hits) : len(probe.hits) + TURN_KEYS])
        # A stock peer would never answer a lookup of nothing.
        if ending := stock.distrust(session) if keys else COMPLETE:
            self.end(probe, ending)
            return
        id = self._context.new_id()
        self._asking[probe].lookup, self._lookups[session, id] = (session, id), probe
        session.users += 1
        self._liveness.watch(session, id, len(keys), partial(self.end, probe), timed=True)
        session.send(Lookup(id, keys, round_seq=0, pin=session.is_stock))

    def _close_piece(self, asking: _Asking) -> None:
        if asking.waiter:
            self._waitlist.leave(asking.waiter)
        if asking.lookup:
            session, id = asking.lookup
            del self._lookups[session, id]
            session.users -= 1
            self._liveness.forget(session, id)
            stock.close_id(session, id)
        asking.waiter = asking.lookup = None


def _next_piece_size(probe: Probe) -> int:
    return min(len(probe.keys) - len(probe.hits), TURN_KEYS)
