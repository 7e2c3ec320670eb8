"""`DistributedTransport`: checks each operation, and hands it to the pairing with its peer."""

import atexit
import threading
import time
from collections import deque
from collections.abc import Callable, Collection

import numpy as np
from torch.distributed import ProcessGroup

from transports.data import Completion, DataTransport, Endpoint, Outcome, Write
from transports.distributed.pairing import Operation, Pairing
from transports.distributed.wire import open_wire
from transports.ordered import Receive
from transports.slots import (
    count_slots,
    objection_to_destinations,
    objection_to_peer,
    objection_to_sources,
)

_CLOSE_TIMEOUT_S = 2.0


class DistributedTransport(DataTransport):
    """An `OrderedTransport` between the ranks of `group`.

    The group must be the transport's own: other traffic would upset the order, and `close` tears
    down its connections. A peer is given up when a transfer has not moved for `timeout_s`.
    """

    def __init__(
        self, pool: memoryview, block_len: int, group: ProcessGroup, *, timeout_s: float = 30.0
    ) -> None:
        if not timeout_s > 0:
            raise ValueError(f"timeout_s must be above 0, not {timeout_s}")
        num_blocks = count_slots(pool, block_len)
        self._blocks = np.frombuffer(pool, np.uint8).reshape(num_blocks, block_len)
        self._wire = open_wire(group)
        self._endpoint = Endpoint(_metadata(group.rank()), 0, num_blocks, block_len)
        self._ranks = {
            _metadata(rank): rank for rank in range(group.size()) if rank != group.rank()
        }
        self._timeout_s = timeout_s
        self._lock = threading.Lock()
        self._pairings: dict[int, Pairing] = {}
        self._completions: deque[Completion] = deque()
        self._wake: Callable[[], None] = lambda: None
        self._closed = threading.Event()

    def start(self, wake: Callable[[], None]) -> Endpoint:
        self._wake = wake
        threading.Thread(target=self._watch, name="kvpeer-rank-watch", daemon=True).start()
        # A thread that returns from torch while Python is finalizing aborts the process.
        atexit.register(self.close)
        return self._endpoint

    def submit(self, write: Write) -> None:
        objection = objection_to_sources(write.sources, self._endpoint.num_blocks)
        if pairing := self._admit(write.id, write.target, objection):
            pairing.write(Operation(write.id, len(write.sources), write.sources))

    def receive(self, receive: Receive) -> None:
        objection = None
        if not 0 <= receive.count < 2**63:
            objection = f"{receive.count} is not a number of blocks"
        elif receive.slots is not None:
            num_blocks = self._endpoint.num_blocks
            objection = objection_to_destinations(receive.slots, receive.count, num_blocks)
        if pairing := self._admit(receive.id, receive.source, objection):
            pairing.receive(Operation(receive.id, receive.count, receive.slots))

    def poll(self) -> list[Completion]:
        return [self._completions.popleft() for _ in range(len(self._completions))]

    def detach(self, target: Endpoint) -> None:
        """A pairing lasts as long as the group, since it holds the order."""

    def fence_writes(self, write_ids: Collection[int]) -> None:
        for pairing in self._all_pairings():
            pairing.fence_writes(write_ids)

    def fence_window(self) -> Endpoint:
        """Peers cannot write unasked, so the endpoint stays the same."""
        for pairing in self._all_pairings():
            pairing.fence_receives()
        return self._endpoint

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        atexit.unregister(self.close)
        for pairing in self._all_pairings():
            pairing.fail("the transport closed", tell_peer=False)
        self._wire.abort()
        until = time.monotonic() + _CLOSE_TIMEOUT_S
        for pairing in self._all_pairings():
            pairing.join(until)
        # A mapping cannot be closed while there are views of it.
        self._pairings, self._blocks = {}, np.empty((0, 0), np.uint8)

    def _admit(self, operation_id: int, peer: Endpoint, objection: str | None) -> Pairing | None:
        """The pairing that should run the operation, or None once it has been refused."""
        pairing = self._pairing_with(peer)
        if pairing is None:
            closed = self._closed.is_set()
            objection = "the transport closed" if closed else "the peer is not another rank"
        else:
            objection = objection_to_peer(peer, self._endpoint.block_len) or objection
        if objection is None:
            return pairing
        self._report(Completion(operation_id, Outcome.REFUSED, objection))
        if pairing is not None:
            pairing.fail(f"an operation was refused: {objection}")
        return None

    def _pairing_with(self, peer: Endpoint) -> Pairing | None:
        rank = self._ranks.get(peer.metadata)
        with self._lock:
            if rank is None or self._closed.is_set():
                return None
            if rank not in self._pairings:
                self._pairings[rank] = Pairing(self._wire, rank, self._blocks, self._report)
            return self._pairings[rank]

    def _all_pairings(self) -> list[Pairing]:
        with self._lock:
            return list(self._pairings.values())

    def _report(self, completion: Completion) -> None:
        self._completions.append(completion)
        self._wake()

    def _watch(self) -> None:
        while not self._closed.wait(min(self._timeout_s / 4, 60.0)):
            for pairing in self._all_pairings():
                pairing.fail_if_stuck(self._timeout_s)


def _metadata(rank: int) -> bytes:
    return b"torch-rank-%d" % rank
