"""A `TicketedTransport` inside one process. A write goes through a window, or as over TCP."""

from dataclasses import replace
from functools import partial

from kvpeer.lab.memory.transport import MemoryTransport
from transports.admission import Admission
from transports.data import Completion, Outcome, Path, Reach, Write
from transports.paths import Expect, best_path

FALLS_BACK_EVERY = 3  # So that one round's writes take both paths.
_TCP = Path("tcp", "simulated")


class MemoryTicketedTransport(MemoryTransport):
    """Made by `MemoryNetwork.ticketed_transport`."""

    host = ""  # Those with the same one use their windows.

    def listen(self, address: str, admission: Admission) -> Reach:
        self._expected: dict[str, Expect] = {}
        self._reach = Reach(0, self.host, no_rdma="simulated")
        return self._reach

    @property
    def open_tickets(self) -> int:
        return len(self._expected)

    def expect(self, expect: Expect) -> None:
        self._expected[expect.ticket] = expect

    def revoke(self, ticket: str) -> None:
        self._expected.pop(ticket, None)

    def _is_over_tcp(self, write: Write) -> bool:
        if write.ticket is None:
            return False
        is_best = best_path(write.ticket.reach, self._reach).name == "tcp"
        return is_best or write.ticket.tcp_only or write.id % FALLS_BACK_EVERY == 0

    def _land(self, write: Write, index: int, block: bytes) -> None:
        owner = self._owner_of(write.target)
        if not (self._is_over_tcp(write) and isinstance(owner, MemoryTicketedTransport)):
            super()._land(write, index, block)
            return
        assert write.ticket
        expect, position = owner._expected.get(write.ticket.id), write.ticket.start + index
        if expect is None:
            self._end(write, Outcome.BROKEN, "the ticket has been revoked")
            return
        if self.may_land(write, index):
            owner._slot(expect.slots[position], len(block))[:] = block
            if position % 2:  # The rest are summed later, as on a slow link.
                expect.landed(position, 1)
        self._next(write, partial(self._read, write, index + 1))

    def _ending(self, write: Write, outcome: Outcome, detail: str) -> Completion:
        ending = super()._ending(write, outcome, detail)
        return replace(ending, path=_TCP) if self._is_over_tcp(write) else ending
