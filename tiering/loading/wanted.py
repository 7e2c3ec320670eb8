"""What one load still lacks, and which transfers it expects those blocks from."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, count

from p2p.interface import TURN_KEYS, pick
from tiering.loading import plan
from tiering.loading.sink import Sink
from tiering.loading.sources import DISK
from tiering.loading.transfer import Transfer


@dataclass(slots=True)
class Wait:
    """The blocks that a load still expects of one transfer."""

    is_own: bool
    positions: list[int]
    collected: int = 0


class WantedBlocks:
    """Positions count from the first block that was missing, and lists of them are in order."""

    def __init__(self, keys: Sequence[bytes], after: bytes | None, sink: Sink) -> None:
        self._all_keys, self._after, self._sink = keys, after, sink
        self.keys = keys
        self.skipped = 0  # The leading blocks that were here from the start.
        self.missing = bytearray([True]) * len(keys)
        self.unasked = self.missing.copy()  # Missing, and not expected of any transfer.
        self.left = len(keys)
        self.fetched = self.from_disk = 0
        self.waits: dict[Transfer, Wait] = {}

    def skip_leading(self) -> None:
        first = self.skipped = self.missing.index(True)
        self.keys = self.keys[first:]
        del self.missing[:first], self.unasked[:first]

    def unasked_turn(self) -> list[int]:
        start = self.unasked.index(True)
        return list(compress(count(start), self.unasked[start : start + TURN_KEYS]))

    def parents(self, positions: list[int]) -> list[bytes | None]:
        is_first = not self.skipped + positions[0]
        others = pick(self._all_keys, positions[is_first:], self.skipped - 1)
        return [*[self._after] * is_first, *others]

    def pin(self, positions: Sequence[int]) -> list[int]:
        """Take in those that are here now, and return the others."""
        is_here = self._sink.pin(pick(self.keys, positions))
        if True not in is_here:
            return list(positions)
        self._have(list(compress(positions, is_here)))
        return [at for at in positions if self.missing[at]]

    def expect(self, transfer: Transfer, positions: list[int], is_own: bool) -> None:
        if wait := self.waits.get(transfer):
            wait.positions = sorted(wait.positions + positions)
        else:
            self.waits[transfer] = Wait(is_own, positions)
        plan.clear(self.unasked, positions)

    def collect(self, transfer: Transfer) -> None:
        """Take in what has arrived, up to the first gap."""
        wait = self.waits[transfer]
        if transfer.arrivals > wait.collected:
            due = wait.positions[: transfer.arrivals - wait.collected]
            arrived = self._sink.pin_leading(pick(self.keys, due))
            self._have(wait.positions[:arrived])
            del wait.positions[:arrived]
            wait.collected += arrived
            self._count(transfer, arrived)

    def stop_expecting(self, transfer: Transfer) -> None:
        positions = self.waits.pop(transfer).positions
        lacking = self.pin(positions) if positions else []
        self._count(transfer, len(positions) - len(lacking))
        for at in lacking:
            self.unasked[at] = True

    def _have(self, positions: list[int]) -> None:
        plan.clear(self.missing, positions)
        plan.clear(self.unasked, positions)
        self.left -= len(positions)

    def _count(self, transfer: Transfer, arrived: int) -> None:
        self.fetched += arrived
        self.from_disk += arrived * (transfer.fetch.peer == DISK)
