"""A `DataTransport` inside one process, as treacherous as NIXL.

Each block is read in one step and lands in a later one. Nothing cancels a write: only a fence or
a close cuts it short, and even then a block that was already read still lands.
"""

from collections.abc import Callable, Collection
from functools import partial

from kvpeer.lab.memory.steps import Steps
from transports.data import BLANK, Completion, DataTransport, Endpoint, Outcome, Write
from transports.slots import objection_to_write


class MemoryTransport(DataTransport):
    """Made by `MemoryNetwork.transport`."""

    def __init__(
        self,
        steps: Steps,
        running: dict[bytes, "MemoryTransport"],
        name: bytes,
        pool: memoryview,
        block_len: int,
    ) -> None:
        # For a simulator. Each is given a write and the index of one of its blocks.
        self.on_read: Callable[[Write, int], None] = lambda write, index: None
        self.may_land: Callable[[Write, int], bool] = lambda write, index: True
        self._steps = steps
        self._running = running
        self._name = name
        self._num_blocks = pool.nbytes // block_len
        self._pool = pool.cast("B")
        self._block_len = block_len
        self._window = 0
        self._writes: dict[int, Write] = {}
        self._completions: list[Completion] = []
        self._wake: Callable[[], None] = lambda: None

    def start(self, wake: Callable[[], None]) -> Endpoint:
        with self._steps.lock:
            self._wake = wake
            self._running[self._name] = self
            return self._endpoint()

    def submit(self, write: Write) -> None:
        with self._steps.lock:
            self._writes[write.id] = write
            if self._name not in self._running:
                self._end(write, Outcome.REFUSED, "the transport is not running")
            elif objection := objection_to_write(write, self._pool.nbytes):
                self._end(write, Outcome.REFUSED, objection)
            elif self._owner_of(write.target) is None:
                self._end(write, Outcome.REFUSED, "the target cannot be reached")
            else:
                self._next(write, partial(self._read, write, 0))

    def poll(self) -> list[Completion]:
        with self._steps.lock:
            completions, self._completions = self._completions, []
            return completions

    def detach(self, target: Endpoint) -> None:
        """Nothing is kept for a target between writes."""

    def fence_writes(self, write_ids: Collection[int]) -> None:
        with self._steps.lock:
            for write_id in sorted(self._writes.keys() & write_ids):
                self._end(self._writes[write_id], Outcome.BROKEN, "the write was fenced")

    def fence_window(self) -> Endpoint:
        with self._steps.lock:
            self._window += 1
            return self._endpoint()

    def close(self) -> None:
        with self._steps.lock:
            self._running.pop(self._name, None)
            self.fence_writes(list(self._writes))
            self._pool.release()

    def _endpoint(self) -> Endpoint:
        metadata = b"%b/%d" % (self._name, self._window)
        return Endpoint(metadata, 0, self._num_blocks, self._block_len)

    def _owner_of(self, target: Endpoint) -> "MemoryTransport | None":
        return self._running.get(target.metadata.partition(b"/")[0])

    def _slot(self, slot: int, block_len: int) -> memoryview:
        if slot == BLANK:
            return memoryview(bytes(block_len))
        return self._pool[slot * block_len : (slot + 1) * block_len]

    def _next(self, write: Write, step: Callable[[], None]) -> None:
        self._steps.add(self, self._owner_of(write.target), step)

    def _read(self, write: Write, index: int) -> None:
        if self._writes.get(write.id) is not write:
            return
        if index == len(write.sources):
            self._end(write, Outcome.DONE)
        else:
            self.on_read(write, index)
            block = bytes(self._slot(write.sources[index], write.target.block_len))
            self._next(write, partial(self._land, write, index, block))

    def _land(self, write: Write, index: int, block: bytes) -> None:
        owner = self._owner_of(write.target)
        if owner is None:
            self._end(write, Outcome.BROKEN, "the target has gone")
            return
        # A fenced window swallows the block, and the writer cannot tell.
        if write.target.metadata == owner._endpoint().metadata and self.may_land(write, index):
            owner._slot(write.destinations[index], len(block))[:] = block
        self._next(write, partial(self._read, write, index + 1))

    def _end(self, write: Write, outcome: Outcome, detail: str = "") -> None:
        if self._writes.get(write.id) is write:
            del self._writes[write.id]
            self._report(self._ending(write, outcome, detail))

    def _ending(self, write: Write, outcome: Outcome, detail: str) -> Completion:
        return Completion(write.id, outcome, detail)

    def _report(self, completion: Completion) -> None:
        self._completions.append(completion)
        self._wake()
