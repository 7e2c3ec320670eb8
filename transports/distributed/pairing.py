"""All traffic with one peer: a lane of writes and a lane of receives, each served in order.

A transfer is a header, then its blocks in pieces. The back end only ever touches a lane's staging
buffer. Copies between that and the pool happen under the lock, and only for a transfer that has
not ended, so ending a transfer is all it takes to fence it.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from transports.data import Completion, Outcome
from transports.distributed.wire import Bytes, Wire

PIECE_BYTES = 4 << 20


@dataclass(slots=True)
class Operation:
    id: int
    count: int
    slots: Sequence[int] | None  # None drains into the staging buffer.
    ended: bool = False


@dataclass(slots=True)
class _Lane:
    transfers: deque[Operation] = field(default_factory=deque)  # The first is moving.
    moved_at: float = 0.0


class _Broken(Exception):
    pass


class Pairing:
    def __init__(
        self, wire: Wire, rank: int, blocks: Bytes, report: Callable[[Completion], None]
    ) -> None:
        self._wire = wire
        self._rank = rank
        self._blocks = blocks
        self._report = report
        self._lock = threading.Condition()
        self._writes = _Lane()
        self._receives = _Lane()
        self._broken_by: str | None = None
        self._threads = [
            threading.Thread(target=job, name=f"kvpeer-rank-{rank}", daemon=True)
            for job in (
                lambda: self._serve(self._writes, self._send),
                lambda: self._serve(self._receives, self._receive),
                self._hear_goodbye,
            )
        ]
        for thread in self._threads:
            thread.start()

    def write(self, transfer: Operation) -> None:
        self._enqueue(self._writes, transfer)

    def receive(self, transfer: Operation) -> None:
        self._enqueue(self._receives, transfer)

    def fence_writes(self, write_ids: Collection[int]) -> None:
        with self._lock:
            if any(transfer.id in write_ids for transfer in self._writes.transfers):
                self.fail("a write was fenced")

    def fence_receives(self) -> None:
        with self._lock:
            for transfer in self._receives.transfers:
                if transfer.slots is not None:
                    self._end(transfer, Outcome.BROKEN, "the window was fenced")

    def fail_if_stuck(self, timeout_s: float) -> None:
        with self._lock:
            for lane in (self._writes, self._receives):
                if lane.transfers and time.monotonic() - lane.moved_at > timeout_s:
                    self.fail(f"nothing moved for {timeout_s:g} s")

    def fail(self, cause: str, *, tell_peer: bool = True) -> None:
        """End everything, now and from now on."""
        with self._lock:
            if self._broken_by is not None:
                return
            self._broken_by = f"the link with rank {self._rank} is broken: {cause}"
            for lane in (self._writes, self._receives):
                while lane.transfers:
                    self._end(lane.transfers.popleft(), Outcome.BROKEN, self._broken_by)
            self._lock.notify_all()
            if tell_peer:
                self._wire.say_goodbye(self._rank)

    def join(self, until: float) -> None:
        for thread in self._threads:
            thread.join(max(0.0, until - time.monotonic()))

    def _enqueue(self, lane: _Lane, transfer: Operation) -> None:
        with self._lock:
            if self._broken_by is not None:
                self._end(transfer, Outcome.REFUSED, self._broken_by)
                return
            if not lane.transfers:
                lane.moved_at = time.monotonic()
            lane.transfers.append(transfer)
            self._lock.notify_all()

    def _end(self, transfer: Operation, outcome: Outcome, detail: str = "") -> None:
        if not transfer.ended:
            transfer.ended = True
            self._report(Completion(transfer.id, outcome, detail))

    def _serve(self, lane: _Lane, move: Callable[[Operation, Bytes], None]) -> None:
        try:
            block_len = self._blocks.shape[1]
            staging = np.empty((max(1, PIECE_BYTES // block_len), block_len), np.uint8)
            while transfer := self._next_in(lane):
                move(transfer, staging)
                with self._lock:
                    self._end(transfer, Outcome.DONE)
                    if lane.transfers:
                        lane.transfers.popleft()
                    lane.moved_at = time.monotonic()
        except Exception as error:
            self.fail(str(error).partition("\n")[0])

    def _next_in(self, lane: _Lane) -> Operation | None:
        with self._lock:
            self._lock.wait_for(lambda: lane.transfers or self._broken_by is not None)
            return lane.transfers[0] if lane.transfers else None

    def _send(self, transfer: Operation, staging: Bytes) -> None:
        assert transfer.slots is not None
        self._wire.send(self._rank, _header(transfer, staging))
        for span, piece in self._pieces(self._writes, transfer, staging):
            with self._lock:
                if transfer.ended:
                    return
                # The slots were checked. The default mode would copy everything twice.
                np.take(self._blocks, transfer.slots[span], axis=0, out=piece, mode="clip")
            self._wire.send(self._rank, piece)

    def _receive(self, transfer: Operation, staging: Bytes) -> None:
        # Gloo aborts the process on a message longer than its buffer, so sizes are agreed first.
        expected = _header(transfer, staging)
        header = np.empty_like(expected)
        self._wire.receive(self._rank, header)
        if not np.array_equal(header, expected):
            raise _Broken(f"expected {_describe(expected)}, but it sent {_describe(header)}")
        for span, piece in self._pieces(self._receives, transfer, staging):
            self._wire.receive(self._rank, piece)
            with self._lock:
                if transfer.slots is not None and not transfer.ended:
                    self._blocks[np.asarray(transfer.slots[span])] = piece

    def _pieces(
        self, lane: _Lane, transfer: Operation, staging: Bytes
    ) -> Iterator[tuple[slice, Bytes]]:
        for first in range(0, transfer.count, len(staging)):
            lane.moved_at = time.monotonic()
            count = min(len(staging), transfer.count - first)
            yield slice(first, first + count), staging[:count]

    def _hear_goodbye(self) -> None:
        if self._wire.await_goodbye(self._rank):
            self.fail("the peer gave it up", tell_peer=False)


def _header(transfer: Operation, staging: Bytes) -> Bytes:
    return np.array([transfer.count, *staging.shape], "<u8").view(np.uint8)


def _describe(header: Bytes) -> str:
    count, blocks_per_piece, block_len = header.view("<u8")
    return f"{count} blocks of {block_len} bytes ({blocks_per_piece} to a piece)"
