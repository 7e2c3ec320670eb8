"""What a block is worth, as one number.

A block's *value* is its last use, moved later by a *bonus* for the times that it was used before.
Being a time, it compares across pools, disks, models, nodes and restarts. A bonus is counted in
stores and not in seconds, so that a burst flushes no more than a trickle does. Its size is learnt.
"""

import threading
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence

from xxhash import xxh3_64_intdigest as digest

from p2p.interface import EVICTION_AGE_BOUNDS, KEPT, MAX_NUMBER, Entry, Evictions
from tiering.store.learner import LEVELS, SAMPLES_PER_TURNOVER, STEPS_PER_TURNOVER, Learner

MAX_USES = KEPT - 1
# Blocks that were used once, twice, up to 4, 8 and 16 times, and more often.
LEVEL_OF = bytes(min(max(uses - 1, 0).bit_length(), LEVELS - 1) for uses in range(KEPT + 1))

MARKS_PER_STEP = 4
MARKS_PER_TURNOVER = MARKS_PER_STEP * STEPS_PER_TURNOVER
MAX_MARKS = 64 * MARKS_PER_TURNOVER  # More than the greatest bonus.
FUTURE = 1 << 62  # Values from here on are of blocks whose bonus has not run out.

CELLS_PER_SLOT, MIN_CELLS = 3, 1 << 16  # Of two bytes each.
MAX_UNKNOWN_RUN = 8


class Worth:
    """Shared by the tables that share some room. A *turnover* is as many stores as fill it."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self._learner = capacity, Learner()
        self._lock = threading.Lock()
        self._marks = [0]  # The times at which each equal share of a turnover had been stored.
        self._turnovers = 0.0
        self.near_misses = 0  # About how many more blocks twice the room would have had when asked.
        self.evictions = Evictions([0] * (len(EVICTION_AGE_BOUNDS) + 1))

    def of(self, entry: Entry) -> int:
        return MAX_NUMBER if entry.uses == KEPT else self.value(entry.used_at, entry.uses)

    def value(self, used_at: int, uses: int) -> int:
        if not (bonus := self._learner.rule[LEVEL_OF[uses]] * MARKS_PER_STEP):
            return used_at
        marks = self._marks
        place = bisect_right(marks, used_at) + bonus
        return marks[place] if place < len(marks) else FUTURE + place - len(marks)

    def stored(self, num_bytes: int, now: int) -> None:
        with self._lock:
            before, self._turnovers = self._turnovers, self._turnovers + num_bytes / self.capacity
            if new := int(self._turnovers * MARKS_PER_TURNOVER) - int(before * MARKS_PER_TURNOVER):
                self._marks = [*self._marks, *[max(now, self._marks[-1])] * new][-MAX_MARKS:]

    def restored(self, times: Iterable[int], block_bytes: int) -> None:
        """Blocks that were stored before a restart, by their last uses."""
        marks = sorted(times)[:: max(self.capacity // block_bytes // MARKS_PER_TURNOVER, 1)]
        with self._lock:
            self._marks = sorted([*self._marks, *marks])

    def used(self, keys: Iterable[bytes], uses: Iterable[int], block_bytes: int) -> None:
        one_in = max(self.capacity // block_bytes // SAMPLES_PER_TURNOVER, 1)
        counts = zip(map(digest, keys), uses, strict=True)
        if sample := [(hashed, LEVEL_OF[n]) for hashed, n in counts if not hashed % one_in]:
            with self._lock:
                share = one_in * block_bytes / self.capacity
                self.near_misses += one_in * self._learner.used(sample, share, self._turnovers)

    def evicted(self, last_uses: Iterable[int], now: int) -> None:
        with self._lock:
            for used_at, count in Counter(last_uses).items():
                age_s = (now - used_at) / 1e6
                self.evictions.age_buckets[bisect_left(EVICTION_AGE_BOUNDS, age_s)] += count
                self.evictions.age_seconds_total += count * age_s


class PastUses:
    """How often evicted blocks had been used. Each cell has a count, and 11 bits of its key."""

    def __init__(self, num_slots: int) -> None:
        self._cells = array("H", [0]) * max(CELLS_PER_SLOT * num_slots, MIN_CELLS)

    def remember(self, keys: Sequence[bytes], uses: Iterable[int]) -> None:
        cells, size = self._cells, len(self._cells)
        for hashed, count in zip(map(digest, keys), uses, strict=True):
            cells[hashed % size] = (hashed >> 53 << 5) | count

    def recall(self, keys: Sequence[bytes]) -> list[int]:
        """For a run of one prompt. After some that are unknown, a match would be by chance."""
        cells, size, uses, last_known = self._cells, len(self._cells), [0] * len(keys), -1
        for at, hashed in enumerate(map(digest, keys)):
            if 0 < (count := cells[hashed % size] ^ (hashed >> 53 << 5)) <= MAX_USES:
                uses[at], last_known = count, at
            elif at - last_known >= MAX_UNKNOWN_RUN:
                break
        return uses
