"""The disk as one more source for the load engine. It answers as a peer would.

A read cannot be cancelled either, so a fetch's slots are released only when its last has returned.
"""

import math
from collections import deque
from dataclasses import dataclass
from functools import partial
from itertools import compress

from p2p import Reason
from p2p.interface import (
    COMPLETE,
    MISS,
    TURN_KEYS,
    Cause,
    Driver,
    Fetch,
    Meter,
    Probe,
    Timer,
    Workers,
)
from tiering.loading.sources import DISK
from tiering.store.disk.disk import Disk
from tiering.store.disk.store import DiskBlocks

READERS = 4  # Enough to keep an SSD busy while others sum what they have read.
SLICE_BYTES, SLICE_BLOCKS = 8 << 20, 1024  # Still in the cache when summed, and a short step.
STALLS = 4  # Stall timeouts in which no read ends. A hard disk seeks 300 times in that long.


@dataclass(eq=False)
class _Reading:
    fetch: Fetch
    blocks: DiskBlocks
    meter: Meter
    asked: int = 0
    reads: int = 0  # Those that have not returned.
    cause: Cause | None = None  # Once it is set, nothing more is read.
    is_told: bool = False


class DiskSource:
    """Lives on the driver's thread. Fetches take turns, a slice each."""

    def __init__(self, driver: Driver, disk: Disk) -> None:
        self._call, self._context, self._disk = driver.call, driver.core.context, disk
        self._readers = Workers("disk-reader", READERS)
        self._probes: dict[Probe, DiskBlocks] = {}
        self._readings: dict[Fetch, _Reading] = {}
        self._ready: deque[_Reading] = deque()
        self._reads = 0
        self._stall = Timer(self._context.awake)
        self.busy_at = -math.inf  # When a read last ended, on the `awake` clock.

    @property
    def fetches(self) -> int:
        return len(self._readings)

    @property
    def is_usable(self) -> bool:
        return self._disk.is_readable

    def probe(self, probe: Probe) -> None:
        self._probes[probe] = self._disk.by_size[probe.space.block_bytes]
        self._context.soon(self._answer, probe)

    def fetch(self, fetch: Fetch) -> None:
        meter = Meter(self._context.clock, self._context.health.of(DISK))
        blocks = self._disk.by_size[fetch.space.block_bytes]
        self._readings[fetch] = reading = _Reading(fetch, blocks, meter)
        self._ready.appendleft(reading)
        self._start_reads()

    def cancel(self, request: Probe | Fetch, cause: Cause) -> None:
        if isinstance(request, Probe):
            self._probes.pop(request, None)
        elif reading := self._readings.get(request):
            reading.cause = reading.cause or cause
            self._tell(reading)
            self._review(reading)

    def close(self) -> bool:
        """False if a read is stuck."""
        return self._readers.close(self._context.settings.stall_timeout_s)

    def _answer(self, probe: Probe) -> None:
        if probe in self._probes:
            start, blocks = len(probe.hits), self._probes[probe]
            probe.hits.extend(blocks.holds(probe.keys[start : start + TURN_KEYS]))
            if len(probe.hits) < len(probe.keys):
                self._context.soon(self._answer, probe)
            else:
                del self._probes[probe]
                probe.on_news(probe, COMPLETE)

    def _start_reads(self) -> None:
        while self._ready and self._reads < 2 * READERS:  # So that no reader waits for the driver.
            reading = self._ready.popleft()
            if reading.cause:
                continue
            most = max(1, min(SLICE_BYTES // reading.fetch.space.block_bytes, SLICE_BLOCKS))
            indexes = range(len(reading.fetch.keys))[reading.asked :][:most]
            reading.asked, reading.reads = indexes.stop, reading.reads + 1
            self._reads += 1
            self._readers.put(partial(self._read, reading, indexes))
            if reading.asked < len(reading.fetch.keys):
                self._ready.append(reading)
        if not (self._reads or self._ready):
            self._stall.cancel()
        elif not self._stall.is_set:
            self._stall.set_in(STALLS * self._context.settings.stall_timeout_s, self._stalled)

    def _read(self, reading: _Reading, indexes: range) -> None:
        """On a reader's thread."""
        fetch, span, is_good = reading.fetch, slice(indexes.start, indexes.stop), list[bool]()
        cause = None
        try:
            if not reading.is_told:
                is_good = reading.blocks.read(fetch.keys[span], fetch.slots[span])
        except OSError as error:
            reading.blocks.forget(fetch.keys[span])  # Or a bad sector would be met again and again.
            self._disk.fail(trouble := error.strerror or str(error))
            cause = Cause(Reason.TRANSFER_FAILED, f"{DISK}: {trouble}")
        finally:
            self._call(partial(self._was_read, reading, indexes, is_good, cause))

    def _was_read(
        self, reading: _Reading, indexes: range, is_good: list[bool], cause: Cause | None
    ) -> None:
        context, fetch = self._context, reading.fetch
        self._reads, reading.reads = self._reads - 1, reading.reads - 1
        self.busy_at = context.awake.now
        self._stall.cancel()
        if not reading.is_told and (good := list(compress(indexes, is_good))):
            context.counts["blocks_read"] += len(good)
            if not fetch.is_background:
                context.foreground_at = context.now
            reading.meter.arrived(len(good) * fetch.space.block_bytes)
            context.call(fetch.listener.arrived, good)
        if False in is_good:
            cause = Cause(Reason.CORRUPT, f"blocks on {DISK} were damaged, and have been dropped")
        reading.cause = reading.cause or cause or (MISS if len(is_good) < len(indexes) else None)
        self._review(reading)
        self._start_reads()

    def _review(self, reading: _Reading) -> None:
        if not reading.reads and (reading.cause or reading.asked == len(reading.fetch.keys)):
            self._tell(reading)
            del self._readings[reading.fetch]
            self._context.call(reading.fetch.listener.released)

    def _tell(self, reading: _Reading) -> None:
        if not reading.is_told:
            reading.is_told, cause = True, reading.cause or COMPLETE
            # The disk judges its own health, and damage says nothing of its other blocks.
            reading.meter.ended(cause.reason if cause.reason is Reason.TOO_SLOW else Reason.MISS)
            self._context.call(reading.fetch.listener.ended, cause)

    def _stalled(self) -> None:
        self._disk.fail("its reads have stalled")
        for fetch in list(self._readings):
            self.cancel(fetch, Cause(Reason.STALLED, f"reads of {DISK} have stalled"))
