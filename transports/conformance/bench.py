"""Nodes with pools of random bytes, watched for breaches of the contract."""

import contextlib
import itertools
import mmap
import queue
import random
import time
from collections.abc import Callable, Iterable, Sequence

from transports.data import Completion, DataTransport, Endpoint, Outcome, Write
from transports.ordered import OrderedTransport, Receive

Factory = Callable[[Sequence[memoryview], int], Sequence[DataTransport]]

BLOCK_LEN = 12_000  # Not a whole number of pages.
NUM_BLOCKS = 64


class ConformanceError(AssertionError):
    pass


def require(condition: bool, breach: str) -> None:
    if not condition:
        raise ConformanceError(breach)


class Side:
    def __init__(self, transport: DataTransport, pool: memoryview, bench: "Bench") -> None:
        self.transport = transport
        self.pool = pool
        self.closed = False
        self._bench = bench
        self._ids = itertools.count(1)
        self._endings: dict[int, Completion | None] = {}
        self._unknown: set[int] = set()
        self.endpoint = transport.start(lambda: bench.woken.put(self))
        for name in vars(DataTransport):
            require(name.startswith("_") or hasattr(transport, name), f"it has no {name}")

    def blocks(self, slots: Iterable[int] = range(NUM_BLOCKS)) -> list[bytes]:
        return [bytes(self.pool[slot * BLOCK_LEN : (slot + 1) * BLOCK_LEN]) for slot in slots]

    def write(self, target: Endpoint, sources: Sequence[int], destinations: Sequence[int]) -> int:
        write = Write(self._new_id(), target, sources, destinations)
        self.transport.submit(write)
        return write.id

    def receive(self, source: Endpoint, count: int, slots: Sequence[int] | None) -> int:
        if not isinstance(self.transport, OrderedTransport):
            raise ConformanceError("an ordered transport must have `receive`")
        receive = Receive(self._new_id(), source, count, slots)
        self.transport.receive(receive)
        return receive.id

    def ending(self, operation: int) -> Completion:
        give_up_at = time.monotonic() + self._bench.timeout_s
        while (ending := self._endings[operation]) is None:
            self._bench.poll_next_woken(give_up_at)
        return ending

    def expect(self, operation: int, *outcomes: Outcome) -> None:
        ending = self.ending(operation)
        wanted = " or ".join(outcome.name for outcome in outcomes)
        require(ending.outcome in outcomes, f"expected {wanted}, got {ending}")

    def poll(self) -> None:
        for completion in self.transport.poll():
            operation = completion.write_id
            require(operation in self._endings, f"nothing was submitted for {completion}")
            require(self._endings[operation] is None, f"{completion} came after an ending")
            if completion.outcome is Outcome.UNKNOWN:
                require(operation not in self._unknown, f"{completion} came twice")
                self._unknown.add(operation)
            elif completion.outcome.is_ending:
                self._endings[operation] = completion

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.transport.close()

    def _new_id(self) -> int:
        operation = next(self._ids)
        self._endings[operation] = None
        return operation


class Move:
    """Blocks on their way: a write, and its receive if the transport needs one."""

    def __init__(
        self, writer: Side, target: Side, sources: Sequence[int], destinations: Sequence[int]
    ) -> None:
        self._writer, self._target, self._destinations = writer, target, destinations
        self._blocks = writer.blocks(sources)
        self._receive = None
        if isinstance(target.transport, OrderedTransport):
            self._receive = target.receive(writer.endpoint, len(sources), destinations)
        self.write = writer.write(target.endpoint, sources, destinations)

    def expect_arrival(self) -> None:
        self._writer.expect(self.write, Outcome.DONE)
        if self._receive is not None:
            self._target.expect(self._receive, Outcome.DONE)
        arrived = self._target.blocks(self._destinations)
        require(arrived == self._blocks, "DONE was reported, but the target has other bytes")


class Bench:
    def __init__(self, factory: Factory, timeout_s: float) -> None:
        self._factory = factory
        self.timeout_s = timeout_s
        self.woken: queue.SimpleQueue[Side] = queue.SimpleQueue()
        self._random = random.Random(0)
        self._nodes: list[Side] = []

    def start(self, count: int) -> list[Side]:
        pools = [memoryview(mmap.mmap(-1, NUM_BLOCKS * BLOCK_LEN)) for _ in range(count)]
        for pool in pools:
            self.scramble(pool)
        for transport, pool in zip(self._factory(pools, BLOCK_LEN), pools, strict=True):
            self._nodes.append(Side(transport, pool, self))
        return self._nodes[-count:]

    def poll_next_woken(self, give_up_at: float) -> None:
        """Nodes are polled only when they ask, which checks their wake-ups too."""
        left_s = give_up_at - time.monotonic()
        require(left_s > 0, f"no ending, or no wake-up for it, within {self.timeout_s:g} s")
        with contextlib.suppress(queue.Empty):
            node = self.woken.get(timeout=left_s)
            if not node.closed:
                node.poll()

    def scramble(self, pool: memoryview) -> None:
        pool[:] = self._random.randbytes(pool.nbytes)

    def close(self) -> None:
        for node in self._nodes:
            node.close()
