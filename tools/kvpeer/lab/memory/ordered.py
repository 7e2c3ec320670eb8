"""An `OrderedTransport` inside one process.

A transfer starts once its write and its receive are both first in line. Its blocks leave in one
step, which ends the write, and land in a later one, which ends the receive.
"""

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

from kvpeer.lab.memory.steps import Steps
from kvpeer.lab.memory.transport import MemoryTransport
from transports.data import Completion, Endpoint, Outcome, Write
from transports.ordered import Receive
from transports.slots import objection_to_destinations, objection_to_peer, objection_to_sources


@dataclass(eq=False)
class _Pairing:
    """One side's traffic with one peer."""

    writes: deque[Write] = field(default_factory=deque)
    receives: deque[Receive] = field(default_factory=deque)  # Fenced ones keep their place.
    is_sending: bool = False
    broken_by: str | None = None


class MemoryOrderedTransport(MemoryTransport):
    """Made by `MemoryNetwork.ordered_transport`."""

    def __init__(
        self,
        steps: Steps,
        running: dict[bytes, MemoryTransport],
        name: bytes,
        pool: memoryview,
        block_len: int,
    ) -> None:
        super().__init__(steps, running, name, pool, block_len)
        self.on_landing: Callable[[Receive], None] = lambda receive: None  # For a simulator.
        self._pairings: dict[MemoryOrderedTransport, _Pairing] = {}
        self._receives: dict[int, Receive] = {}  # Those that have not ended.

    def submit(self, write: Write) -> None:
        with self._steps.lock:
            objection = objection_to_sources(write.sources, self._num_blocks)
            if peer := self._admit(write.id, write.target, objection):
                self._writes[write.id] = write
                self._pairing(peer).writes.append(write)
                self._start_next(peer)

    def receive(self, receive: Receive) -> None:
        with self._steps.lock:
            slots, objection = receive.slots, None
            if slots is not None:
                objection = objection_to_destinations(slots, receive.count, self._num_blocks)
            if peer := self._admit(receive.id, receive.source, objection):
                self._receives[receive.id] = receive
                self._pairing(peer).receives.append(receive)
                peer._start_next(self)

    def fence_writes(self, write_ids: Collection[int]) -> None:
        with self._steps.lock:
            for peer, pairing in list(self._pairings.items()):
                if any(write.id in write_ids for write in pairing.writes):
                    self._break(peer, "a write was fenced")

    def fence_window(self) -> Endpoint:
        with self._steps.lock:
            for receive in list(self._receives.values()):
                if receive.slots is not None:
                    self._end_receive(receive, Outcome.BROKEN, "the window was fenced")
            return self._endpoint()

    def time_out(self, receive: Receive) -> None:
        """Give up on a peer if this receive is still waiting."""
        with self._steps.lock:
            for peer, pairing in list(self._pairings.items()):
                if receive in pairing.receives:
                    self._break(peer, "nothing moved for too long")

    def close(self) -> None:
        with self._steps.lock:
            for peer in list(self._pairings):
                self._break(peer, "the transport closed")
            super().close()

    def _pairing(self, peer: "MemoryOrderedTransport") -> _Pairing:
        return self._pairings.setdefault(peer, _Pairing())

    def _admit(
        self, id: int, endpoint: Endpoint, objection: str | None
    ) -> "MemoryOrderedTransport | None":
        """The peer to run an operation with, or None once it has been refused."""
        peer = self._owner_of(endpoint)
        if not isinstance(peer, MemoryOrderedTransport) or self._name not in self._running:
            self._report(Completion(id, Outcome.REFUSED, "the peer cannot be reached"))
            return None
        objection = objection_to_peer(endpoint, self._block_len) or objection
        if objection := objection or self._pairing(peer).broken_by:
            self._report(Completion(id, Outcome.REFUSED, objection))
            self._break(peer, objection)
            return None
        return peer

    def _start_next(self, peer: "MemoryOrderedTransport") -> None:
        pairing = self._pairing(peer)
        if pairing.writes and peer._pairing(self).receives and not pairing.is_sending:
            pairing.is_sending = True
            self._steps.add(self, peer, partial(self._send, peer))

    def _send(self, peer: "MemoryOrderedTransport") -> None:
        pairing = self._pairing(peer)
        if pairing.broken_by is None:
            write, blocks = pairing.writes.popleft(), []
            for index, slot in enumerate(write.sources):
                self.on_read(write, index)
                blocks.append(bytes(self._slot(slot, self._block_len)))
            self._end(write, Outcome.DONE)
            self._steps.add(self, peer, partial(peer._take, self, blocks))

    def _take(self, peer: "MemoryOrderedTransport", blocks: list[bytes]) -> None:
        pairing = self._pairing(peer)
        if pairing.broken_by is not None:
            return
        if (count := pairing.receives[0].count) != len(blocks):
            self._break(peer, f"expected {count} blocks, but it sent {len(blocks)}")
            return
        receive = pairing.receives.popleft()
        if receive.id in self._receives and receive.slots is not None:
            self.on_landing(receive)
            for slot, block in zip(receive.slots, blocks, strict=True):
                self._slot(slot, self._block_len)[:] = block
        self._end_receive(receive, Outcome.DONE)
        peer._pairing(self).is_sending = False
        peer._start_next(self)

    def _break(self, peer: "MemoryOrderedTransport", cause: str) -> None:
        pairing = self._pairing(peer)
        if pairing.broken_by is not None:
            return
        pairing.broken_by = f"the link is broken: {cause}"
        while pairing.writes:
            self._end(pairing.writes.popleft(), Outcome.BROKEN, pairing.broken_by)
        while pairing.receives:
            self._end_receive(pairing.receives.popleft(), Outcome.BROKEN, pairing.broken_by)
        self._steps.add(self, peer, partial(peer._break, self, "the peer gave it up"))

    def _end_receive(self, receive: Receive, outcome: Outcome, detail: str = "") -> None:
        if self._receives.pop(receive.id, None):
            self._report(Completion(receive.id, outcome, detail))
